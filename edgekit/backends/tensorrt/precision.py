"""Keeping chosen nodes in FP32, in a weakly typed network whose other layers TensorRT 10 may run in FP16."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any


def keep_in_fp32(trt: Any, config: Any, layers: Sequence[Any], tensors: Iterable[str]) -> None:
    """`tensors` are the nodes' outputs, by their names in the ONNX graph."""
    producers = {tensor.name: layer for layer in layers for tensor in _outputs(layer)}
    quantizing = (trt.LayerType.QUANTIZE, trt.LayerType.DEQUANTIZE)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in (one for name in tensors if name in producers for one in _layers_of_node(producers[name], producers)):
        if layer.type in (*quantizing, trt.LayerType.SHAPE):  # they have no precision to choose
            continue
        for index, tensor in enumerate(_outputs(layer)):
            if tensor.dtype == trt.DataType.FLOAT:
                layer.set_output_type(index, trt.DataType.FLOAT)
        floats = [tensor for tensor in _inputs(layer) if tensor.dtype == trt.DataType.FLOAT]
        sources = [producers.get(tensor.name) for tensor in floats]
        # A layer whose data and weights are both dequantized runs in INT8, so only its output is constrained.
        quantized = sum(source is not None and source.type in quantizing for source in sources) > 1
        if floats and not quantized:
            layer.precision = trt.DataType.FLOAT


def _layers_of_node(last: Any, producers: Mapping[str, Any]) -> Iterator[Any]:
    """The parser can make several layers of one node. It gives them the same metadata, or none."""
    waiting, seen, metadata = [last], set(), ""
    while waiting:
        layer = waiting.pop()
        metadata = metadata or layer.metadata
        if layer.name not in seen and layer.metadata in ("", metadata):
            seen.add(layer.name)
            waiting += [producers[tensor.name] for tensor in _inputs(layer)[::-1] if tensor.name in producers]
            yield layer


def _inputs(layer: Any) -> list[Any]:
    """An optional input that is left out is None."""
    return [tensor for index in range(layer.num_inputs) if (tensor := layer.get_input(index)) is not None]


def _outputs(layer: Any) -> list[Any]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]
