"""Gathering a bundle's graphs and files."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from edgekit.backends.plugins import BUILT_IN
from edgekit.bundle import Graph, Precision
from edgekit.compiler import fusion
from edgekit.compiler.memory import reclaim
from edgekit.compiler.network import Network
from edgekit.compiler.selftest import Arithmetic, SelfTestBuilder
from edgekit.compiler.source.reading import BUNDLE_PRODUCER
from edgekit.compiler.spool import SpooledFiles
from edgekit.compiler.weights import weight_bytes
from edgekit.runtime.selftest import SELF_TEST_FILE

FIRST_GRAPH = "model.onnx"


@dataclass
class Contents:
    """Graphs are added in the order in which a GPU should try them."""

    self_test: SelfTestBuilder
    plugins: dict[str, bytes]  # the user's libraries
    graphs: list[Graph] = field(default_factory=list)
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
        graph = Graph(
            f"{name}.onnx", precision, gpu=gpu, cpu=cpu, weakly_typed=weakly_typed, needs_fp32=needs_fp32, ranges=ranges
        )
        earlier = len(self.graphs)
        model = network.model

        def store(graph: Graph, variant: onnx.ModelProto) -> None:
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

    def _store(self, graph: Graph, model: onnx.ModelProto) -> None:
        self.graphs.append(graph if self.graphs else replace(graph, file=FIRST_GRAPH))
        reclaim(weight_bytes(model))
        marked = onnx.ModelProto()
        marked.CopyFrom(model)
        marked.producer_name = BUNDLE_PRODUCER
        self.files[self.graphs[-1].file] = marked.SerializeToString(deterministic=True)
