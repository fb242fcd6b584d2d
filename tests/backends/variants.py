"""Toy bundles with several graph variants, which the stand-in's faults tell apart by name, and their engines."""

from edgekit import graphs
from edgekit.backends.tensorrt.tensorrt_backend import TensorRTBackend
from edgekit.bundle import GraphVariant
from tests.support.orin import ORIN
from tests.support.toys import locator, toy_bundle


def engine_of(bundle):
    return TensorRTBackend(ORIN).find_engine(bundle)


def toy_with(path, *precisions, network=None):
    """The same toy under each precision's name, before its FP32 graph `model.onnx`, which is named "locator"."""
    network, extra = network or locator(), []
    for precision in precisions:
        model = network.model.clone()
        model.graph.name = precision
        extra.append((GraphVariant(f"{precision}.onnx", precision, 0.0), graphs.serialize(model)))
    return toy_bundle(path, network, extra)
