"""`doctor --full`: the whole job for real, on the embedded model and on each plugin, in a temporary folder."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from edgekit import sample
from edgekit.backends.tensorrt.tensorrt_backend import TensorRTBackend
from edgekit.compiler.options import ConvertOptions
from edgekit.compiler.pipeline import convert
from edgekit.device import find_gpu
from edgekit.doctor.checks import Finding
from edgekit.doctor.plugin_bundles import EXAMPLES, plugin_bundle
from edgekit.errors import EdgekitError
from edgekit.progress import Progress, tracked
from edgekit.runtime.engine_build import build_engine
from edgekit.runtime.loading import verify

_PRECISIONS = ("fp32", "fp16", "int8")
_REPORT = "Attach the report that this run writes to a bug."


def run_trials(with_plugins: bool, progress: Progress) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="edgekit-") as name:
        folder = Path(name)
        frames = sample.save_scenes(folder / "frames")
        trials: dict[str, Callable[[], tuple[bool, str]]] = {
            f"Sample in {precision.upper()}": functools.partial(_try_sample, folder, frames, precision)
            for precision in _PRECISIONS
        }
        if with_plugins:
            trials |= {f"Plugin {layer}": functools.partial(_try_plugin, folder, layer) for layer in EXAMPLES}
        for topic in tracked(list(trials), "Building and verifying", progress):
            try:
                passed, text = trials[topic]()
            except EdgekitError as error:
                passed, text = False, str(error)
            yield Finding(topic, text) if passed else Finding(topic, text, "problem", _REPORT)


def _try_sample(folder: Path, frames: Path, precision: str) -> tuple[bool, str]:
    converted = convert(
        sample.MODEL, folder / precision, ConvertOptions(precision, frames, build=find_gpu() is not None)
    )
    loaded, verdict = verify(converted.bundle)
    text = " ".join(converted.engine_lines) or f"{verdict} (on the CPU)"
    return verdict.passed, " ".join([*loaded.fallback, text])


def _try_plugin(folder: Path, layer: str) -> tuple[bool, str]:
    """A plugin layer is recorded only if the engine passed its self-test and the engine inspector lists the layer."""
    bundle = plugin_bundle(layer, folder / layer)
    lines, record = build_engine(bundle), TensorRTBackend(find_gpu()).find_engine(bundle).record
    verify(bundle)
    return bool(record.plugin_layers), " ".join([*record.fallback, *lines])
