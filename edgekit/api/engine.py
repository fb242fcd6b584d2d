"""The class for any other network: named tensors in, named tensors out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgekit.bundle import ModelSpec, TensorInput
from edgekit.errors import InferenceError, InputError
from edgekit.runtime.frames import TENSOR, Frame, on_a_gpu
from edgekit.runtime.inference import batches
from edgekit.runtime.runner import ModelSource, Runner
from edgekit.tasks.task import CallOptions


class Engine(Runner):
    """Runs a bundle made with `--task tensor`. Tensors have the source model's names, shapes and types."""

    _task = "tensor"

    def __init__(self, model: ModelSource, device: str = "auto", *, build: bool = True) -> None:
        super().__init__(model, device, CallOptions(raw=True), build)

    @property
    def inputs(self) -> dict[str, tuple[tuple[int | None, ...], str]]:
        """Each input's shape and type. None is the batch axis, which takes any length."""
        spec = self._model.spec
        return {one.input: (one.shape if spec.unbatched else (None, *one.shape), one.dtype) for one in spec.tensors}

    def __call__(self, inputs: Any = None, /, **named: Any) -> dict[str, Any]:
        """From a dict, keywords, or one array. The outputs are CuPy's if any input is on the GPU, else NumPy's."""
        model = self._usable_model()
        spec = model.spec
        given = _by_name(spec, inputs, named)
        library: Any = np
        if any(map(on_a_gpu, given.values())):
            if model.loaded.device == "cpu":
                raise InputError("An input is in GPU memory, and this Engine runs on the CPU. Pass NumPy arrays.")
            from edgekit.backends.cuda.gpu import import_cupy

            library = import_cupy()
        tensors = [_rows(one, given[one.input], spec.unbatched, library) for one in spec.tensors]
        if len({len(rows) for rows in tensors}) > 1:
            lengths = {one.input: len(rows) for one, rows in zip(spec.tensors, tensors, strict=True)}
            raise InputError(f"The inputs' first axes are {lengths}. Pass the same number of samples in each.")
        samples = [[Frame(rows[row, ...], TENSOR, 0, 0) for rows in tensors] for row in range(len(tensors[0]))]
        runs = [
            run for batch in batches(samples, spec.batch) for run in model.loaded.pipeline.run(batch, self._options)
        ]
        outputs = {name: _joined(name, [run[name] for run in runs], library) for name in runs[0]}
        return {name: rows[0, ...] for name, rows in outputs.items()} if spec.unbatched else outputs


def _by_name(spec: ModelSpec, inputs: Any, named: dict[str, Any]) -> dict[str, Any]:
    names = [one.input for one in spec.tensors]
    given = dict(inputs) if isinstance(inputs, Mapping) else {} if inputs is None else {names[0]: inputs}
    if len(given) + len(named) != len(names) or {*given, *named} != set(names):
        raise InputError(f"The model's inputs are {names}, and it was given {[*given, *named]}. Pass each by its name.")
    return given | named


def _rows(tensor: TensorInput, value: Any, unbatched: bool, library: Any) -> Any:
    try:
        array = (
            library.from_dlpack(value) if on_a_gpu(value) and hasattr(value, "__dlpack__") else library.asarray(value)
        )
        rows = typed_for(tensor.dtype, array[None] if unbatched else array)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise InputError(f"The input {tensor.input!r} is not usable: {error}. Pass {tensor.dtype} values.") from None
    if not rows.ndim or rows.shape[1:] != tensor.shape or not len(rows):
        wanted = tensor.shape if unbatched else f"({', '.join(map(str, ('N', *tensor.shape)))})"
        raise InputError(
            f"The input {tensor.input!r} has the shape {array.shape}, and the bundle takes {wanted}."
            " Pad or reshape it, or convert again with --calib samples of that shape."
        )
    return rows


def typed_for(dtype: str, array: Any) -> Any:
    """The array in an input's type. Raises ValueError where that would change what it means."""
    wanted = np.dtype(dtype)
    if array.dtype == wanted:
        return array
    # Bytes for a float input are most likely pixels that were never normalised.
    if array.dtype.kind not in ("fib" if wanted.kind == "f" else "iub"):
        raise ValueError(f"it holds {array.dtype} values, where the model takes {dtype}")
    typed = array.astype(wanted)
    if wanted.kind != "f" and not (typed == array).all():
        raise ValueError(f"its values do not fit {dtype}")
    return typed


def _joined(name: str, rows: list[Any], library: Any) -> Any:
    joined = library.stack(rows)
    if joined.dtype.kind == "f" and not library.isfinite(joined).all():
        raise InferenceError(
            f"The output {name!r} holds NaN or infinite values. Check the inputs, or convert with a higher --precision."
        )
    return joined.astype(np.float32) if joined.dtype == np.float16 else joined
