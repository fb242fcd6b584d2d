"""Measuring how large each tensor gets."""

import numpy as np
import onnx
import onnx_ir as ir

from edgekit.compiler import legacy
from edgekit.compiler.memory import open_session
from edgekit.compiler.network import Network, Samples
from edgekit.compiler.synthetic import generated_for
from edgekit.progress import Progress, tracked
from edgekit.runtime.preprocess import feed_of

_MOST_SAMPLES = 24


def measure_peaks(network: Network, samples: Samples, progress: Progress) -> dict[str, float]:
    """The largest magnitude of every FP32 tensor that depends on the input, on the samples and on generated frames."""
    model = legacy.edit(network.proto)
    graph = model.graph
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    graph.outputs.clear()
    graph.outputs.extend(value for value in values if value.dtype == ir.DataType.FLOAT)
    names = [str(value.name) for value in graph.outputs]
    if not names:
        return {}
    session = open_session(_with_extremes(legacy.finish(model)).SerializeToString())

    inputs = len(network.spec.recipes)
    covered_and_dazzled = [[np.full((64, 64, 3), level, np.uint8)] * inputs for level in (0, 255)]
    generated = [*generated_for(network.spec), *(covered_and_dazzled if inputs else ())]
    peaks = np.zeros(len(names))
    for index in tracked(range(-len(generated), min(len(samples), _MOST_SAMPLES)), "Measuring ranges", progress):
        feed = feed_of(generated[index] if index < 0 else samples[index], network.spec.inputs)
        found = session.run({name: rows.repeat(session.fixed_batch or 1, axis=0) for name, rows in feed.items()})
        peaks = np.fmax(peaks, np.abs(list(found.values())).reshape(-1, 2).max(axis=1))
    return dict(zip(names, peaks.tolist(), strict=True))


def _with_extremes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, changed to give only each output's largest and smallest value."""
    nodes = [
        onnx.helper.make_node(reduction, [output.name], [f"{output.name}:{reduction}"], keepdims=0)
        for output in model.graph.output
        for reduction in ("ReduceMax", "ReduceMin")
    ]
    # ONNX Runtime starts from the last of such nodes. In this order it frees each tensor before it makes the next.
    model.graph.node.extend(reversed(nodes))
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in nodes)
    return model
