"""How far two networks' outputs differ, where they are not detections. A loss is in points, from 0 to 100.

Masks and class maps lose overlap: one less the soft IoU of the two networks' probabilities, averaged over the classes
that occur. Other numbers lose their squared error as a share of their variance, and integers the share that differ.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.bundle import Map, ModelSpec
from edgekit.compiler.int8.gate import Check
from edgekit.tasks.dense.maps import MASK_THRESHOLD, components, peaks

_MOST_VALUES = 500_000  # kept of one output on one sample; masks are kept whole
_CLEAR = MASK_THRESHOLD + 0.05  # a weaker target comes and goes with any noise
_NEARBY = np.ones((5, 5), np.uint8)  # a target that moves by less than 3 pixels is the same one
_MAX_LOST, _MAX_NEW = 0.01, 0.05

Sums = dict[str, Any]


class Reading(NamedTuple):
    """One output on one sample."""

    kind: str  # mask, classes, integers or numbers
    values: NDArray[Any]


@dataclass(frozen=True)
class Deviation:
    """Sums by output, which add up over samples."""

    sums: dict[str, Sums]

    @classmethod
    def between(cls, reference: dict[str, Reading], other: dict[str, Reading]) -> "Deviation":
        return cls({name: _SUMS[kind](values, other[name].values) for name, (kind, values) in reference.items()})

    @classmethod
    def pooled(cls, parts: Sequence["Deviation"]) -> "Deviation":
        first = parts[0].sums
        return cls({name: {key: sum(one.sums[name][key] for one in parts) for key in first[name]} for name in first})

    @property
    def drop(self) -> float:
        """Of the worst output."""
        return max(_loss(sums)[1] for sums in self.sums.values())

    cost = drop

    def checks(self, max_drop: float) -> list[Check]:
        checks = []
        for name, sums in self.sums.items():
            what, loss = _loss(sums)
            checks.append(Check(f"{name}: {what}", f"{loss:.2f} points", f"{max_drop:g}", loss <= max_drop))
            if "targets" in sums:  # whatever the budget: a few pixels are a whole target, and no overlap shows them
                lost, new = int(_MAX_LOST * sums["targets"]), 1 + int(_MAX_NEW * sums["others"])
                checks += [
                    Check(
                        f"{name}: targets", f"{sums['lost']} of {sums['targets']} lost", str(lost), sums["lost"] <= lost
                    ),
                    Check(
                        f"{name}: false targets", f"{sums['new']} of {sums['others']} new", str(new), sums["new"] <= new
                    ),
                ]
        return checks

    def rows(self) -> Iterator[tuple[str, str]]:
        """The agreement in its usual measures."""
        for name, sums in self.sums.items():
            if "either" in sums:
                text = (
                    f"pixel IoU {(sums['both'] / sums['either']):.4f}" if sums["either"] else "no pixel in either mask"
                )
            elif "cosine" in sums:
                text = f"cosine similarity {sums['cosine'] / sums['samples']:.5f}"
                if "same_top" in sums:
                    text += f", the same largest element in {sums['same_top']} of {sums['samples']}"
            else:
                text = f"{sums['same'] / sums['count']:.2%} the same"
            yield f"{name}: against float", text


def readings(spec: ModelSpec, outputs: Tensors) -> dict[str, Reading]:
    """From one sample's outputs."""
    soft = {one.output: one for one in spec.maps if one.kind in ("mask", "classes")}
    found = {}
    for name, tensor in outputs.items():
        step = tensor.size // _MOST_VALUES | 1  # an odd step does not keep to a few columns
        if name in soft:
            found[name] = Reading(soft[name].kind, _probabilities(soft[name], tensor, step))
        else:
            values = np.array(tensor.ravel()[::step] if step > 1 else tensor)
            found[name] = Reading("numbers" if values.dtype.kind == "f" else "integers", values)
    return found


