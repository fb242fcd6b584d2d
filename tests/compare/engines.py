"""Right and faulty engines for `edgekit verify` to check, put in the place of the CPU's session."""

import json
from unittest import mock

import numpy as np

from edgekit import graphs
from edgekit.backends import onnx_runtime
from edgekit.backends.backend import cpu_graph
from edgekit.backends.onnx_runtime import Session
from edgekit.compiler.fp16 import to_half, with_half_rounding
from edgekit.compiler.network import Network
from edgekit.tasks.detection.decode import channels_of
from tests.support.cli import run_cli
from tests.support.roundings import with_half_accumulation, with_tf32


def _cap(scores):
    np.minimum(scores, -1.2, out=scores)


def _drop(scores):
    scores[len(scores) * 2 // 3] = -9


def _lower(scores):
    scores[-1] -= 15


INPUT_FAULTS = {
    "red and blue swapped": lambda tensor: tensor[:, ::-1],
    "input halved": lambda tensor: tensor / 2,
    "input shifted right": lambda tensor: np.roll(tensor, 4, 3),
    "input shifted down": lambda tensor: np.roll(tensor, 4, 2),
}
SCORE_FAULTS = {"scores capped at 0.23": _cap, "a class made constant": _drop, "a class lowered": _lower}
FAULTS = [*INPUT_FAULTS, *SCORE_FAULTS]


def network_of(bundle, precision, weakly_typed=False):
    wanted = (precision, weakly_typed, ())
    graph = next(one for one in bundle.manifest.graphs if (one.precision, one.weakly_typed, one.plugins) == wanted)
    return Network(graphs.parse(bundle.read(graph.file)), bundle.manifest.spec)


def right_engine(bundle, kind):
    """The precision of the variant that it stands for, and its graph."""
    if kind == "TF32":
        return "fp32", with_tf32(network_of(bundle, "fp32").model)
    if kind == "FP16 accumulation":
        return "fp16", with_half_accumulation(with_half_rounding(network_of(bundle, "fp16")).model)
    quantized = network_of(bundle, "int8", weakly_typed=True)
    if kind == "Q/DQ in FP16":
        return "int8", with_half_rounding(to_half(quantized, [])[0]).model
    return "int8", {"Q/DQ in FP32": quantized.model, "Q/DQ in TF32": with_tf32(quantized.model)}[kind]


def verdict_on(bundle, precision=None, model=None, on_input=None, on_outputs=None):
    """What `verify --json` says if the first variant of this precision is loaded, and computes as described."""
    variants = [one for one in bundle.manifest.graphs if one.precision == precision and not one.plugins]
    graph = variants[0] if variants else cpu_graph(bundle)

    class Engine(Session):
        def __init__(self, content):
            super().__init__(graphs.serialize(model) if model else content, optimize=model is None)

        def run(self, feed):
            feed = {name: on_input(one) if on_input and one.ndim == 4 else one for name, one in feed.items()}
            outputs = super().run({name: one.copy() for name, one in feed.items()})
            if on_outputs:
                on_outputs(outputs)
            return outputs

    with mock.patch.multiple(onnx_runtime, Session=Engine, cpu_graph=lambda _: graph):
        code, out, _ = run_cli("verify", bundle.path, "--device", "cpu", "--json")
    report = json.loads(out)
    assert (code, report["verdict"]) == ((0, "PASS") if report["passed"] else (1, "FAIL"))
    assert report["graph"] == graph.file, report
    return report


def verdict_with(bundle, fault, precision=None, model=None):
    if fault in INPUT_FAULTS:
        return verdict_on(bundle, precision, model, on_input=INPUT_FAULTS[fault])
    head = bundle.manifest.spec.head

    def spoil(outputs):
        for row in range(len(next(iter(outputs.values())))):
            for level in head.levels:
                one = {name: tensor[row] for name, tensor in outputs.items()}
                SCORE_FAULTS[fault](channels_of(one, level.scores, level, range(head.classes)))

    return verdict_on(bundle, precision, model, on_outputs=spoil)


def failed_checks(report):
    return {check["name"] for check in report["checks"] if not check["passed"]}
