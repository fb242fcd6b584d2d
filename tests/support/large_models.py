"""Models with many weights that are quick to run, and that detect what the sample model does."""

import numpy as np
import onnx
from onnx import numpy_helper

from edgekit import sample

_COARSEST_MAP = 10  # cells a side


def widened_sample(path, copies, layers=None):
    """The sample model with `copies` of each channel on its coarsest map, or only in these of that map's layers.

    Layers that meet in a residual Add must be chosen together.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load(sample.MODEL))
    graph, random = model.graph, np.random.default_rng(0)
    shapes = {value.name: [size.dim_value for size in value.type.tensor_type.shape.dim] for value in graph.value_info}
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    activated = {node.input[0] for node in graph.node if node.op_type == "Sigmoid"}
    coarse = [
        node.name
        for node in graph.node
        if node.op_type == "Conv" and node.output[0] in activated and shapes[node.output[0]][2] == _COARSEST_MAP
    ]
    chosen = coarse if layers is None else [coarse[index] for index in layers]
    counts = {graph.input[0].name: np.ones(3, int)}  # by tensor: how many copies each of its old channels has

    def set_input(node, index, array):
        node.input[index] = f"{node.name}.{index}"
        graph.initializer.append(numpy_helper.from_array(array, node.input[index]))

    for node in (node for node in graph.node if node.input[0] in counts):
        read = counts[node.input[0]]
        if node.op_type == "Conv":
            kernel, bias = (weights[name] for name in node.input[1:])
            made = counts[node.output[0]] = np.full(len(kernel), copies if node.name in chosen else 1)
            kernel = (kernel / read[:, None, None].astype(np.float32)).repeat(read, axis=1).repeat(made, axis=0)
            set_input(node, 1, kernel * (0.995 + 0.01 * random.random(kernel.shape, np.float32)))
            set_input(node, 2, bias.repeat(made))
        elif node.op_type == "Split":
            parts = np.split(read, np.cumsum(weights[node.input[1]])[:-1])
            counts |= dict(zip(node.output, parts, strict=True))
            set_input(node, 1, np.array([part.sum() for part in parts]))
        elif node.op_type == "Concat":
            counts[node.output[0]] = np.concatenate([counts[name] for name in node.input])
        elif node.op_type != "Reshape":
            counts[node.output[0]] = read
    del graph.value_info[:]
    used = {name for node in graph.node for name in node.input}
    for index in reversed([index for index, tensor in enumerate(graph.initializer) if tensor.name not in used]):
        del graph.initializer[index]
    onnx.save(model, path)
    return path
