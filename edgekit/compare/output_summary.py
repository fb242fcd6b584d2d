"""A network's raw outputs reduced to what a self-test stores, and the distances between two such summaries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.bundle import ModelSpec
from edgekit.tasks.detection.decode import Floats, channels_of

_SAMPLED_VALUES = 2048
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples fall evenly on every axis of any shape
_LEAST_PROBABILITY = 1e-4  # FP16 does not resolve what is closer to 0 or 1
_CLASS_STATISTICS = 2
_FEWEST_DENSE_CELLS = 1001  # fewer can be a top-k's rows, which rounding exchanges for others


@dataclass(frozen=True)
class Summary:
    """Of one frame."""

    outputs: dict[str, Floats]  # up to 2,048 values of each, or NaN if any of its values is not finite
    classes: Floats  # two rows, with each class's highest logit and the logarithm of its logits' deviation

    @classmethod
    def of(cls, spec: ModelSpec, outputs: Tensors) -> "Summary":
        """`outputs` have no batch axis."""
        with np.errstate(all="ignore"):
            sampled = {name: _sampled(_in_fixed_order(spec, name, tensor)) for name, tensor in outputs.items()}
            return cls(sampled, _class_statistics(spec, outputs))

    @property
    def finite(self) -> bool:
        return all(np.isfinite(values).all() for values in self.outputs.values())


@dataclass(frozen=True)
class Distances:
    """How far one frame's summary is from another's, or may be."""

    outputs: dict[str, float]  # root-mean-square, as a share of that output's spread
    classes: Floats  # the absolute difference of each statistic

    @classmethod
    def between(cls, expected: Summary, actual: Summary, spreads: dict[str, float]) -> "Distances":
        outputs = {
            name: _rms(*_without_ties(values, actual.outputs[name])) / spreads[name]
            for name, values in expected.outputs.items()
        }
        return cls(outputs, np.nan_to_num(np.abs(expected.classes - actual.classes), nan=np.inf))


def spreads_of(summaries: Sequence[Summary]) -> dict[str, float]:
    """Each output's spread over all frames."""
    return {name: _spread([one.outputs[name] for one in summaries]) for name in summaries[0].outputs}


def output_error(spec: ModelSpec, expected: Sequence[Tensors], actual: Sequence[Tensors]) -> float:
    """The largest root-mean-square error of any output, as a share of that output's spread. NaN counts as infinite."""
    worst = 0.0
    for name in expected[0]:
        errors = [
            _rms(_in_fixed_order(spec, name, ours[name]), _in_fixed_order(spec, name, theirs[name]))
            for ours, theirs in zip(expected, actual, strict=True)
        ]
        error = float(np.sqrt(np.mean(np.square(errors))))
        worst = max(worst, error if error == np.inf else error / _spread([outputs[name] for outputs in expected]))
    return worst


def _without_ties(expected: Floats, actual: Floats) -> tuple[Floats, Floats]:
    """Whole numbers, as from an ArgMax or a threshold, jump where rounding breaks a tie. Up to 1% are left out."""
    if not np.array_equal(expected, expected.round()):
        return expected, actual
    # A sparse mask must still fail when it comes out empty.
    ties = min(1 + expected.size // 100, int(np.sum(expected != np.median(expected))) // 8)
    kept = np.argsort(np.abs(expected - actual))[: expected.size - ties]
    return expected[kept], actual[kept]


def _rms(first: NDArray[Any], second: NDArray[Any]) -> float:
    with np.errstate(invalid="ignore"):
        error = float(np.sqrt(np.mean(np.square(np.subtract(first, second, dtype=np.float64)))))
    return error if np.isfinite(error) else np.inf


def _spread(frames: Sequence[NDArray[Any]]) -> float:
    """The deviation over equally large arrays, which are taken one at a time to save memory.

    A level that never fires is nearly constant, far below any threshold: rounding would dwarf its deviation.
    """
    doubles = (values.astype(np.float64) for values in frames)
    means, variances, sizes = np.array([(one.mean(), one.var(), np.abs(one).mean()) for one in doubles]).T
    return float(max(np.sqrt(variances.mean() + means.var()), 0.1 * sizes.mean(), 1e-6))


def _in_fixed_order(spec: ModelSpec, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
    """Queries come out of a top-k inside the network, whose order the smallest rounding changes, so they are sorted."""
    head = spec.head
    if head is None or head.iou is not None:
        return tensor
    spans = (span for level in head.levels if level.rows == 1 for span, _ in head.spans(level))
    span = next((one for one in spans if one.output == name), None)
    return tensor if span is None else np.sort(tensor, -2 if span.channels_last else -1)


def _sampled(tensor: NDArray[Any]) -> Floats:
    values = tensor.ravel()
    if values.size > _SAMPLED_VALUES:
        values = values[(np.arange(_SAMPLED_VALUES) * _GOLDEN_RATIO % 1 * values.size).astype(np.int64)]
    return values.astype(np.float32) if np.isfinite(tensor).all() else np.full(values.size, np.nan, np.float32)


def _class_statistics(spec: ModelSpec, outputs: Tensors) -> Floats:
    """A class that is capped or lowered loses its highest logit, and one that is made constant its deviation."""
    if head := spec.head:
        tables = [channels_of(outputs, level.scores, level, range(head.classes)) for level in head.levels]
        logits = np.concatenate(tables, axis=1, dtype=np.float32)
        if head.activation == "none":
            logits = logits.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            logits = np.log(logits / (1 - logits))
    elif class_map := next((one for one in spec.maps if one.kind in ("classes", "mask")), None):
        logits = class_map.planes(outputs[class_map.output]).reshape(class_map.channels, -1).astype(np.float32)
    else:
        tensors = [outputs[name] for name in sorted(outputs)] if spec.task == "detect" else []
        return np.hstack([np.empty((_CLASS_STATISTICS, 0), np.float32), *map(_channel_statistics, tensors)])
    return _statistics(logits)


def _channel_statistics(tensor: NDArray[Any]) -> Floats:
    """With the user's own decoding, any channel can be a class's. Channels are taken to be the shortest axis."""
    tensor = np.atleast_2d(tensor.squeeze())
    table = np.moveaxis(tensor, int(np.argmin(tensor.shape)), 0).reshape(min(tensor.shape), -1)
    if tensor.dtype.kind != "f" or table.shape[1] < _FEWEST_DENSE_CELLS:
        return np.empty((_CLASS_STATISTICS, 0), np.float32)
    return _statistics(np.arcsinh(table, dtype=np.float32))  # brings pixels and probabilities to one scale


def _statistics(logits: Floats) -> Floats:
    deviations = logits.std(axis=1, dtype=np.float64)
    # The added term keeps rounding from showing in a class that was never trained, and so is nearly constant.
    return np.array([logits.max(axis=1), np.log(deviations + 0.1 * _spread(list(logits)))], np.float32)
