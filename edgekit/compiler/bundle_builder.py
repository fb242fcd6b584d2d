"""Gathering a bundle's graphs and files."""

import json
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from edgekit.backends.plugins import BUILT_IN
from edgekit.bundle import GraphVariant, Precision
from edgekit.compare.selftest import SELF_TEST_FILE
from edgekit.compiler import fusion
from edgekit.compiler.fp16.validation import Half, ValidationSet, checked_half
from edgekit.compiler.importer import BUNDLE_PRODUCER
from edgekit.compiler.int8 import Quantized, implicit_int8
from edgekit.compiler.memory import reclaim
from edgekit.compiler.network import Network
from edgekit.compiler.options import ConvertOptions
from edgekit.compiler.selftest_builder import Arithmetic, SelfTestBuilder
from edgekit.compiler.spool import SpooledFiles
from edgekit.compiler.weights import weight_bytes
from edgekit.errors import VerificationError
from edgekit.progress import Progress

FIRST_GRAPH = "model.onnx"


@dataclass
class BundleBuilder:
    """Graphs are added in the order in which a GPU should try them."""

    self_test: SelfTestBuilder
    plugins: dict[str, bytes]  # the user's libraries
    graphs: list[GraphVariant] = field(default_factory=list)
    files: MutableMapping[str, bytes] = field(default_factory=SpooledFiles)

    def add(
        self,
        name: str,
        precision: Precision,
        network: Network,
        simulated: Network | None = None,
        *,
        gpu: bool = True,
        cpu: bool = False,
        weakly_typed: bool = False,
        needs_fp32: bool = False,
        fp32_tensors: Sequence[str] = (),
        ranges: str | None = None,
    ) -> None:
        """A network with nonstandard layers gives two graphs: with their plugins, and without."""
        graph = GraphVariant(
            f"{name}.onnx", precision, gpu=gpu, cpu=cpu, weakly_typed=weakly_typed, needs_fp32=needs_fp32, ranges=ranges
        )
        earlier = len(self.graphs)
        model = network.proto

        def store(graph: GraphVariant, variant: onnx.ModelProto) -> None:
            kept = (*fp32_tensors, *fusion.body_tensors(model, variant)) if weakly_typed else ()
            self._store(replace(graph, fp32_tensors=kept), variant)

        libraries = (*[BUILT_IN] * fusion.uses_builtin(model), *self.plugins)
        if libraries and gpu and fusion.layer_names(model):
            with_plugins = replace(graph, file=f"{name}-plugins.onnx", cpu=False, plugins=libraries)
            store(with_plugins, fusion.with_plugins(model, foreign=bool(self.plugins)))
            self.files.update(self.plugins)
        store(graph, fusion.without_plugins(model))
        arithmetic: Arithmetic = "dla" if ranges else "int8" if precision == "int8" else "float"
        self.self_test.add([graph.file for graph in self.graphs[earlier:]], arithmetic, simulated or network)

    def add_self_test(self) -> list[str]:
        """After the last graph. Returns notes on what the first graph's self-test leaves unchecked."""
        self_test = self.self_test.build()
        self.files[SELF_TEST_FILE] = self_test.to_bytes()
        return [f"The self-test does not check {what}." for what in self_test.references[FIRST_GRAPH].not_checked]

    def _store(self, graph: GraphVariant, model: onnx.ModelProto) -> None:
        self.graphs.append(graph if self.graphs else replace(graph, file=FIRST_GRAPH))
        reclaim(weight_bytes(model))
        marked = onnx.ModelProto()
        marked.CopyFrom(model)
        marked.producer_name = BUNDLE_PRODUCER
        self.files[self.graphs[-1].file] = marked.SerializeToString(deterministic=True)


REPORT_PAGE = "report.html"

_DLA_RANGES = "dla-ranges.json"


@dataclass
class Forms:
    precision: str
    contents: BundleBuilder
    evidence: ValidationSet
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

    def add_dla(self, network: Network, options: ConvertOptions) -> None:
        """After the others. On TensorRT 11 a DLA takes those."""
        try:
            implicit = implicit_int8(network, self.evidence.calibration, options)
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
