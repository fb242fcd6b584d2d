"""Bringing a graph to the one form that the compiler works on: FP32, opset 17 or later, standard operators."""

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from edgekit.compiler.importer.structure import needed, nested, subgraphs, with_graph
from edgekit.compiler.legacy import at_least_opset, opset_of
from edgekit.compiler.weights import put_back, weights_of, without_weights
from edgekit.errors import ModelError

OPSET = 17

_INTEGER_OPERATORS = {"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear", "QGemm"}
_NMS_PLUGINS = {"EfficientNMS_TRT", "EfficientNMS_ONNX_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT", "TRTBatchedNMS"}


def refuse_integer_operators(model: onnx.ModelProto) -> None:
    kinds = {node.op_type for node in _all_nodes(model)}
    if found := sorted(kind for kind in kinds if kind in _INTEGER_OPERATORS or kind.startswith("QLinear")):
        raise ModelError(
            f"The model is already quantized with {', '.join(found)}, which TensorRT cannot parse."
            " Convert the float model that it was made from, with --precision int8."
        )


def without_nms_plugin(model: onnx.ModelProto) -> tuple[onnx.ModelProto, float | None]:
    """A graph that ends at the boxes and scores that a TensorRT NMS plugin took, and that plugin's IoU."""
    plugin = next((node for node in model.graph.node if node.op_type in _NMS_PLUGINS), None)
    if plugin is None:
        return model, None
    settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in plugin.attribute}
    if len(plugin.input) != 2:
        raise ModelError(f"The model's {plugin.op_type} node also decodes its boxes. Export the model without NMS.")
    boxes, scores = plugin.input
    nodes = needed(model.graph.node, plugin.input)
    if settings.get("score_activation"):
        nodes.append(helper.make_node("Sigmoid", [scores], [scores := f"{scores}.activated"]))
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (boxes, scores)]
    iou = settings.get("iou_threshold", settings.get("iouThreshold", 0.5))
    return with_graph(model, nodes, model.graph.input, outputs), round(float(iou), 4)


def widen_to_fp32(model: onnx.ModelProto) -> None:
    """Make every FP16 weight, cast and declared type FP32, in place."""
    nodes = _all_nodes(model)
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.type == onnx.AttributeProto.TENSOR:
            tensors.append(attribute.t)
        elif attribute.name in ("to", "dtype", "output_dtype") and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for tensor in tensors:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for graph in graphs:
        del graph.value_info[:]
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def raise_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    if opset_of(model) >= OPSET:
        return model
    # The converter cannot raise a function's body, so all are inlined but those that stand for a plugin.
    plugins = {
        (node.domain, node.op_type)
        for node in _all_nodes(model)
        if any(attribute.name == "plugin_namespace" for attribute in node.attribute)
    }
    flat = without_weights(model)
    if model.functions:
        flat = onnx.inliner.inline_selected_functions(flat, list(plugins), exclude=True)
    raised = at_least_opset(flat, OPSET)
    del raised.functions[:]
    raised.functions.extend(flat.functions)
    if opset_of(model) < 11:
        _keep_old_resizing(raised)
    del raised.graph.value_info[:]
    return put_back(raised, weights_of(model))


def _keep_old_resizing(model: onnx.ModelProto) -> None:
    """Before opset 11 a resize measured from the corner; the converter leaves it the later default, the centre."""
    for node in nested(model.graph.node):
        if node.op_type == "Resize":
            mode = next((attribute.s for attribute in node.attribute if attribute.name == "mode"), b"nearest")
            settings = {
                "mode": b"linear" if mode == b"bilinear" else mode,
                "coordinate_transformation_mode": b"asymmetric",
                "nearest_mode": b"floor",
            }
            del node.attribute[:]
            node.attribute.extend(helper.make_attribute(name, value) for name, value in settings.items())


def _all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return list(nested([*model.graph.node, *(node for function in model.functions for node in function.node)]))
