"""How far two networks' detections differ, and what that is likely to cost in mAP, with no labels.

Take the float model's scores as the probabilities that its detections are right, and its boxes as the true ones plus a
small error. Any change then costs something on average, and to second order the costs add up: a moved score costs its
Kullback-Leibler divergence, and a moved box the overlap that it can be expected to lose.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.compiler.int8.shapes import Shapes, shape_losses, surviving_shapes
from edgekit.compiler.network import Network
from edgekit.tasks.detection.decode import Candidates, decode, decode_with_cells, pick
from edgekit.tasks.detection.nms import iou, suppress
from edgekit.tasks.task import CallOptions

_LEAST_SCORE = 0.05
_MAX_FOUND = 200
_MAX_CANDIDATES = 4000
_SAME_OBJECT_IOU = 0.5

_EDGE_ERRORS = (0.08, 0.02)  # of a right box against its label, as a share of its size, at the scores 0 and 1
_SCORE_COST = 0.25  # a typical recall, share of IoU thresholds passed, and density of scores, multiplied
_SURE_SCORE, _GONE_COST = 0.35, 2  # a sure object that leaves no trace is no small change: it costs its whole worth
_OVERLAP_COST = 1.6  # a typical recall, over the span of those thresholds


class View(NamedTuple):
    """What a network sees in one frame, in the network's pixels."""

    found: Candidates
    candidates: Candidates  # before NMS, whose choice between two equally good boxes is no error
    shapes: Shapes | None = None  # the masks, keypoints or angles of `found`


class Pairs(NamedTuple):
    """Detections of one network, each with its counterpart among the other's candidates."""

    score: NDArray[Any]
    other_score: NDArray[Any]  # of the most similar candidate; 0 if there is none
    best_other_score: NDArray[Any]  # of any candidate on the same object
    side: NDArray[Any]  # of a square of the box's area
    cost: NDArray[Any]
    class_id: NDArray[Any]


class Agreement(NamedTuple):
    """Both directions, so that lost and invented objects both count."""

    forward: Pairs  # from the float model's detections
    backward: Pairs

    @property
    def cost(self) -> float:
        return float(self.forward.cost.sum() + self.backward.cost.sum()) / 2

    @property
    def drop(self) -> float:
        """The estimated loss of mAP50-95, in points."""
        return min(100.0, 100 * self.cost / max(float(self.forward.score.sum()), _LEAST_SCORE))


def view(network: Network, outputs: Tensors, conf: float) -> View:
    """From one frame's outputs. It goes well below the deployed threshold `conf`, as mAP does."""
    least = min(_LEAST_SCORE, conf / 2)
    options = CallOptions(least / 5, multi_label=True).for_head(network.spec.head)
    cells = None
    if network.decode:
        boxes, scores = (np.asarray(array, np.float32) for array in network.decode(outputs))
        rows, class_id, confidence = pick(scores, options)
        candidates = Candidates(boxes[rows], confidence, class_id)
    elif network.spec.head and network.spec.head.extras:
        candidates, cells = decode_with_cells(outputs, network.spec.head, options)
    else:
        assert network.spec.head
        candidates = decode(outputs, network.spec.head, options)
    best = np.argsort(-candidates.confidence, kind="stable")[:_MAX_CANDIDATES]
    candidates = _select(candidates, best)
    likely = _select(candidates, candidates.confidence > least)
    if cells is not None:
        cells = cells[best[candidates.confidence > least]]
        kept, shapes = surviving_shapes(outputs, network.spec, likely, cells, options.iou, _MAX_FOUND)
        return View(_select(likely, kept), candidates, shapes)
    return View(_select(likely, suppress(likely, options.iou, _MAX_FOUND)), candidates)


def compare(reference: View, other: View) -> Agreement:
    return Agreement(_one_way(reference, other), _one_way(other, reference))


def pooled(frames: Sequence[Agreement]) -> Agreement:
    return Agreement(*(Pairs(*map(np.concatenate, zip(*side, strict=True))) for side in zip(*frames, strict=True)))


def _one_way(ours: View, theirs: View) -> Pairs:
    """A change of shape adds its cost to the box's, so the sum bounds the loss of either kind of mAP."""
    pairs = _pair(ours.found, theirs.candidates)
    if ours.shapes is None or theirs.shapes is None:
        return pairs
    weight = (pairs.score + pairs.other_score) / 2 * np.minimum(pairs.score, pairs.other_score)
    return pairs._replace(
        cost=pairs.cost + _OVERLAP_COST * weight * shape_losses(ours.shapes, theirs.shapes, pairs.score)
    )


def _pair(found: Candidates, others: Candidates) -> Pairs:
    size = np.maximum(found.xyxy[:, 2:] - found.xyxy[:, :2], 1)
    ours, theirs = np.nonzero(found.class_id[:, None] == others.class_id)
    overlapping = iou(found.xyxy[ours], others.xyxy[theirs]) >= _SAME_OBJECT_IOU
    near = overlapping | (found.xyxy[ours] == others.xyxy[theirs]).all(axis=1)  # a box may have no area
    ours, theirs = ours[near], theirs[near]
    moves = np.abs(found.xyxy[ours] - others.xyxy[theirs]) / np.tile(size[ours], 2)
    costs = _cost(found.confidence[ours], others.confidence[theirs], moves)

    other_score, best_other_score = np.zeros((2, len(size)), np.float32)
    cost = _cost(found.confidence, other_score, np.zeros((len(size), 4)))
    np.minimum.at(cost, ours, costs)
    cheapest = costs <= cost[ours]
    other_score[ours[cheapest]] = others.confidence[theirs[cheapest]]
    np.maximum.at(best_other_score, ours, others.confidence[theirs])
    gone = found.confidence * (best_other_score == 0)
    cost += _GONE_COST * gone * np.maximum(gone - _SURE_SCORE, 0)
    return Pairs(found.confidence, other_score, best_other_score, np.sqrt(size.prod(axis=1)), cost, found.class_id)


def _cost(score: NDArray[Any], other_score: NDArray[Any], moves: NDArray[Any]) -> NDArray[np.float64]:
    """In objects' worth of average precision."""
    ours, theirs = (np.clip(one, 0, 1, dtype=np.float64) for one in (score, other_score))
    precision = (ours + theirs) / 2  # of the detections that score at least this much
    divergence = 2 * np.square(np.arcsin(np.sqrt(ours)) - np.arcsin(np.sqrt(theirs)))  # in a form that stays finite
    edge_error = np.interp(ours, (0, 1), _EDGE_ERRORS)[:, None]
    lost_overlap = (moves + edge_error * np.expm1(-moves / edge_error)).sum(axis=1)  # for Laplace errors
    lost_overlap = lost_overlap.clip(0)  # rounding can leave it just below
    return precision * (_SCORE_COST * divergence + _OVERLAP_COST * np.minimum(ours, theirs) * lost_overlap)


def _select(candidates: Candidates, rows: NDArray[Any]) -> Candidates:
    return Candidates(*(column[rows] for column in candidates))
