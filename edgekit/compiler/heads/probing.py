"""Running the source model once at a fixed size, and cutting its graph at tensors of that run."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from edgekit import graphs
from edgekit.backends.executor import Tensors
from edgekit.bundle import ModelSpec, Recipe
from edgekit.bundle.spec import Output
from edgekit.compare.comparison import compare_arrays
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.importer.image_inputs import fix_inputs
from edgekit.compiler.network import Network
from edgekit.compiler.synthetic import generated_samples
from edgekit.errors import InferenceError, ModelError, option

_WIDEST_KERNEL_PADDING = 4


def probe(source: SourceModel, recipes: Sequence[Recipe]) -> DecodeTrace:
    """Run the source on a generated frame. Raise ModelError if it fails, or if importing it changed its results."""

    def sized(model: ir.Model) -> Network:
        return Network(fix_inputs(model, recipes, source.batch), ModelSpec(tuple(recipes), Output()), optimize=False)

    network = sized(source.model)
    feed = network.feed(generated_samples(len(recipes), 1))
    try:
        trace = DecodeTrace(network, feed)
        _refuse_padded_input(network, feed)
        if source.at_own_opset:
            _check_raised_opset(sized(source.at_own_opset), trace, feed)
    except InferenceError as error:
        raise _cannot_run(source, recipes[0], error) from None
    return trace


def cut_at(trace: DecodeTrace, names: Sequence[str]) -> ir.Model:
    """Return the traced graph up to these float tensors, each of which has a batch axis."""
    return declare_outputs(trace, trace.network.extract(names).model, [trace.values[name].shape[1:] for name in names])


def declare_outputs(trace: DecodeTrace, model: ir.Model, shapes: Sequence[tuple[int, ...]]) -> ir.Model:
    """Give the outputs of a part of the traced graph a batch axis and these shapes after it, in place.

    A batch axis that is declared free, but in which one image changes another's result, is fixed at 1.
    """
    for value, shape in zip(model.graph.outputs, shapes, strict=True):
        value.type, value.shape = (
            ir.TensorType(ir.DataType.FLOAT),
            ir.Shape((trace.network.fixed_batch or "batch", *shape)),
        )
    if not (trace.network.fixed_batch or _batches_work(replace(trace.network, model=model, optimize=True), trace)):
        for value in (*model.graph.inputs, *model.graph.outputs):
            value.shape = ir.Shape((1, *(graphs.sizes(value) or ())[1:]))
    return model


def _batches_work(network: Network, trace: DecodeTrace) -> bool:
    alone = {name: trace.values[name] for name in network.session.inputs}
    try:
        expected = network.run_feed(alone)
        both = network.run_feed({name: np.concatenate([image[..., ::-1, :], image]) for name, image in alone.items()})
    except InferenceError:
        return False
    return all(_alike(both[name][1:], value) for name, value in expected.items())


def _refuse_padded_input(network: Network, feed: Tensors) -> None:
    """Refuse padding above or left of the picture. It may shift every box, which mirroring does not always show."""
    pixels = set(network.model.graph.inputs)
    amounts: list[ir.Value] = []
    for node in network.model.graph:
        if node.op_type not in ("Conv", "Shape") and pixels.intersection(node.inputs):
            pixels.update(node.outputs)
            amounts += filter(None, node.inputs[1:2]) if node.op_type == "Pad" else []
    if not amounts:
        return
    widest = max(int(np.split(pads, 2)[0].max()) for pads in network.extract(amounts).run_feed(feed).values())
    if widest > _WIDEST_KERNEL_PADDING:
        raise ModelError(
            f"The model pads its own input by {widest} pixels at the top or left, so it is not clear where its boxes"
            " lie in the picture. Export it without that padding: edgekit letterboxes frames itself."
        )


def _check_raised_opset(original: Network, trace: DecodeTrace, feed: Tensors) -> None:
    made = {value.name for node in original.model.graph for value in node.outputs}
    names = [name for name in (*trace.layer_outputs, *trace.outputs) if name in made and name in trace.values]
    before = original.extract([*trace.outputs, *names]).run_feed(feed)
    if not all(_alike(before[name], trace.values[name]) for name in names):
        raise ModelError(
            f"Raising the graph from opset {graphs.opset_of(original.model)} changes its results."
            f" Export the model at opset {graphs.opset_of(trace.network.model)}."
        )


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare the sorted values, because rounding can reorder a DETR's queries."""
    compared = compare_arrays(np.sort(second, None), np.sort(first, None), rtol=0.01, atol=0.01, equal_nan=True)
    return first.shape == second.shape and not compared.failures


def _cannot_run(source: SourceModel, recipe: Recipe, error: InferenceError) -> ModelError:
    unknown = {
        node.op_type
        for node in source.model.graph.all_nodes()
        if node.op_identifier() not in source.model.functions and not onnx.defs.has(node.op_type, node.domain)
    }
    if unknown and "cannot load" in str(error):
        return ModelError(
            f"{source.name} uses {', '.join(sorted(unknown))}, which ONNX does not define, so it cannot be checked."
            " Export it with standard operators only."
        )
    fix = (
        f"Pass the size that it was trained at with {option('size')}."
        if source.resizable
        else "Export the model again."
    )
    if "IR version" in str(error) or "official support" in str(error):
        fix = "The file is newer than this ONNX Runtime: upgrade onnxruntime, or export with an older opset and onnx."
    cause = " ".join(str(error).split()).rstrip(".")
    return ModelError(f"{source.name} fails on a {recipe.width}x{recipe.height} input. {cause}. {fix}")
