"""Reading a model's samples and meaning, by the task that the user declares."""

from dataclasses import replace

from edgekit.bundle import Scaling
from edgekit.compiler.calibration import Calibration, load_calibration
from edgekit.compiler.calibration.tensors import TensorCalibration
from edgekit.compiler.heads import Recognised, recognise
from edgekit.compiler.network import Network
from edgekit.compiler.settings import Settings
from edgekit.compiler.source import Source
from edgekit.compiler.tasks.dense import describe_maps
from edgekit.compiler.tasks.tensors import describe_tensors, tensor_samples
from edgekit.progress import Progress

Calibrated = Calibration | TensorCalibration | None


def samples_for(source: Source, settings: Settings, progress: Progress) -> Calibrated:
    if settings.calib is None:
        return None
    if settings.task == "tensor":
        return tensor_samples(source, settings.calib, progress)
    return load_calibration(settings.calib, source.input_names, progress, settings.thermal)


def describe(source: Source, samples: Calibrated, settings: Settings, progress: Progress) -> Recognised:
    if settings.task == "detect":
        return _with_scaling(recognise(source, samples or (), settings.overrides, progress), settings.thermal)
    if settings.task == "tensor":
        return describe_tensors(source, samples if isinstance(samples, TensorCalibration) else None, settings)
    return describe_maps(source, samples or (), settings)


def _with_scaling(found: Recognised, scaling: Scaling | None) -> Recognised:
    def scaled(network: Network) -> Network:
        return replace(network, spec=replace(network.spec, scaling=scaling))

    if scaling is None:
        return found
    return replace(found, network=scaled(found.network), _at_size=lambda size: scaled(found.resized(*size).network))
