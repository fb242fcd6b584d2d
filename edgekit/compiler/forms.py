"""The graphs that a bundle of each precision holds, in the order in which a GPU tries them."""

import json
from dataclasses import dataclass, field
from typing import Any

from edgekit.bundle import Precision
from edgekit.compiler.contents import Contents
from edgekit.compiler.int8 import Quantized
from edgekit.compiler.int8.implicit import implicit_int8
from edgekit.compiler.network import Network, Samples
from edgekit.compiler.precision import Evidence, Half, checked_half
from edgekit.compiler.scenes import toned_like
from edgekit.errors import VerificationError
from edgekit.progress import Progress
from edgekit.runtime.selftest import SelfTest

REPORT_PAGE = "report.html"

_DLA_RANGES = "dla-ranges.json"
_CONTRASTS = (1, 0.5, 0.25)
_LAX_ERROR = 0.3  # twice this is not far from the error of an engine that gives a constant


def self_test_of(network: Network, quantized: Network | None, evidence: Evidence, kept: int) -> SelfTest:
    """Of the generated frames, and `kept` of the user's."""

    def on(generated: Samples) -> SelfTest:
        frames = [*generated, *evidence.calibration[:kept]]
        return SelfTest(frames, [network.run(images) for images in frames])

    if quantized is None or not evidence.real or network.spec.tensors:
        return on(evidence.generated)
    # INT8 clips what is far outside its calibration, and twice that error would let a faulty engine pass.
    tests = (on(toned_like(evidence.generated, evidence.real, contrast)) for contrast in _CONTRASTS)
    return min(tests, key=lambda test: test.error(network.spec, quantized.run))


@dataclass
class Forms:
    precision: str
    contents: Contents
    evidence: Evidence
    progress: Progress
    report: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_int8(self, quantized: Quantized) -> None:
        half = self._add_half("int8", quantized.network, "int8_in_fp16")
        kept = list(half.report["kept_in_fp32"]) if half else []
        self.contents.add(
            "int8-fp32", "int8", quantized.network, cpu=True, weakly_typed=True, needs_fp32=not half, fp32_tensors=kept
        )
        self.contents.files[REPORT_PAGE] = quantized.page.encode()
        self.report |= {"int8": quantized.report, "int8_rows": quantized.rows}
        self.notes += quantized.notes
        if (error := self.contents.graphs[0].error) > _LAX_ERROR:
            self.notes.append(
                f"INT8 is off by {error:.0%} on the self-test's frames, so a device would catch only gross faults."
                " Check the engine there with `edgekit eval` or on frames of your own."
            )

    def add_float(self, on_gpu: Network, on_cpu: Network | None) -> None:
        if self.precision != "fp32":
            self._add_half("fp16", on_gpu, "fp16")
        self.contents.add("fp32", "fp32", on_gpu, cpu=on_cpu is on_gpu)
        if on_cpu and on_cpu is not on_gpu:
            self.contents.add("cpu", "fp32", on_cpu, gpu=False, cpu=True)

    def add_dla(self, network: Network, max_drop: float, conf: float) -> None:
        """After the others. On TensorRT 11 a DLA takes those."""
        try:
            implicit = implicit_int8(network, self.evidence.calibration, max_drop, conf, self.progress)
        except VerificationError as error:
            self.notes.append(
                f"On TensorRT 10 a DLA needs every tensor in INT8, which loses too much, so it will run FP16. {error}."
                " Raise --max-drop to allow it."
            )
            return
        needs_fp32 = not any(graph.precision == "fp16" and not graph.needs_fp32 for graph in self.contents.graphs)
        self.contents.files[_DLA_RANGES] = json.dumps(implicit.ranges).encode()
        self.contents.add(
            "dla", "int8", implicit.network, implicit.simulated, gpu=False, needs_fp32=needs_fp32, ranges=_DLA_RANGES
        )
        self.notes.append(f"On a DLA with TensorRT 10, INT8 is estimated to lose {implicit.drop:.2f} points.")

    def _add_half(self, precision: Precision, network: Network, entry: str) -> Half | None:
        """Only an FP16 bundle cannot do without its FP16-typed graph."""
        try:
            half = checked_half(network, self.evidence, self.progress)
        except VerificationError as error:
            if self.precision == "fp16":
                raise VerificationError(
                    f"In FP16 the model does not match its source: {error}. Convert with --precision fp32."
                ) from None
            self.notes.append(
                f"The FP16-typed {'Q/DQ' if precision == 'int8' else 'fallback'} graph is left out: {error}."
            )
            return None
        self.contents.add(
            precision, precision, half.network, half.rounded, needs_fp32=bool(half.report["kept_in_fp32"])
        )
        self.report[entry] = half.report
        return half
