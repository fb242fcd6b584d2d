"""Fixing and freeing the batch axis."""

from dataclasses import replace

import numpy as np
import onnx

from edgekit.compiler.network import Network, Samples
from edgekit.compiler.passes.shapes import with_input_shapes
from edgekit.compiler.verify import check_same_outputs
from edgekit.runtime.preprocess import feed_of

_TRACED_BATCH = 101  # a prime, which no other size is mistaken for
_MOST_CHECKED = 3


def fix_batch(network: Network) -> Network:
    """A free batch axis becomes one, which lets every shape be folded."""
    if network.fixed_batch:
        return network
    model = onnx.ModelProto()
    model.CopyFrom(network.proto)
    del model.graph.value_info[:]
    for tensor in (*model.graph.input, *model.graph.output):
        for axis in tensor.type.tensor_type.shape.dim[:1]:
            axis.dim_value = 1
    return replace(network, model=model, spec=replace(network.spec, batch=1))


def free_batch(network: Network, batch: int) -> Network:
    """Takes any number of images up to `batch`."""
    model = network.proto
    if fixed := network.fixed_batch:
        shapes = {recipe.input: (fixed * _TRACED_BATCH, *recipe.shape) for recipe in network.spec.inputs}
        model = with_input_shapes(model, shapes, free_batch=True)
    return replace(network, model=model, spec=replace(network.spec, batch=batch))


def check_independent(network: Network, samples: Samples) -> None:
    """In a batch of different images, each must get the outputs that it gets alone."""
    count = network.fixed_batch or min(network.spec.batch, _MOST_CHECKED)
    batch = [index % len(samples) for index in range(count)]
    feeds = [feed_of(samples[index], network.spec.inputs) for index in batch]
    together = network.session.run({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    rows = [{name: tensor[index] for name, tensor in together.items()} for index in range(count)]
    check_same_outputs(network.spec, [network.run(samples[index]) for index in batch], rows)
