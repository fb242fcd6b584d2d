"""The ONNX parser, and the network that it fills."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from tensorrt import _operators
from tensorrt._common import (
    VERSION,
    Bound,
    DataType,
    LayerType,
    OnnxParserFlag,
    Refusal,
    data_type,
    fails_with,
    require,
    typed,
    use_logger,
    warn,
)
from tensorrt._compute import nested
from tensorrt._plugins import attributes_of

_LAYER_TYPES = {
    **dict.fromkeys(("Add", "Div", "Max", "Min", "Mul", "Pow", "Sub"), LayerType.ELEMENTWISE),
    **dict.fromkeys(("Gemm", "MatMul"), LayerType.MATRIX_MULTIPLY),
    **dict.fromkeys(("AveragePool", "MaxPool"), LayerType.POOLING),
    **dict.fromkeys(("Conv", "ConvTranspose"), LayerType.CONVOLUTION),
    "DequantizeLinear": LayerType.DEQUANTIZE,
    "QuantizeLinear": LayerType.QUANTIZE,
    "Shape": LayerType.SHAPE,
}


@dataclass
class _Known:
    kind: int = TensorProto.UNDEFINED
    shape: tuple | None = None
    value: np.ndarray | None = None
    is_output: bool = False


class ITensor(Bound):
    def __init__(self, name, known):
        self._name, self._known = name, known

    name = property(lambda self: self._name)
    shape = property(lambda self: self._known.shape)
    dtype = property(lambda self: data_type(helper.tensor_dtype_to_np_dtype(self._known.kind or TensorProto.FLOAT)))


class ILayer(Bound):
    name = metadata = ""

    def __init__(self, network, kind, name, metadata, inputs, outputs):
        self._network, self._kind, self._inputs, self._outputs = network, kind, inputs, outputs
        self._precision, self._output_types = None, {}
        self.name, self.metadata = name, metadata

    type = property(lambda self: self._kind)
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    @property
    def precision(self):
        return self._precision or DataType.FLOAT

    @precision.setter
    @fails_with(None)
    def precision(self, dtype):
        require(not self._network._strongly_typed, "A strongly typed network takes no layer precision")
        self._precision = typed(dtype, DataType)

    @fails_with(None)
    def set_output_type(self, index, dtype):
        require(not self._network._strongly_typed, "A strongly typed network takes no output type")
        self._output_types[index] = typed(dtype, DataType)


class INetworkDefinition(Bound):
    def __init__(self, builder, strongly_typed):
        self._builder, self._strongly_typed = builder, strongly_typed
        self._model, self._inputs, self._layers, self._tensors = None, [], [], {}
        self._layers_of = {}  # by the ONNX tensor that they compute
        self._adjusted_for_dla = False

    num_inputs = property(lambda self: len(self._inputs))
    num_layers = property(lambda self: len(self._layers))

    def get_input(self, index):
        return self._inputs[index]

    def get_layer(self, index):
        return self._layers[index]

    def _add(self, kind, name, metadata, inputs, outputs, computes):
        taken = sum(layer.name == name for layer in self._layers)
        tensors = (
            [ITensor(one, self._tensors.get(one, _Known())) if one else None for one in names]
            for names in (inputs, filter(None, outputs))
        )
        self._layers.append(ILayer(self, kind, f"{name}_{len(self._layers)}" if taken else name, metadata, *tensors))
        self._layers_of.setdefault(computes, []).append(self._layers[-1])


class OnnxParser(Bound):
    def __init__(self, network, logger):
        use_logger(logger)
        self._network, self._errors = typed(network, INetworkDefinition), []

    num_errors = property(lambda self: len(self._errors))

    def get_error(self, index):
        return self._errors[index]

    def set_flag(self, flag):
        self._network._adjusted_for_dla |= typed(flag, OnnxParserFlag).name == "ADJUST_FOR_DLA"

    def parse(self, model):
        network, node = self._network, onnx.NodeProto()
        registry = network._builder.get_plugin_registry()
        try:
            model = _without_functions(onnx.load_model_from_string(bytes(model)), registry)
            network._tensors = tensors = _tensors_of(model)
            for node in nested(model.graph.node):
                if _operators.is_built_in(node):
                    _operators.check(node, tensors, network._strongly_typed)
                else:
                    require(
                        registry._library_for(node), "Plugin not found, are its name, version and namespace correct?"
                    )
                _add_layers(network, node)
        except (Refusal, DecodeError) as error:
            self._errors.append(f"In node {node.name} with operator {node.op_type}: {error}")
            return False
        nodes = [read for node in model.graph.node for read in _operators.as_read(node, tensors)]
        network._model = onnx.ModelProto()
        network._model.CopyFrom(model)
        del network._model.graph.node[:]
        network._model.graph.node.extend(nodes)
        network._inputs = [ITensor(one.name, tensors[one.name]) for one in model.graph.input]
        network._inputs = [tensor for tensor in network._inputs if tensor._known.value is None]
        return True


def _without_functions(model, registry):
    """A local function is taken before a plugin is looked for, and its inputs can be captured by outer tensors."""
    functions = {function.name: function for function in model.functions}
    names, taken = {one.name for one in (*model.graph.input, *model.graph.initializer)}, set()
    for node in model.graph.node:
        prefers_plugin = (
            VERSION >= (10, 7) and "plugin_namespace" in attributes_of(node) and registry._library_for(node)
        )
        if node.op_type in functions and not _operators.is_built_in(node) and not prefers_plugin:
            function = functions[node.op_type]
            taken.add((function.domain, function.name))
            for inner in nested(function.node):
                inner.doc_string = f" | Local Function: {function.name}"
            for index, name in enumerate(function.input):
                if VERSION < (10, 8) and name in names and name != node.input[index]:
                    warn(f"Found input: {name} that does not correspond to an outside scope name.")
                    node.input[index] = name
        names.update(node.output)
    model = onnx.inliner.inline_selected_functions(model, sorted(taken)) if taken else model
    del model.functions[:]
    return model


def _tensors_of(model):
    """A plugin's output has its first input's type. Its shape is known only at the build."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.input.append(helper.make_tensor_value_info(".shape", TensorProto.INT64, [None]))
    for node in probe.graph.node:
        if not _operators.is_built_in(node):
            node.CopyFrom(helper.make_node("Reshape", [node.input[0], ".shape"], node.output[:1]))
    graph = onnx.shape_inference.infer_shapes(probe, data_prop=True).graph
    nodes = list(nested(graph.node))
    graphs = [graph, *(attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g"))]
    tensors = {name: _Known() for node in nodes for name in node.output}
    for value in (value for one in graphs for value in (*one.input, *one.value_info, *one.output)):
        kind = value.type.tensor_type
        shape = tuple(size.dim_value if size.HasField("dim_value") else -1 for size in kind.shape.dim)
        tensors[value.name] = _Known(kind.elem_type, shape if kind.HasField("shape") else None)
    for tensor in (tensor for one in graphs for tensor in one.initializer):
        tensors[tensor.name] = _Known(tensor.data_type, tuple(tensor.dims), numpy_helper.to_array(tensor))
    for node in nodes:
        if node.op_type == "Constant":
            [value] = attributes_of(node).values()
            is_tensor = isinstance(value, TensorProto)
            tensors[node.output[0]].value = numpy_helper.to_array(value) if is_tensor else np.array(value)
    for output in graph.output:
        tensors[output.name].is_output = True
    return tensors


def _add_layers(network, node):
    """As in the parser, a constant operand gets a layer, and so does Gemm's bias, without the node's name."""
    if node.op_type == "Constant":
        return
    name, result = node.name or f"node_of_{node.output[0]}", node.output[0]
    metadata = f"[ONNX Layer: {name}{node.doc_string * node.doc_string.startswith(' | ')}]"
    kind = _LAYER_TYPES.get(node.op_type, LayerType.IDENTITY) if _operators.is_built_in(node) else LayerType.PLUGIN_V3
    for operand in node.input if kind == LayerType.ELEMENTWISE else ():
        if network._tensors[operand].value is not None and operand not in network._layers_of:
            network._add(LayerType.CONSTANT, operand, "", [], [operand], operand)
    if node.op_type == "Gemm" and len(node.input) > 2:
        network._add(kind, name, metadata, node.input[:2], [f"{name}_output"], result)
        network._add(LayerType.ELEMENTWISE, "(Unnamed Layer)", "", [f"{name}_output", node.input[2]], [result], result)
    else:
        network._add(kind, name, metadata, node.input, node.output, result)
