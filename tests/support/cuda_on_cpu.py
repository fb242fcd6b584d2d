"""Compiles CUDA source with g++ and launches its kernels on the CPU."""

import ctypes
import functools
import hashlib
import platform
import subprocess
import tempfile
from pathlib import Path

import numpy as np

_HEADER = Path(__file__).with_suffix(".h")
_BUILT = Path(__file__).parents[2] / "build" / "tests"  # kept, so that child processes need not compile again


@functools.cache
def compile_for_cpu(source, kernels, include=()):
    """`kernels` is a tuple of names, such as "scale" or "scale<__half>". The source sees CUDA_ON_CPU defined."""
    entries = [
        f'extern "C" int launch_{index}(const unsigned* sizes, bool reverse, void** arguments)'
        f" {{ return cpu::launch({name}, sizes, reverse, arguments); }}"
        for index, name in enumerate(kernels)
    ]
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-gnu-unique", "-ffp-contract=off", "-fno-strict-aliasing"]
    text = "\n".join([source, *entries])
    headers = [_HEADER, *sorted(path for folder in include for path in Path(folder).rglob("*") if path.is_file())]
    inputs = repr((text, flags, platform.machine(), [path.read_bytes() for path in headers]))
    library = _BUILT / f"kernels-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        flags += ["-include", _HEADER, *(f"-I{folder}" for folder in include)]
        with tempfile.TemporaryDirectory(dir=_BUILT) as folder:
            draft = Path(folder, library.name)
            subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", draft], input=text, text=True, check=True)
            draft.replace(library)
    loaded = ctypes.CDLL(str(library))
    return {name: functools.partial(_launch, loaded[f"launch_{index}"]) for index, name in enumerate(kernels)}


def _launch(entry, grid, block, arguments, reverse=False):
    """An array is passed as its address, and a NumPy scalar or record by value."""
    values = [np.array(np.uint64(one.ctypes.data) if isinstance(one, np.ndarray) else one) for one in arguments]
    sizes = (ctypes.c_uint * 6)(*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    assert entry(sizes, ctypes.c_bool(reverse), pointers) == 0, "the kernel deadlocked"
