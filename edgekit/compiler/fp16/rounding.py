"""Running an FP16 graph as a GPU would. ONNX Runtime's CPU provider computes it in FP32, which hides overflow."""

import numpy as np
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler import legacy
from edgekit.compiler.fp16.retyping import FLOAT, HALF
from edgekit.compiler.network import Network


def with_half_rounding(network: Network) -> Network:
    """An FP32 copy that casts every FP16 tensor to half and back."""
    model = legacy.edit(network.proto)
    graph = model.graph
    for value in graph.initializers.values():
        if value.dtype == HALF and (array := graphs.constant(value)) is not None:
            value.const_value, value.type = ir.tensor(array.astype(np.float32), name=value.name), ir.TensorType(FLOAT)
    for node in graph:
        if node.op_type == "Cast" and node.attributes["to"].as_int() == HALF:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT)
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        if value.dtype == HALF:
            value.type = ir.TensorType(FLOAT)
            half = graphs.add_node(graph, f"{value.name}.half", "Cast", [None], to=int(HALF))
            rounded = graphs.add_node(graph, f"{value.name}.rounded", "Cast", [half], to=int(FLOAT))
            if value.is_graph_input():
                value.replace_all_uses_with(rounded)
            else:
                graphs.replace_value(value, rounded)
            graphs.producer(half).replace_input_with(0, value)
    return Network(legacy.finish(model), network.spec, network.decode, optimize=False)