def targets_seen(seen: dict[str, Reading]) -> int:
    """A sample of a model with no mask counts as one."""
    masks = [values for kind, values in seen.values() if kind == "mask"]
    return sum(len(components(plane)[1]) for mask in masks for plane in mask) if masks else 1


def _probabilities(one: Map, tensor: NDArray[Any], step: int) -> NDArray[np.float32]:
    planes = one.planes(tensor).astype(np.float32)
    if one.kind == "mask":
        return (np.tanh(planes / 2) + 1) / 2 if one.logits else planes
    scores = planes.reshape(one.channels, -1)[:, ::step].copy()
    if one.logits:
        scores = np.exp(scores - scores.max(axis=0))
        scores /= scores.sum(axis=0)
    return scores


def _overlap(ours: NDArray[Any], theirs: NDArray[Any], present: NDArray[Any]) -> Sums:
    ours, theirs = (one.reshape(len(one), -1).astype(np.float64) for one in (ours, theirs))
    apart = np.square(ours - theirs).sum(axis=1)
    return {"apart": apart, "union": apart + (ours * theirs).sum(axis=1), "present": present}


def _mask_sums(ours: NDArray[Any], theirs: NDArray[Any]) -> Sums:
    first, second = ours > MASK_THRESHOLD, theirs > MASK_THRESHOLD
    (targets, lost), (others, new) = (
        np.sum([_missed(*planes) for planes in zip(*sides, strict=True)], axis=0).tolist()
        for sides in ((ours, theirs), (theirs, ours))
    )
    sums = {"targets": targets, "lost": lost, "others": others, "new": new}
    sums |= {"both": int((first & second).sum()), "either": int((first | second).sum())}
    return sums | _overlap(ours, theirs, (first | second).sum(axis=(1, 2)))


def _missed(ours: NDArray[Any], theirs: NDArray[Any]) -> tuple[int, int]:
    """How many clear targets one plane has, and near how many of them the other has nothing."""
    labels, stats, _ = components(ours)
    clear = peaks(labels, len(stats), ours) > _CLEAR
    found = peaks(labels, len(stats), cv2.dilate(theirs, _NEARBY)) > MASK_THRESHOLD
    return int(clear.sum()), int((clear & ~found).sum())


def _class_sums(ours: NDArray[Any], theirs: NDArray[Any]) -> Sums:
    winners = ours.argmax(axis=0)
    return _integer_sums(winners, theirs.argmax(axis=0)) | _overlap(
        ours, theirs, np.bincount(winners, minlength=len(ours))
    )


def _integer_sums(ours: NDArray[Any], theirs: NDArray[Any]) -> Sums:
    return {"same": int((ours == theirs).sum()), "count": ours.size}


def _number_sums(ours: NDArray[Any], theirs: NDArray[Any]) -> Sums:
    first, second = (one.ravel().astype(np.float64) for one in (ours, theirs))
    lengths = np.linalg.norm(first) * np.linalg.norm(second)
    sums = {"error": np.square(first - second).sum(), "sum": first.sum(), "squares": first @ first, "count": first.size}
    sums |= {"samples": 1, "cosine": first @ second / lengths if lengths else float((first == second).all())}
    return sums | ({"same_top": int(first.argmax() == second.argmax())} if ours.ndim == 1 and ours.size > 1 else {})


_SUMS = {"mask": _mask_sums, "classes": _class_sums, "integers": _integer_sums, "numbers": _number_sums}


def _loss(sums: Sums) -> tuple[str, float]:
    if "union" in sums:
        what, share = (
            "soft IoU lost",
            np.mean((sums["apart"] / np.maximum(sums["union"], 1))[sums["present"] > 0].tolist() or 0),
        )
    elif "error" in sums:
        variance = sums["squares"] - sums["sum"] ** 2 / sums["count"]
        # An output that hardly varies is judged by its size.
        what, share = "error, of its variance", sums["error"] / max(variance, 1e-3 * sums["squares"], 1e-30)
    else:
        what, share = "values that differ", 1 - sums["same"] / sums["count"]
    return what, float(np.fmin(100 * share, 100))
