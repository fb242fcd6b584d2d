"""Applying one pass at a time. A rewrite that raises, crashes or fails its check is dropped and reported.

A pass or its check declines a graph by raising ModelError with the cause. Any other exception, a graph that does not
run, or a failed `check` is a bug in the pass. A user's conversion survives that too, but with EDGEKIT_STRICT=1, which
the tests set, it raises PassBugError. A pass that changes the graph that it was given always raises that, since no
checked graph is left to go on with.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from edgekit import graphs
from edgekit.compiler.network import Network, Results, Samples
from edgekit.errors import EdgekitError, InferenceError, InputError, ModelError, VerificationError

Pass = Callable[[Network], Network]
"""Returns the network itself where there is nothing to change."""

Check = Callable[[Results, Results], None]


def check_same(before: Results, after: Results) -> None:
    """Raise VerificationError unless two networks give the same outputs and results, but for rounding."""
    before.compare(after).require()


class PassBugError(Exception):
    """A pass has a bug. This is no EdgekitError, so nothing takes it for an expected failure."""


@dataclass
class Rewriter:
    """The last network that passed its check, and what became of each pass."""

    samples: Samples
    results: Results
    applied: list[str] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # the cause, by the pass's name

    @property
    def network(self) -> Network:
        """The network with every applied rewrite."""
        return self.results.network

    def apply(
        self,
        name: str,
        rewrite: Pass,
        check: Check | None = check_same,
        condition: Callable[[Network], None] | None = None,
    ) -> bool:
        """Run a pass, and keep its result if that passes the checks. Return False if it was dropped.

        `check` compares the results before and after, and holds for every model. `condition` tests the new network for
        what only some models allow, such as a larger batch, so its failure is no bug.
        """
        model, before = self.network.model, graphs.fingerprint(self.network.model)
        expected: tuple[type[Exception], ...] = (ModelError, InputError)  # the latter: a full temporary folder
        try:
            network = rewrite(self.network)
            if network is self.network:
                return True
            expected = ()
            results = Results.of(network, self.samples)
            network.spec.check_fits(
                {name: shape[1:] for name, shape in network.input_shapes.items()},
                {name: tensor.shape for name, tensor in results.outputs[0].items()},
            )
            expected = (ModelError,)
            if check:
                check(self.results, results)
            expected = (VerificationError, InferenceError)
            if condition:
                condition(network)
            network.unload()
        except Exception as error:  # a bug in one pass must not cost the user the conversion
            if not isinstance(error, expected) and os.environ.get("EDGEKIT_STRICT") == "1":
                raise PassBugError(f'The pass "{name}" has a bug: {error!r}') from error
            cause = str(error) if isinstance(error, EdgekitError) else f"edgekit met an internal error, {error!r}"
            self.dropped[name] = cause.rstrip(".")
            return False
        finally:
            if graphs.fingerprint(model) != before:
                raise PassBugError(f'The pass "{name}" changed the graph that it was given.')
        self.results = results
        self.applied.append(name)
        self.dropped.pop(name, None)
        return True
