"""FP16: a strongly typed graph in which whatever half precision would harm stays in FP32."""

from dataclasses import replace

from edgekit.compiler import fusion, legacy
from edgekit.compiler.fp16.ranges import measure_peaks
from edgekit.compiler.fp16.retyping import retype
from edgekit.compiler.fp16.risks import find_risks
from edgekit.compiler.fp16.rounding import with_half_rounding
from edgekit.compiler.network import Network, Samples
from edgekit.progress import Progress, silent

__all__ = ["half_risks", "to_half", "to_half_explained", "with_half_rounding"]

_HALF_QDQ_OPSET = 19


def to_half(network: Network, samples: Samples) -> Network:
    return to_half_explained(network, samples)[0]


def to_half_explained(
    network: Network, samples: Samples, *, cautious: bool = False, progress: Progress = silent
) -> tuple[Network, dict[str, str]]:
    """The FP16 network, and why each node that stays in FP32 does, by the name of its first output.

    With `cautious`, or with no samples, norms, softmaxes and large reductions stay whatever their ranges.
    """
    if any(node.op_type == "DequantizeLinear" for node in network.proto.graph.node):
        network = replace(network, model=fusion.attach_bodies(legacy.at_least_opset(network.proto, _HALF_QDQ_OPSET)))
    risks = half_risks(network, samples, cautious=cautious, progress=progress)
    return replace(network, model=retype(network.proto, risks)), risks


def half_risks(
    network: Network, samples: Samples, *, cautious: bool = False, progress: Progress = silent
) -> dict[str, str]:
    """Why each node that half precision would harm is at risk, by the name of its first output."""
    return find_risks(network, measure_peaks(network, samples, progress), cautious or not samples)
