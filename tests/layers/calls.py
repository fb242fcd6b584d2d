"""A case as a call of its layer, in PyTorch and in ONNX."""

import itertools

import onnx_ir as ir

from edgekit.layers import LAYERS, variants
from edgekit.layers.functions import Builder

_NORMS = {0.0: "backward", 0.5: "ortho", 1.0: "forward"}


def torch_function(case):
    """A function of the case's inputs, as tensors."""
    from edgekit.layers import attention, fourier, sampling, scan

    given = case.attributes
    if case.name == "DeformableAttention":
        maps = zip(given["heights"], given["widths"], given["starts"], strict=True)
        shapes, points = zip(*((level[:2], len(list(same))) for level, same in itertools.groupby(maps)), strict=True)
        return lambda *inputs: attention.deformable_attention(*inputs, shapes, points)
    if case.name == "InverseRealFft2":
        width, norm = 2 * case.inputs[0].shape[3] - 2 + given["odd_width"], _NORMS[1 - given["power"]]
        return lambda spectrum: fourier.InverseRealFft2(norm)(spectrum, width)
    return {
        "AffineSample": lambda x, theta: sampling.AffineSample(bool(given["align_corners"]), given["padding_mode"])(
            x, theta.to(x.dtype)
        ),
        "DySample": lambda x, offset: sampling.dysample(x, offset, **given),
        "RealFft2": lambda x: fourier.RealFft2(_NORMS[given["power"]])(x),
        "SelectiveScan": lambda *inputs: scan.selective_scan(*inputs, **given),
        "SelectiveScan2d": scan.selective_scan_2d,
    }[case.name]


def onnx_model(case, opset=18):
    """The graph, and its feed."""
    layer = LAYERS[case.name]
    feed = dict(zip(layer.inputs, case.inputs, strict=True))
    inputs = [ir.val(name, ir.DataType.from_numpy(x.dtype), x.shape) for name, x in feed.items()]
    output = Builder().call(layer, inputs, **case.attributes)
    output.name, output.dtype, output.shape = "y", inputs[0].dtype, ir.Shape([None] * case.inputs[0].ndim)
    graph = ir.Graph(inputs, [output], nodes=[output.producer()], opset_imports={"": opset}, name="case")
    return variants.attach_bodies(ir.Model(graph, ir_version=10)), feed
