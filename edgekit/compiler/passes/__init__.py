"""The optimisation stage: graph rewrites, each checked against the network before it."""

from edgekit.compiler.passes.order import BATCH, FRAME, FRAMES_CHECKED, for_cpu, for_gpu, optimise
from edgekit.compiler.passes.rewriting import Rewriter

__all__ = ["BATCH", "FRAME", "FRAMES_CHECKED", "Rewriter", "for_cpu", "for_gpu", "optimise"]
