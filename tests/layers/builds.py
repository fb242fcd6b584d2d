"""Compiles the plugin sources for the tests and benchmarks. A result is kept in build/ until a source changes."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "cpp_ext"
NATIVE = Path(__file__).with_name("native")
SUPPORT = ROOT / "tests" / "support"
KERNELS = sorted(SOURCES.glob("layers/*.cu"))

_GXX = ["g++", "-std=c++17", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing", f"-I{SOURCES / 'include'}"]


def tensorrt_headers():
    """The folders in $TENSORRT_INCLUDE_DIR, which for the tests may name several versions, like a PATH."""
    return [Path(folder) for folder in os.environ.get("TENSORRT_INCLUDE_DIR", "").split(os.pathsep) if folder]


def first_headers():
    if not tensorrt_headers():
        pytest.skip("TensorRT's headers are absent: set TENSORRT_INCLUDE_DIR")
    return tensorrt_headers()[0]


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def run_all(commands):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda command: run(*command), commands))


def _kept(build):
    @functools.cache
    def kept(*arguments):
        files = sorted([*SOURCES.rglob("*.[cht]*"), *NATIVE.rglob("*.*"), SUPPORT / "cuda_on_cpu.h", Path(__file__)])
        digest = hashlib.sha256(b"".join([repr(arguments).encode(), *map(Path.read_bytes, files)])).hexdigest()
        library = ROOT / "build" / "tests" / f"{build.__name__}-{digest[:12]}" / "library.so"
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                build(library, *arguments)
        return library

    return kept


@functools.cache
def cuda_includes():
    """TensorRT's headers include CUDA's, and nvcc knows where those are."""
    need("nvcc")
    [line] = (line for line in run("nvcc", "--dryrun", "-E", "-x", "cu", "-").splitlines() if " INCLUDES=" in line)
    return line.partition("=")[2].replace('"', "").split()


def cufft_prefixes():
    """Where NVIDIA's wheels put cuFFT, which a bare nvcc lacks."""
    headers = (header for folder in sys.path for header in Path(folder).glob("nvidia/*/include/cufft.h"))
    return [header.parent.parent for header in headers]


def compile_on_cpu(source, output):
    stand_ins = [f"-I{SUPPORT}", f"-I{NATIVE / 'stand_in'}", "-include", "launch.h", "-DEDGEKIT_CUFFT"]
    return [*_GXX, "-O1", "-fvisibility=hidden", *stand_ins, "-x", "c++", "-c", source, "-o", output]


def link_with_driver(objects, library, namespace="edgekit"):
    run(*_GXX, "-shared", f'-DEDGEKIT_NAMESPACE="{namespace}"', NATIVE / "direct.cpp", *objects, "-o", library)


@_kept
def kernels_on_cpu(library):
    """The layers behind the driver's interface. Their objects lie beside the library."""
    need("g++")
    run_all(compile_on_cpu(source, library.with_name(f"{source.stem}.o")) for source in KERNELS)
    link_with_driver(library.parent.glob("*.o"), library)


@_kept
def plugins_on_cpu(library, headers):
    """The real adapter, with kernels that run on the CPU."""
    flags = ["-shared", "-fvisibility=hidden", "-Wall", "-Werror", '-DEDGEKIT_NAMESPACE="edgekit"', "-isystem", headers]
    run(*_GXX, *flags, *cuda_includes(), SOURCES / "adapter.cpp", *kernels_on_cpu().parent.glob("*.o"), "-o", library)


@_kept
def harness(library, headers):
    run(*_GXX, "-shared", "-isystem", headers, *cuda_includes(), NATIVE / "harness.cpp", "-ldl", "-o", library)


def cmake(source, folder, headers, *options):
    need("cmake", "nvcc")
    prefixes = ";".join(map(str, cufft_prefixes()))
    run(
        "cmake",
        "-S",
        source,
        "-B",
        folder,
        f"-DTENSORRT_INCLUDE_DIR={headers}",
        f"-DCMAKE_PREFIX_PATH={prefixes}",
        *options,
    )
    run("cmake", "--build", folder, "--parallel", os.cpu_count())


@_kept
def plugins(library, headers):
    """The library as it ships, for Orin and this machine's GPU."""
    cmake(SOURCES, library.parent, headers)
    shutil.copy(library.with_name("libedgekit_plugins.so"), library)
