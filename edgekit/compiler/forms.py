"""The graphs that a bundle of each precision holds, in the order in which a GPU tries them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from edgekit.bundle import Precision
from edgekit.compiler.contents import Contents
from edgekit.compiler.int8 import Quantized
from edgekit.compiler.int8.implicit import implicit_int8
from edgekit.compiler.network import Network
from edgekit.compiler.precision import Evidence, Half, checked_half
from edgekit.errors import VerificationError
from edgekit.progress import Progress

REPORT_PAGE = "report.html"

_DLA_RANGES = "dla-ranges.json"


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

    def add_float(self, on_gpu: Network, make_for_cpu: Callable[[], Network] | None) -> None:
        """The CPU's graph is made after the FP16 one, which needs the most memory."""
        if self.precision != "fp32":
            self._add_half("fp16", on_gpu, "fp16")
        on_cpu = make_for_cpu() if make_for_cpu else None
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
        # A DLA rounds at fewer places than the simulation does, so its engine lies between that and the float network.
        self.contents.self_test.add([], "dla", implicit.network)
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
