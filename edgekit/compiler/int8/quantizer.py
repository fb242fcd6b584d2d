"""The INT8 job from end to end."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from edgekit.compiler.int8 import fitting, gate, prequantized, report
from edgekit.compiler.int8.frames import Frames, Split, split
from edgekit.compiler.int8.labels import Labelled
from edgekit.compiler.int8.layers import find_layers
from edgekit.compiler.int8.page import render, worst_frame_pictures
from edgekit.compiler.int8.placement import place
from edgekit.compiler.int8.price import CostModel
from edgekit.compiler.int8.qdq import network_with
from edgekit.compiler.int8.search import PrecisionAssignment, Trial, precision_schedule, search
from edgekit.compiler.int8.sensitivity import sensitivities
from edgekit.compiler.int8.topology import Topology
from edgekit.compiler.network import Network, Samples
from edgekit.errors import InputError, ModelError, VerificationError
from edgekit.progress import Progress, silent

_LEAST_LABELLED_MAP = 5


@dataclass(frozen=True)
class Quantized:
    network: Network  # FP32-typed Q/DQ
    report: dict[str, Any] = field(repr=False)  # for the manifest
    page: str = field(repr=False)  # self-contained HTML
    rows: list[tuple[str, str]]  # for the terminal
    notes: list[str]


def quantize(
    network: Network,
    samples: Samples,
    max_drop: float = gate.DEFAULT_MAX_DROP,
    conf: float = 0.25,
    labelled: Labelled | None = None,
    worst_frames: int = 0,
    progress: Progress = silent,
) -> Quantized:
    """Lose at most `max_drop` points of mAP50-95, and keep what is found at the threshold `conf`, or raise.

    For a network that is no detector, `deviation` says what a point is.
    """
    if prequantized.check_quantization(network.proto):
        rows = [("INT8", "the model's own Q/DQ scales, unchanged")]
        kept = replace(network, model=prequantized.for_tensorrt(network.proto))
        return Quantized(kept, {"scales": "the model's own"}, render(rows, []), rows, [])

    topology = Topology(network)
    layers = find_layers(topology)
    groups = place(topology, layers)
    if not groups:
        raise ModelError("The model has no layer with weights before its output layers. Use --precision fp16.")
    frames = Frames(topology, samples, conf, progress)
    compare, pooled, detector = frames.judge.compare, frames.judge.pooled, network.spec.task == "detect"
    parts = split(frames)
    drops = sensitivities(frames, parts.fitting, fitting.fit_groups(frames, parts.fitting, groups))
    prices = CostModel(topology, layers, groups)
    float_points = labelled.points(network, "Scoring the float model", progress) if labelled else []
    network.unload()
    if float_points and float_points[0] < _LEAST_LABELLED_MAP:
        raise InputError(
            f"The float model scores only {float_points[0]:.2f} points on the --coco labels, so they cannot show a"
            " loss. Check that they belong to these images and classes, or leave out --coco."
        )
    # What the labels cannot judge, such as angles, is still held to the estimate.
    measured = len(float_points) > bool(network.spec.head and network.spec.head.extras)

    def judge(mix: PrecisionAssignment) -> Trial:
        candidate = network_with(topology, mix.int8)
        views = frames.views(candidate.session, parts.held_out, "Checking on held-out frames")
        agreements = [compare(parts.reference[index], view) for index, view in zip(parts.held_out, views, strict=True)]
        agreement = pooled(agreements)
        if not detector:
            return Trial(mix, agreement.drop, agreement.checks(max_drop), agreements)
        points = labelled.points(candidate, "Scoring INT8", progress) if labelled else []
        drop = max([*map(operator.sub, float_points, points), *([] if measured else [agreement.drop])])
        checks = [gate.check_drop(drop, max_drop, measured), *gate.check_detections(agreement, conf, max_drop)]
        return Trial(mix, drop, checks, agreements)

    trials = search(precision_schedule(drops, prices, layers), max_drop, judge)
    final = next((trial for trial in trials if trial.passed), None)
    if final is None:
        raise _out_of_reach(trials, max_drop)
    result = network_with(topology, final.mix.int8)
    facts = report.describe(parts, layers, drops, prices, trials, final, max_drop, conf, measured)
    rows, notes = report.rows(facts), report.notes(facts, detector)
    if not detector:
        rows += pooled(final.agreements).rows()
        return Quantized(result, facts, render(rows, notes, facts), rows, notes)
    pictures = worst_frame_pictures(network, result, samples, conf, _worst(parts, final)[:worst_frames])
    return Quantized(result, facts, render(rows, notes, facts, pooled(final.agreements), pictures), rows, notes)


def _worst(parts: Split, trial: Trial) -> list[int]:
    costs = {index: agreement.cost for index, agreement in zip(parts.held_out, trial.agreements, strict=True)}
    return sorted(costs, key=costs.__getitem__, reverse=True)


def _out_of_reach(trials: Sequence[Trial], max_drop: float) -> VerificationError:
    last = trials[-1]
    failed = "; ".join(str(check) for check in last.checks if not check.passed)
    reachable = ", ".join(f"{trial.drop:.2f} points at {trial.mix.share:.0%}" for trial in trials)
    return VerificationError(
        f"INT8 cannot meet --max-drop {max_drop:g}, even with only {last.mix.share:.0%} of the multiply-adds in INT8."
        f" {failed}. The losses that it reached: {reachable}. Raise --max-drop, add calibration frames, or use"
        " --precision fp16."
    )
