"""Describing any other model: one shape for each tensor, and a batch axis before it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from edgekit.backends.executor import Tensors
from edgekit.backends.onnx_runtime import Session
from edgekit.bundle import ModelSpec, TensorInput, TensorOutput
from edgekit.compiler.calibration.tensors import Declared, TensorCalibration, load_tensors
from edgekit.compiler.heads import Analysis
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.importer.structure import nested, with_graph
from edgekit.compiler.network import Network
from edgekit.compiler.options import ConvertOptions, StrPath
from edgekit.compiler.synthetic import generated_tensors
from edgekit.errors import InferenceError, InputError, ModelError
from edgekit.progress import Progress

_SAMPLES_PROBED = 4


def tensor_samples(source: SourceModel, path: StrPath, progress: Progress) -> TensorCalibration:
    """An array's first axis counts samples only if the model treats its rows as such."""
    declared = _declared(source)
    if _might_have_a_batch(declared):
        rows = [one._replace(shape=one.shape[1:]) for one in declared]
        try:
            samples = load_tensors(path, rows, progress)
        except InputError:
            with suppress(InputError):  # such as a stack of point clouds
                return load_tensors(path, declared, progress)
            raise
        if _rows_are_samples(source, _inputs(rows, samples)):
            return samples
    return load_tensors(path, declared, progress)


def describe_tensors(source: SourceModel, samples: TensorCalibration | None, settings: ConvertOptions) -> Analysis:
    declared = _declared(source)
    rows = [one._replace(shape=one.shape[1:]) for one in declared]
    if samples:
        batched = samples[0][0].ndim < len(declared[0].shape)
    else:
        batched = _might_have_a_batch(declared) and _rows_are_samples(source, _inputs(rows, None))
    if not batched and settings.batch > 1:
        raise InputError("The model's tensors do not all begin with a batch axis. Leave out --batch.")
    inputs = _inputs(rows if batched else declared, samples)

    session = _session(source)
    probed = [*(samples or ())[:_SAMPLES_PROBED], *generated_tensors(inputs)]
    runs = [_run(source, session, inputs, [one[None] for one in sample] if batched else sample) for sample in probed]
    for name, first in runs[0].items():
        if not isinstance(first, np.ndarray) or not first.size or any(run[name].shape != first.shape for run in runs):
            raise ModelError(
                f"The output {name!r} has no one shape, as after an NMS or a NonZero, and an engine needs one."
                " Export the model without that step."
            )
    axis = "batch" if batched and declared[0].shape[0] is None else 1
    model = _with_shapes(source.model, inputs, runs[0], axis, batched)
    network = Network(model, ModelSpec(inputs, TensorOutput(not batched)))
    free = [one.name for one in (rows if batched else declared) if None in one.shape]
    notes = [f"{one.input!r} is fixed at the samples' shape, {list(one.shape)}." for one in inputs if one.input in free]
    return Analysis(network, tuple(notes), lambda _: network)


def _declared(source: SourceModel) -> list[Declared]:
    declared = []
    for value in source.model.graph.input:
        kind = value.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.HasField("shape") else np.dtype(object)
        if dtype.kind not in "fiub":
            raise ModelError(f"The input {value.name!r} is not a numeric tensor of known rank. Export it as one.")
        declared.append(
            Declared(value.name, tuple(max(size.dim_value, 0) or None for size in kind.shape.dim), dtype.name)
        )
    if not declared:
        raise ModelError(f"{source.name} has no input that its outputs depend on. Export the model again.")
    return declared


def _might_have_a_batch(declared: Sequence[Declared]) -> bool:
    return {one.shape[:1] for one in declared} in ({(1,)}, {(None,)})


def _inputs(declared: Sequence[Declared], samples: TensorCalibration | None) -> tuple[TensorInput, ...]:
    inputs = []
    for index, (name, shape, dtype) in enumerate(declared):
        if not samples:
            if None in shape:
                raise InputError(
                    f"The input {name!r} has an axis of any length, and an engine needs one shape."
                    " Pass --calib an .npz file of samples, whose shape is then taken."
                )
            inputs.append(TensorInput(name, tuple(size or 1 for size in shape), dtype))
            continue
        values = np.stack([sample[index] for sample in samples])
        low, high = float(values.min()), float(values.max())
        if values.dtype.kind == "f":
            mean, reach = float(values.mean()), 2 * float(values.std())
            low, high = max(low, mean - reach), min(high, mean + reach)
        inputs.append(TensorInput(name, values.shape[1:], dtype, (low, high)))
    return tuple(inputs)


def _rows_are_samples(source: SourceModel, inputs: Sequence[TensorInput]) -> bool:
    """Not so where the first axis holds a sequence's steps or a cloud's points, or an output lacks it."""
    session, samples = _session(source), generated_tensors(inputs)
    try:
        alone = [
            session.run({one.input: array[None] for one, array in zip(inputs, sample, strict=True)})
            for sample in samples
        ]
        if not all(isinstance(value, np.ndarray) and value.shape[:1] == (1,) for value in alone[0].values()):
            return False
        if session.fixed_batch:
            return True
        both = session.run({one.input: np.stack(pair) for one, *pair in zip(inputs, *samples, strict=True)})
    except InferenceError:
        return False
    return all(
        both[name].shape == (len(samples), *value.shape[1:])
        and np.allclose(both[name][row], value, 1e-3, 1e-3 * np.abs(value.astype(float)).max(initial=0), equal_nan=True)
        for row, outputs in enumerate(alone)
        for name, value in outputs.items()
    )


def _session(source: SourceModel) -> Session:
    return Session(source.model.SerializeToString(), optimize=False)


def _run(
    source: SourceModel, session: Session, inputs: Sequence[TensorInput], arrays: Sequence[NDArray[Any]]
) -> Tensors:
    try:
        return session.run({one.input: array for one, array in zip(inputs, arrays, strict=True)})
    except InferenceError as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise ModelError(f"{source.name} fails on a sample. {cause}. Pass --calib samples that it can take.") from None


def _with_shapes(
    source: onnx.ModelProto, inputs: Sequence[TensorInput], outputs: Tensors, axis: str | int, batched: bool
) -> onnx.ModelProto:
    def declare(name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), (axis, *shape))

    taken = [declare(one.input, one.dtype, one.shape) for one in inputs]
    given = [declare(name, value.dtype, value.shape[batched:]) for name, value in outputs.items()]
    model = with_graph(source, source.graph.node, taken, given)
    if not batched:
        _add_batch_axis(model.graph)
    return model


def _add_batch_axis(graph: onnx.GraphProto) -> None:
    """The graph's own tensors take other names, and lose or gain the axis on the way in and out."""
    inner = {value.name: f"{value.name}.single" for value in (*graph.input, *graph.output)}
    for node in nested(graph.node):
        node.input[:], node.output[:] = (
            [inner.get(name, name) for name in names] for names in (node.input, node.output)
        )
    for tensor in graph.initializer:
        tensor.name = inner.get(tensor.name, tensor.name)
    graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.int64), "edgekit.batch_axis"))
    for value in graph.input:
        graph.node.insert(0, helper.make_node("Squeeze", [value.name, "edgekit.batch_axis"], [inner[value.name]]))
    for value in graph.output:
        graph.node.append(helper.make_node("Unsqueeze", [inner[value.name], "edgekit.batch_axis"], [value.name]))
