"""Taking the weights out of a model and putting them back. ONNX's tools copy a whole model up to seven times."""

from collections.abc import Mapping
from math import prod
from typing import Any, TypeVar

import onnx
from onnx import TensorProto

Message = TypeVar("Message", onnx.ModelProto, onnx.GraphProto, onnx.NodeProto)

# No shape depends on the values of a tensor of one of these types that is this large.
_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT8)
_LEAST_ELEMENTS = 1024


def weights_of(model: onnx.ModelProto) -> dict[str, TensorProto]:
    """The main graph's large initializers and Constants themselves, by the names under which nodes read them."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if (node.domain, node.op_type, [one.name for one in node.attribute]) == ("", "Constant", ["value"]):
            tensors[node.output[0]] = node.attribute[0].t
    outputs = {output.name for output in model.graph.output}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.data_type in _TYPES and prod(tensor.dims) >= _LEAST_ELEMENTS and name not in outputs
    }


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each of `weights_of` has its type and shape, and no values."""
    weights = weights_of(model)
    hollow = {name: TensorProto(name=t.name, data_type=t.data_type, dims=t.dims) for name, t in weights.items()}

    def copied(node: onnx.NodeProto) -> onnx.NodeProto:
        if node.op_type != "Constant" or node.output[0] not in hollow:
            return node
        return _replaced(node, attribute=[onnx.helper.make_attribute("value", hollow[node.output[0]])])

    initializers = [hollow.get(tensor.name, tensor) for tensor in model.graph.initializer]
    graph = _replaced(model.graph, node=map(copied, model.graph.node), initializer=initializers)
    return _replaced(model, graph=graph)


def put_back(model: onnx.ModelProto, weights: Mapping[str, TensorProto]) -> onnx.ModelProto:
    """Fill, in place, a model that was made from one `without_weights`."""
    for name, tensor in weights_of(model).items():
        if name in weights:
            tensor.CopyFrom(weights[name])
    return model


def weight_bytes(model: onnx.ModelProto) -> int:
    """Unlike `ByteSize`, this does not serialize the model."""
    types = onnx.helper.tensor_dtype_to_np_dtype
    return sum(prod(tensor.dims) * types(tensor.data_type).itemsize for tensor in weights_of(model).values())


def _replaced(message: Message, **fields: Any) -> Message:
    return type(message)(**{field.name: value for field, value in message.ListFields()} | fields)
