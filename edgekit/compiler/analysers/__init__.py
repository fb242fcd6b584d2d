"""Finding how a model is fed and what its outputs mean. Each task has a module here, and a line in the table."""

from edgekit.compiler.analysers import detection_analyser, enhancement_analyser, segmentation_analyser, tensor_analyser
from edgekit.compiler.analysers.analyser import Analyser

__all__ = ["ANALYSERS", "Analyser"]

ANALYSERS: dict[str, Analyser] = {
    "detect": detection_analyser.ANALYSER,
    "segment": segmentation_analyser.ANALYSER,
    "enhance": enhancement_analyser.ANALYSER,
    "tensor": tensor_analyser.ANALYSER,
}
