"""Finding the layers in other people's exports."""

import copy

import onnx

from edgekit.compiler import legacy
from edgekit.compiler.fusion import fourier, sampling
from edgekit.compiler.fusion.probe import ANCHORS, Probe
from edgekit.compiler.fusion.proposals import try_to_apply
from edgekit.layers.functions import LAYERS, attach

# The last two take what the others have left.
_FINDERS = (
    sampling.find_attention,
    sampling.find_dysample,
    sampling.find_affine_sample,
    fourier.find_real_fft2,
    fourier.find_inverse_real_fft2,
    sampling.lower_affine_grid,
    fourier.lower_dft,
)


def fuse(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """The graph with layers in place of their chains, and a label for each replacement.

    The model is FP32, and its inputs have a fixed size apart from the batch.
    """
    if not any(node.op_type in ANCHORS for node in model.graph.node):
        return model, []
    fused = legacy.finish(legacy.edit(model))
    probe = Probe(fused)
    found: list[str] = []
    for finder in _FINDERS:
        for node in list(probe.nodes):
            anchor = node.output[0]
            if probe.producers.get(anchor) is node:  # not yet replaced
                applied = (one.label for one in finder(probe, node) if try_to_apply(probe, anchor, one))
                found.extend(filter(None, [next(applied, None)]))
    if not found:
        return model, []
    nodes = copy.deepcopy(probe.nodes)
    del fused.graph.node[:]
    fused.graph.node.extend(nodes)
    attach(fused, LAYERS.values())
    return legacy.finish(legacy.edit(fused)), found
