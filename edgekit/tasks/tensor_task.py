"""The task of any other network, whose outputs edgekit does not interpret."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.bundle import TensorOutput
from edgekit.compare.comparator import Comparator
from edgekit.errors import InferenceError, option
from edgekit.tasks.task import CallOptions, FrameSize, Task

Arrays = dict[str, NDArray[Any]]


class TensorTask(Task[Arrays]):
    """Gives the network's outputs by name."""

    tag, runner = TensorOutput.task, "Engine"
    takes_gpu_arrays = True

    @property
    def unbatched(self) -> bool:
        """Whether the source model's tensors have no batch axis."""
        return cast(TensorOutput, self.spec.output).unbatched

    @property
    def comparator(self) -> Comparator[Any, Any]:
        """The comparator of raw tensors."""
        from edgekit.compare.tensor_comparator import TensorComparator

        return TensorComparator(self.spec)

    def postprocess(self, outputs: Tensors, options: CallOptions, frame_size: FrameSize | None = None) -> Arrays:
        """Return the outputs as they are. `stack` checks them, since on a GPU each check is a wait."""
        return dict(outputs)

    def describe(self) -> Iterator[tuple[str, str]]:
        """Yield the task, and each input's type and shape."""
        yield from super().describe()
        for one in self.spec.inputs:
            shape = ", ".join(map(str, one.shape if self.unbatched else ("N", *one.shape)))
            yield "Input", f"{one.input}: {one.dtype} [{shape}]"

    def stack(self, results: Sequence[Arrays], library: Any) -> Arrays:
        """Join samples' results into arrays of `library`, NumPy or CuPy, shaped as the source model's outputs."""
        outputs = {}
        for name in results[0]:
            rows = library.stack([result[name] for result in results])
            if rows.dtype.kind == "f" and not library.isfinite(rows).all():
                raise InferenceError(
                    f"The output {name!r} holds NaN or infinite values."
                    f" Check the inputs, or convert with {option('precision', 'fp32')}."
                )
            rows = rows.astype(np.float32) if rows.dtype == np.float16 else rows
            outputs[name] = rows[0, ...] if self.unbatched else rows
        return outputs
