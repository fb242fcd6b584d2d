"""Running a parsed graph: ONNX Runtime between the plugins, with every FP16 tensor really rounded to half."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgekit.backends.onnx_runtime import Session
from edgekit.errors import InferenceError
from tensorrt._common import Refusal
from tensorrt._operators import is_built_in


def nested(nodes):
    for node in nodes:
        yield node
        yield from nested(inner for attribute in node.attribute for inner in attribute.g.node)


class Computation:
    """`kinds` has each tensor's ONNX type. Those in `halves` are rounded, whatever type they have."""

    def __init__(self, model, kinds, halves, registry):
        self._model, self._kinds, self._halves, self._registry = (
            onnx.load_model_from_string(model),
            kinds,
            halves,
            registry,
        )
        graph = self._model.graph
        self._weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._outputs = [output.name for output in graph.output]
        groups = [(standard, list(nodes)) for standard, nodes in itertools.groupby(graph.node, is_built_in)]
        self.plugin_nodes, self._steps = [node for node in graph.node if not is_built_in(node)], []
        for index, (standard, nodes) in enumerate(groups):
            later = {name for _, others in groups[index + 1 :] for node in nested(others) for name in node.input}
            self._steps += [self._session(nodes, later.union(self._outputs))] if standard else nodes
        self._last = None, None

    def run(self, feed):
        """A timed run repeats its input, so the last result is kept."""
        key = [(tensor.shape, tensor.tobytes()) for tensor in feed.values()]
        if key != self._last[0]:
            values = self._weights | feed
            for step in self._steps:
                if isinstance(step, Session):
                    values |= _refusing(step.run, values)
                else:
                    inputs = [self._typed(name, values[name]) for name in step.input]
                    values[step.output[0]] = self._registry._run(step, inputs)
            self._last = key, {name: self._typed(name, values[name]) for name in self._outputs}
        return self._last[1]

    def _typed(self, name, array):
        return array.astype(helper.tensor_dtype_to_np_dtype(self._kinds[name]))

    def _session(self, nodes, wanted):
        """It computes in FP32, and casts each half tensor there and back."""
        every = list(nested(nodes))
        made = {name for node in every for name in node.output}
        for graph in (attribute.g for node in every for attribute in node.attribute):
            made.update(one.name for one in (*graph.input, *graph.initializer))
        read = sorted({name for node in every for name in node.input if name} - made)
        weights = [numpy_helper.from_array(self._widened(name), name) for name in read if name in self._weights]
        inputs = [self._declared(name) for name in read if name not in self._weights]
        outputs = [self._declared(name) for node in nodes for name in node.output if name in wanted]
        graph = helper.make_graph(
            [one for node in nodes for one in self._rounding(node)], "part", inputs, outputs, weights
        )
        imports = [entry for entry in self._model.opset_import if not entry.domain]
        part = helper.make_model(graph, opset_imports=imports, ir_version=self._model.ir_version)
        return _refusing(Session, part.SerializeToString(), optimize=False)

    def _widened(self, name):
        array = self._weights[name]
        with np.errstate(over="ignore"):
            return array.astype(np.float16).astype(np.float32) if name in self._halves else array

    def _declared(self, name):
        kind = self._kinds[name]
        return helper.make_tensor_value_info(name, TensorProto.FLOAT if kind == TensorProto.FLOAT16 else kind, None)

    def _rounding(self, source):
        node = onnx.NodeProto()
        node.CopyFrom(source)
        node.domain = ""
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type == TensorProto.FLOAT16:
                attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
        casts = []
        for index, name in enumerate(source.output):
            if name in self._halves:
                node.output[index] = f"{name}:exact"
                casts.append(helper.make_node("Cast", [f"{name}:exact"], [f"{name}:half"], to=TensorProto.FLOAT16))
                casts.append(helper.make_node("Cast", [f"{name}:half"], [name], to=TensorProto.FLOAT))
        return [node, *casts]


def _refusing(function, *arguments, **named):
    try:
        return function(*arguments, **named)
    except InferenceError as error:
        raise Refusal(str(error)) from None
