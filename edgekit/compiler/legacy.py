"""TRANSITIONAL: the protobuf forms of the helpers in `edgekit.graphs`."""

from collections.abc import Iterable
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from edgekit.compiler.weights import put_back, weights_of, without_weights
from edgekit.errors import ModelError


def edit(model: onnx.ModelProto) -> ir.Model:
    """A copy with every type and shape that can be inferred, and with its constants as initializers."""
    editable = ir.from_proto(onnx.shape_inference.infer_shapes(without_weights(model), data_prop=True))
    common.RemoveInitializersFromInputsPass()(editable)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(editable)
    for name, tensor in weights_of(model).items():
        editable.graph.initializers[name].const_value = _shared(name, tensor)
    return editable


def _shared(name: str, proto: onnx.TensorProto) -> ir.LazyTensor:
    """A tensor that reads the proto's values, and that can be renamed without changing the proto."""
    tensor = ir.serde.deserialize_tensor(proto)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(proto.dims), name=name)


def finish(model: ir.Model) -> onnx.ModelProto:
    """Sorted, with unique names, and without dead nodes or inner shapes that an edit may have left stale."""
    common.TopologicalSortPass()(model)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    model.ir_version = max(model.ir_version, 4)  # before 4, an initializer had to be an input
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]
    return proto


def with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy that also gives these inner tensors."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    present = {output.name for output in model.graph.output}
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in present)
    return copy


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1)


def at_least_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if opset_of(model) >= opset:
        return model
    try:
        raised = onnx.version_converter.convert_version(without_weights(model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"The graph cannot be raised from opset {opset_of(model)} to {opset}: {error}. Export it at opset {opset}."
        ) from None
    del raised.functions[:]
    raised.functions.extend(model.functions)
    for entry in (entry for function in raised.functions for entry in function.opset_import if not entry.domain):
        entry.version = opset
    raised.ir_version = max(raised.ir_version, onnx.helper.find_min_ir_version_for(raised.opset_import, True))
    return put_back(raised, weights_of(model))


def weight_files(path: Path) -> list[str]:
    """The files beside an ONNX file that hold its weights."""
    tensors = onnx.external_data_helper._get_all_tensors(onnx.load_model_from_string(path.read_bytes()))
    return sorted({entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"})
