"""How far two lists of detections agree, and how far a bundle's must agree with its source's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edgekit.compare.comparison import EXACT, FP16, RESIZED, Tolerance
from edgekit.defaults import CONF_THRESHOLD
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.matching import match_detections

SAME = replace(EXACT, spare_misses=2)
"""For a bundle with only exact rewrites. Where two boxes' scores tie, NMS may keep either."""

OWN_NMS = replace(SAME, min_agreement=FP16.min_agreement, min_iou=0.9)
"""For a file with an NMS of its own, which may clip its boxes first or measure them with one more pixel."""

IN_HALF = replace(FP16, min_score=CONF_THRESHOLD + FP16.score_gap, budget=None)
"""For a file that computes in FP16, where the bundle's CPU graph is FP32."""

MOST_COMPARED = 100  # in one frame, which is below any usual limit on results

_STANDARD_ERRORS = 2


def in_aggregate(max_drop: float) -> Tolerance:
    """Return the tolerance for INT8 and for a resized input. Each point of INT8's budget lowers it by 1%."""
    return replace(RESIZED, min_agreement=max(0.0, RESIZED.min_agreement - max_drop / 100))


class Agreement(NamedTuple):
    """The detections of both sides that were compared, and those of them that have no match."""

    seen: int
    missed: int
    allowed: int

    @property
    def failed(self) -> bool:
        """Whether too many differ."""
        return self.missed > self.allowed

    @property
    def passed(self) -> bool:
        """Whether few enough differ. Where all of them were allowed to, it takes a match of each."""
        return not self.failed and (self.seen > self.allowed or self.seen > self.missed == 0)

    @property
    def rank(self) -> tuple[int, int]:
        """Orders readings of the same outputs by their matches. One that hides all detections comes last."""
        matched = self.seen - self.missed
        return matched, -self.missed if matched else self.missed

    def __str__(self) -> str:
        return f"{self.missed} of {self.seen} detections differ"


@dataclass(frozen=True)
class Matcher:
    """Matches detections that were cut off at the threshold `conf`."""

    tolerance: Tolerance
    conf: float
    most: int = MOST_COMPARED  # only a frame's best detections are compared, since either side may have a limit
    per_class: int | None = None  # the file's own limit on the results of one class, which a bundle does not have
    by_chance: bool = False  # the tolerance's share is an average, which a few frames may miss by chance

    def compare(self, reference: Sequence[Detections], candidate: Sequence[Detections]) -> Agreement:
        """Count, frame by frame, the detections without a match on the other side."""
        tolerance, seen, missed = self.tolerance, 0, 0
        margin = (tolerance.min_score - CONF_THRESHOLD) / (1 - CONF_THRESHOLD)
        for ours, theirs in zip(map(self._within_limit, reference), map(self._within_limit, candidate), strict=True):
            least = max([self.conf, *ours.confidence[self.most - 1 : self.most].tolist()])
            one = match_detections([ours], [theirs], replace(tolerance, min_score=least + margin * (1 - least)))
            seen += one.seen
            missed += round(one.seen * (1 - (one.agreement or 0)))
        share = 1 - tolerance.min_agreement
        spare = self.by_chance * _STANDARD_ERRORS * math.sqrt(seen * share * (1 - share))
        return Agreement(seen, missed, max(tolerance.spare_misses, int(seen * share + spare)))

    def _within_limit(self, found: Detections) -> Detections:
        if self.per_class is None:
            return found
        return found[np.tril(found.class_id[:, None] == found.class_id).sum(axis=1) <= self.per_class]
