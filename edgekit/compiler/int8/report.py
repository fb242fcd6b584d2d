"""What the INT8 job did, as data for the manifest and as lines for the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from edgekit.compiler.int8.fitted import QuantParams
from edgekit.compiler.int8.frames import Split
from edgekit.compiler.int8.layers import WeightedLayer
from edgekit.compiler.int8.price import CostModel
from edgekit.compiler.int8.search import Trial, first_forms

Facts = dict[str, Any]

_AMPLE_FRAMES = 32
_AMPLE_OBJECTS = 30
_DOUBTFUL_PRICE = 0.95


def describe(
    parts: Split,
    layers: Sequence[WeightedLayer],
    drops: Mapping[QuantParams, float],
    prices: CostModel,
    trials: Sequence[Trial],
    final: Trial,
    max_drop: float,
    conf: float,
    labelled: bool,
) -> Facts:
    chosen = final.mix.int8
    fitted_of = {layer: fitted for fitted in (*first_forms(list(drops)), *chosen) for layer in fitted.group.layers}
    in_int8 = {layer for fitted in chosen for layer in fitted.group.layers}
    convolutions = [layer for layer in layers if layer.convolution] or layers

    def entry(layer: WeightedLayer) -> Facts:
        fitted = fitted_of.get(layer)
        return {
            "name": layer.name,
            "op": layer.node.op_type,
            "multiply_adds": round(layer.multiply_adds),
            "precision": "int8" if layer in in_int8 else "raised" if fitted else "float",
            "equalised": bool(fitted and fitted.gains and layer in in_int8),
            "shifted": bool(fitted and fitted.shift and layer in in_int8),
            "group": fitted.group.name if fitted else None,
            "sensitivity": round(drops[fitted], 4) if fitted else None,
        }

    return {
        "scales": "calibrated",
        "max_drop": max_drop,
        "conf": conf,
        "drop": round(final.drop, 3),
        "drop_is": "measured" if labelled else "estimated",
        "int8_share": round(final.mix.share, 4),
        "int8_share_of_convolutions": round(
            sum(layer.multiply_adds for layer in convolutions if layer in in_int8)
            / sum(layer.multiply_adds for layer in convolutions),
            4,
        ),
        "price_against_fp16": round(final.mix.price / prices.total(()), 3),
        "frames": {
            "count": len(parts.objects),
            "held_out": len(parts.held_out),
            "held_out_objects": sum(parts.objects[index] for index in parts.held_out),
            "with_nothing_found": parts.objects.count(0),
        },
        "checks": [asdict(check) for check in final.checks],
        "trials": [
            {
                "int8_share": round(trial.mix.share, 4),
                "drop": round(trial.drop, 3),
                "failed": [str(check) for check in trial.checks if not check.passed],
            }
            for trial in trials
        ],
        "layers": [entry(layer) for layer in layers],
        "boundaries": [
            {"tensor": tensor, "cause": cause, "elements": round(elements)}
            for tensor, cause, elements in prices.boundaries(chosen)
        ],
    }


def rows(facts: Facts) -> list[tuple[str, str]]:
    frames, layers = facts["frames"], Counter(layer["precision"] for layer in facts["layers"])
    return [
        ("Calibration frames", f"{frames['count']}, of which {frames['held_out']} held out to check on"),
        ("Multiply-adds in INT8", f"{facts['int8_share']:.1%}"),
        ("Layers", f"{layers['int8']} in INT8, {layers['raised']} raised to FP16, {layers['float']} always in float"),
        ("Unfused boundaries", str(len(facts["boundaries"]))),
        *((check["name"], f"{check['result']} (limit {check['limit']})") for check in facts["checks"]),
    ]


def notes(facts: Facts, detector: bool = True) -> list[str]:
    frames, found = facts["frames"], []
    if not detector:
        if frames["count"] < _AMPLE_FRAMES:
            found.append(f"INT8 was checked on only {frames['held_out']} held-out samples. Calibrate on 100 or more.")
    elif frames["count"] < _AMPLE_FRAMES or frames["held_out_objects"] < _AMPLE_OBJECTS:
        found.append(
            f"INT8 was checked on only {frames['held_out_objects']} objects in {frames['held_out']} held-out frames, so"
            " its figures are rough. Calibrate on 100 or more varied frames."
        )
    if 2 * frames["with_nothing_found"] > frames["count"]:
        found.append(
            f"The model finds nothing in {frames['with_nothing_found']} of the {frames['count']} calibration frames."
            " Add frames that show its objects."
        )
    if facts["price_against_fp16"] > _DOUBTFUL_PRICE:
        found.append(
            f"This model's layers are small, and its {len(facts['boundaries'])} changes of precision may cost what INT8"
            " saves. `edgekit build` on the device times INT8 against FP16."
        )
    return found
