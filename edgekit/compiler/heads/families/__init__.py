"""The head families, a module each, in the order in which they are tried."""

from edgekit.compiler.heads.families.anchor_based import AnchorBasedFamily
from edgekit.compiler.heads.families.decoded_boxes import DecodedBoxesFamily
from edgekit.compiler.heads.families.dfl import DflFamily
from edgekit.compiler.heads.families.yolox import YoloxFamily

FAMILIES = (AnchorBasedFamily(), YoloxFamily(), DflFamily(), DecodedBoxesFamily())
