"""Moving the normalisation to where it costs nothing."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgekit import graphs
from edgekit.bundle import Recipe
from edgekit.compiler import legacy
from edgekit.compiler.network import Network
from edgekit.compiler.passes.layers import Convolution

_HALF_ROUNDING = 2.0**-11


def fold_normalisation(network: Network) -> Network:
    """A graph's own leading arithmetic goes into the recipe, and the recipe's into the first Conv, where exact."""
    model = legacy.edit(network.proto)
    inputs = {value.name: value for value in model.graph.inputs}
    recipes = tuple(
        _fold_into_conv(inputs[recipe.input], _absorb_arithmetic(inputs[recipe.input], recipe))
        for recipe in network.spec.recipes
    )
    if recipes == network.spec.recipes and len(model.graph) == len(network.proto.graph.node):
        return network
    return replace(network, model=legacy.finish(model), spec=network.spec.with_recipes(recipes))


def _absorb_arithmetic(image: ir.Value, recipe: Recipe) -> Recipe:
    while len(readers := graphs.readers(image)) == 1 and readers[0].op_type in ("Add", "Sub", "Mul", "Div"):
        node = readers[0]
        index = int(node.inputs[0] is image)
        values = _per_channel(graphs.operand(node, index), recipe)
        scales = node.op_type in ("Mul", "Div")
        if values is None or (node.op_type in ("Sub", "Div") and index == 0) or (scales and values.min() <= 0):
            break
        mean, std = np.array(recipe.mean), np.array(recipe.std)
        if scales:
            std = std / values if node.op_type == "Mul" else std * values
        else:
            mean = mean - values * std if node.op_type == "Add" else mean + values * std
        recipe = replace(recipe, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
        node.outputs[0].replace_all_uses_with(image)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    return recipe


def _per_channel(array: NDArray[Any] | None, recipe: Recipe) -> NDArray[np.float64] | None:
    shape = (1, recipe.channels, 1, 1) if recipe.layout == "nchw" else (1, 1, 1, recipe.channels)
    if array is None or (array.size > 1 and array.shape != shape[-array.ndim :]):
        return None
    return np.broadcast_to(array.ravel(), recipe.channels).astype(np.float64)


def _fold_into_conv(image: ir.Value, recipe: Recipe) -> Recipe:
    readers = graphs.readers(image)
    conv = Convolution.of(readers[0]) if len(readers) == 1 and recipe.layout == "nchw" else None
    if not conv:
        return recipe
    weights = conv.weights / np.reshape(recipe.std, (-1, 1, 1))
    with np.errstate(over="ignore"):
        if np.linalg.norm(weights.astype(np.float16) - weights) > _HALF_ROUNDING * np.linalg.norm(weights):
            return recipe
    graphs.set_operand(conv.node, 1, weights.astype(np.float32))
    # The mean stays in the recipe: a Conv pads with zeros, which stand for the mean only once it is subtracted.
    return replace(recipe, std=(1.0,) * recipe.channels)
