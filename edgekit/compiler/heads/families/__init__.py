"""The head families, a module each, in the order in which they are tried."""

from edgekit.compiler.heads.families.anchor_based import AnchorBasedFamily
from edgekit.compiler.heads.families.blaze import BlazeFamily
from edgekit.compiler.heads.families.decoded_boxes import DecodedBoxesFamily
from edgekit.compiler.heads.families.dfl import DflFamily
from edgekit.compiler.heads.families.heat_map import HeatMapFamily
from edgekit.compiler.heads.families.priors import PriorsFamily
from edgekit.compiler.heads.families.scrfd import ScrfdFamily
from edgekit.compiler.heads.families.yolo_fastest import YoloFastestFamily
from edgekit.compiler.heads.families.yolo_landmarks import YoloLandmarksFamily
from edgekit.compiler.heads.families.yolox import YoloxFamily

FAMILIES = (
    AnchorBasedFamily(),
    YoloxFamily(),
    DflFamily(),
    YoloLandmarksFamily(),
    YoloFastestFamily(),
    HeatMapFamily(),
    ScrfdFamily(),
    BlazeFamily(),
    PriorsFamily(),
    DecodedBoxesFamily(),
)
