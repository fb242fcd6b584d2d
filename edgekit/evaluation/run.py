"""Scoring a model on labelled images."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from edgekit.bundle import Scaling
from edgekit.errors import InputError
from edgekit.evaluation.labels import Dataset, LabelledImage, Labels
from edgekit.evaluation.metrics import Scores, answers, score
from edgekit.evaluation.protocol import scoring_options
from edgekit.media.images import read_image
from edgekit.media.prefetch import load_ahead
from edgekit.progress import Progress, silent
from edgekit.runtime.detector import Detector
from edgekit.runtime.streaming import detect_each
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.task import CallOptions

log = logging.getLogger("edgekit")


def evaluate(detector: Detector, dataset: Dataset, classes: Mapping[int, int], progress: Progress = silent) -> Scores:
    """`detector` has COCO_OPTIONS with the `detection_limit`, and `classes` come from `match_classes`."""
    options = scoring_options(dataset, detector.names, classes)
    read = partial(read_labelled_image, scaling=detector.bundle.manifest.spec.scaling)
    frames = (future.result() for _, future in load_ahead(read, dataset.images))
    results = detect_each(detector, frames, lambda frame: frame, classes=options.classes)
    found, cut, limit = [], 0, min(options.max_det, detector.options.max_det)
    for image, (_, detections) in zip(dataset.images, results, strict=True):
        found.append(answers(detections[:limit]))
        if detections.truncated or len(detections) >= limit:
            objects = np.isin(image.labels.class_id[~image.labels.crowd], list(classes.values())).sum()
            cut += bool(objects > limit or (detections.confidence[limit - 1 : limit] > CallOptions().conf).any())
        progress(f"Scoring {len(dataset.images)} images", len(found), len(dataset.images))
    if cut:
        log.warning(
            "In %d of the %d images the limit of %d detections%s leaves out objects or confident boxes.",
            *(cut, len(found), limit, ", which is the model's own," if limit < options.max_det else ""),
        )
    return replace(score_matched(dataset, classes, found), images_cut=cut)


def score_matched(dataset: Dataset, classes: Mapping[int, int], found: Sequence[Labels | Detections]) -> Scores:
    """Score one result an image over the matched classes. The scores' class ids are the labels'."""
    ours, theirs = np.array(sorted(classes.items()), np.int64).T

    def matched_labels(labels: Labels) -> Labels:
        return labels[np.isin(labels.class_id, theirs)]

    def translated(detections: Labels) -> Labels:
        kept = detections[np.isin(detections.class_id, ours)]
        return replace(kept, class_id=theirs[np.searchsorted(ours, kept.class_id)])

    return score(
        [matched_labels(image.labels) for image in dataset.images], [translated(answers(one)) for one in found]
    )


def read_labelled_image(image: LabelledImage, scaling: Scaling | None = None) -> NDArray[np.uint8]:
    """Its pixels, which must have the size that the labels were drawn at."""
    frame = read_image(image.path, scaling)
    height, width = frame.shape[:2]
    if all(image.size) and image.size != (width, height):
        turned = image.size == (height, width)
        raise InputError(
            f"{image.path} is {width}x{height}, and its labels are for {image.size[0]}x{image.size[1]}. "
            + ("If they ignore its EXIF rotation, remove that tag." if turned else "Use the image that was labelled.")
        )
    return frame
