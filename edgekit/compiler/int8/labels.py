"""Labelled images, on which the loss is measured instead of estimated."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edgekit.compiler.network import Network
from edgekit.errors import InputError
from edgekit.evaluation import Dataset, match_classes, read_coco, read_labelled_image, score_matched, scoring_options
from edgekit.evaluation.metrics import answers
from edgekit.progress import Progress, silent, tracked


@dataclass(frozen=True)
class Labelled:
    dataset: Dataset
    classes: Mapping[int, int]  # the labels' id for each of the model's

    def map50_95(self, network: Network, stage: str = "Scoring", progress: Progress = silent) -> float:
        """The boxes', in points."""
        return self.points(network, stage, progress)[0]

    def points(self, network: Network, stage: str = "Scoring", progress: Progress = silent) -> list[float]:
        """The mAP50-95 of the boxes, and then that of the masks or keypoints, where the labels have them too."""
        if len(network.spec.recipes) > 1:
            raise InputError("COCO labels name one image each, and this model takes several. Leave out --coco.")
        options = scoring_options(self.dataset, network.spec.names, self.classes)
        images = tracked(self.dataset.images, stage, progress)
        frames = (read_labelled_image(image, network.spec.scaling) for image in images)
        found = [answers(network.detect([frame], options)) for frame in frames]
        scores = score_matched(self.dataset, self.classes, found)
        return [100 * one.map50_95 for one in (scores, scores.masks, scores.keypoints) if one]


def read_labelled(coco: str | os.PathLike[str], images: str | os.PathLike[str], names: Sequence[str]) -> Labelled:
    dataset = read_coco(coco, images)
    return Labelled(dataset, match_classes(names, dataset))
