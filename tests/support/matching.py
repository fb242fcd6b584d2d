"""Assertions on lists of detections, one for each frame."""

from dataclasses import replace

from edgekit.compare.comparison import EXACT, FP16
from edgekit.defaults import CONF_THRESHOLD
from edgekit.tasks.detection.matching import match_detections


def count(found):
    return sum(int((one.confidence > CONF_THRESHOLD).sum()) for one in found)


def check_same_detections(reference, candidate):
    match_detections(reference, candidate, EXACT).require()


def check_close(reference, candidate, min_agreement):
    """Returns the share that match."""
    return match_detections(reference, candidate, replace(FP16, min_agreement=min_agreement)).require().agreement
