"""Running the source model once, and holding what was made of it to that run."""

from collections.abc import Sequence

import numpy as np
import onnx

from edgekit.backends.executor import Tensors
from edgekit.bundle import Recipe
from edgekit.compiler.heads.tail import Tail
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.importer.inputs import at_size
from edgekit.compiler.importer.structure import nested
from edgekit.compiler.legacy import opset_of, with_outputs
from edgekit.compiler.memory import open_session
from edgekit.compiler.preprocessing.trials import batch_of
from edgekit.compiler.synthetic import generated_samples
from edgekit.compiler.weights import put_back, weights_of
from edgekit.errors import InferenceError, ModelError

_WIDEST_KERNEL_PADDING = 4


def probe(source: SourceModel, recipes: Sequence[Recipe]) -> Tail:
    feed = batch_of(generated_samples(len(recipes), 1)[0], recipes, source.batch)
    try:
        tail = Tail(at_size(source.model, recipes, source.batch), feed)
        _check_origin(tail.model, feed)
        if source.older_form:
            _check_raised_opset(at_size(source.older_form, recipes, source.batch), tail, feed)
    except InferenceError as error:
        raise _cannot_run(source, recipes[0], error) from None
    return tail


def _check_origin(model: onnx.ModelProto, feed: Tensors) -> None:
    """Padding above or left of the picture may shift every box, and a mirrored frame does not show a vertical shift."""
    pixels = set(feed)
    amounts: list[str] = []
    for node in model.graph.node:
        if node.op_type not in ("Conv", "Shape") and pixels.intersection(node.input):
            pixels.update(node.output)
            amounts += node.input[1:2] if node.op_type == "Pad" else []
    if not amounts:
        return
    ran = open_session(with_outputs(model, amounts).SerializeToString(), optimize=False).run(feed)
    if (widest := max(int(np.split(ran[name], 2)[0].max()) for name in amounts)) > _WIDEST_KERNEL_PADDING:
        raise ModelError(
            f"The model pads its own input by {widest} pixels at the top or left, so it is not clear where its boxes"
            " lie in the picture. Export it without that padding: edgekit letterboxes frames itself."
        )


def with_working_batch(model: onnx.ModelProto, tail: Tail) -> onnx.ModelProto:
    """A batch axis that is declared free but gives a second image another result is fixed at 1, in place."""
    if model.graph.input[0].type.tensor_type.shape.dim[0].dim_value:
        return model
    session = open_session(model.SerializeToString())
    alone = {name: tail.values[name] for name in session.inputs}
    try:
        expected = session.run(alone)
        together = session.run({name: np.concatenate([image[..., ::-1, :], image]) for name, image in alone.items()})
        works = all(_alike(together[name][1:], value) for name, value in expected.items())
    except InferenceError:
        works = False
    if not works:
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = 1
    return model


def _check_raised_opset(older: onnx.ModelProto, tail: Tail, feed: Tensors) -> None:
    made = {name for node in older.graph.node for name in node.output}
    names = [name for name in (*tail.roots, *tail.outputs) if name in made and name in tail.values]
    content = put_back(with_outputs(older, names), weights_of(tail.model)).SerializeToString()
    before = open_session(content, optimize=False).run(feed)
    if not all(_alike(before[name], tail.values[name]) for name in names):
        raise ModelError(
            f"Raising the graph from opset {opset_of(older)} changes its results."
            f" Export the model at opset {opset_of(tail.model)}."
        )


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Sorted, because rounding can reorder queries."""
    if first.shape != second.shape:
        return False
    return np.allclose(np.sort(first, None), np.sort(second, None), rtol=0.01, atol=0.01, equal_nan=True)


def _cannot_run(source: SourceModel, recipe: Recipe, error: InferenceError) -> ModelError:
    defined = {(function.domain, function.name) for function in source.model.functions}
    unknown = {
        node.op_type
        for node in nested(source.model.graph.node)
        if (node.domain, node.op_type) not in defined and not onnx.defs.has(node.op_type, node.domain)
    }
    if unknown and "cannot load" in str(error):
        return ModelError(
            f"{source.name} uses {', '.join(sorted(unknown))}, which ONNX does not define, so it cannot be checked."
            " Export it with standard operators only."
        )
    fix = "Pass the size that it was trained at with --size." if source.resizable else "Export the model again."
    if "IR version" in str(error) or "official support" in str(error):
        fix = "The file is newer than this ONNX Runtime: upgrade onnxruntime, or export with an older opset and onnx."
    cause = " ".join(str(error).split()).rstrip(".")
    return ModelError(f"{source.name} fails on a {recipe.width}x{recipe.height} input. {cause}. {fix}")
