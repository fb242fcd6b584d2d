"""Running rewrites. One that fails, crashes or changes the detections is dropped and reported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import wraps

import onnx_ir as ir

from edgekit.compiler import legacy
from edgekit.compiler.network import Network, Samples
from edgekit.compiler.verify import Results, check_same
from edgekit.progress import Progress, tracked

Pass = Callable[[Network], Network]
"""Gives the network itself where there is nothing to change."""

Check = Callable[[Results, Results], None]


def node_rewrite(rewrite: Callable[[ir.Node], bool]) -> Pass:
    """The pass that offers each node to a function, which says whether it changed the graph."""

    @wraps(rewrite)
    def run(network: Network) -> Network:
        model = legacy.edit(network.proto)
        changes = [rewrite(node) for node in list(model.graph)]
        return replace(network, model=legacy.finish(model)) if any(changes) else network

    return run


@dataclass
class Rewriter:
    """Holds the last network that passed its check."""

    samples: Samples
    results: Results
    progress: Progress
    applied: list[str] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # why, by name

    @property
    def network(self) -> Network:
        return self.results.network

    def apply(self, name: str, rewrite: Pass, check: Check = check_same) -> bool:
        """False if the rewrite was dropped."""
        try:
            network = rewrite(self.network)
            if network is self.network:
                return True
            results = Results.of(network, self.samples)
            network.spec.check_fits(
                {name: shape[1:] for name, shape in network.input_shapes.items()},
                {name: tensor.shape for name, tensor in results.outputs[0].items()},
            )
            check(self.results, results)
            network.unload()
        except Exception as error:  # a fault in one rewrite must not cost the user the conversion
            self.dropped[name] = str(error).rstrip(".") or type(error).__name__
            return False
        self.results = results
        self.applied.append(name)
        self.dropped.pop(name, None)
        return True

    def apply_all(self, stage: str, passes: Mapping[str, Pass]) -> None:
        for name in tracked(list(passes), stage, self.progress):
            self.apply(name, passes[name])
