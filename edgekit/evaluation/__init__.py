"""Scoring detections against labels, or against other detections."""

from edgekit.evaluation.class_matching import match_classes
from edgekit.evaluation.coco_labels import read_coco
from edgekit.evaluation.dataset import Dataset, LabelledImage, Labels, read_labelled_image
from edgekit.evaluation.metrics import Scores, score
from edgekit.evaluation.scoring import COCO_OPTIONS, detection_limit, evaluate, score_matched, scoring_options
from edgekit.evaluation.yolo_labels import read_yolo

__all__ = [
    "COCO_OPTIONS",
    "Dataset",
    "LabelledImage",
    "Labels",
    "Scores",
    "detection_limit",
    "evaluate",
    "match_classes",
    "read_coco",
    "read_labelled_image",
    "read_yolo",
    "score",
    "score_matched",
    "scoring_options",
]
