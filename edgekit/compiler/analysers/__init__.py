"""Reading a model's samples and meaning, by the task that the user declares."""

from dataclasses import replace

from edgekit.bundle import Scaling
from edgekit.compiler.analysers.dense_models import describe_maps
from edgekit.compiler.analysers.tensor_models import describe_tensors, tensor_samples
from edgekit.compiler.calibration import Calibration, load_calibration
from edgekit.compiler.calibration.tensors import TensorCalibration
from edgekit.compiler.heads import Analysis, recognise
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.network import Network
from edgekit.compiler.options import ConvertOptions
from edgekit.progress import Progress

Calibrated = Calibration | TensorCalibration | None


def samples_for(source: SourceModel, settings: ConvertOptions, progress: Progress) -> Calibrated:
    if settings.calib is None:
        return None
    if settings.task == "tensor":
        return tensor_samples(source, settings.calib, progress)
    return load_calibration(settings.calib, source.input_names, progress, settings.thermal)


def describe(source: SourceModel, samples: Calibrated, settings: ConvertOptions, progress: Progress) -> Analysis:
    if settings.task == "detect":
        return _with_scaling(recognise(source, samples or (), settings.overrides, progress), settings.thermal)
    if settings.task == "tensor":
        return describe_tensors(source, samples if isinstance(samples, TensorCalibration) else None, settings)
    return describe_maps(source, samples or (), settings)


def _with_scaling(found: Analysis, scaling: Scaling | None) -> Analysis:
    def scaled(network: Network) -> Network:
        return replace(network, spec=replace(network.spec, scaling=scaling))

    if scaling is None:
        return found
    return replace(found, network=scaled(found.network), _at_size=lambda size: scaled(found.resized(*size).network))
