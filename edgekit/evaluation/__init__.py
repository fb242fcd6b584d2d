"""Scoring detections against labels, or against other detections."""

from edgekit.evaluation.classes import match_classes
from edgekit.evaluation.coco import read_coco
from edgekit.evaluation.labels import Dataset, LabelledImage, Labels
from edgekit.evaluation.metrics import ClassScores, Scores, score
from edgekit.evaluation.protocol import COCO_OPTIONS, detection_limit, scoring_options
from edgekit.evaluation.run import evaluate, read_labelled_image, score_matched
from edgekit.evaluation.yolo import read_yolo

__all__ = [
    "COCO_OPTIONS",
    "ClassScores",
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
