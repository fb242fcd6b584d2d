"""How detections are made for scoring."""

from collections.abc import Mapping, Sequence

from edgekit.evaluation.classes import has_cocos_names
from edgekit.evaluation.labels import Dataset
from edgekit.tasks.task import CallOptions

COCO_OPTIONS = CallOptions(conf=0.001, max_det=100, multi_label=True)
"""COCO's published protocol."""

_DETECTIONS_AN_OBJECT = 10


def scoring_options(dataset: Dataset, names: Sequence[str], classes: Mapping[int, int]) -> CallOptions:
    """COCO's protocol for COCO's sets. In others, neither a dense scene nor an unlabelled class may use up the limit.

    `names` are the model's, and `classes` come from `match_classes`.
    """
    listed = names if dataset.names is None else dataset.names.values()
    if dataset.most_objects <= COCO_OPTIONS.max_det and has_cocos_names(listed):
        return COCO_OPTIONS
    labelled = tuple(sorted(classes)) if len(classes) < len(names) else None
    return COCO_OPTIONS._replace(max_det=detection_limit(dataset), classes=labelled)


def detection_limit(dataset: Dataset) -> int:
    """The most detections an image that `scoring_options` asks of any model: COCO's, while half of it is spare."""
    most = dataset.most_objects
    return COCO_OPTIONS.max_det if 2 * most <= COCO_OPTIONS.max_det else _DETECTIONS_AN_OBJECT * most
