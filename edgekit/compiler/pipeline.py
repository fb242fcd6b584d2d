"""From a source model to a published bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from edgekit.bundle import Bundle, Manifest, publishing, write_bundle
from edgekit.compiler import diagnostics, int8, operators, passes
from edgekit.compiler.analysers import ANALYSERS
from edgekit.compiler.bundle_builder import BundleBuilder, Forms
from edgekit.compiler.calibration import Calibration
from edgekit.compiler.fp16.validation import FRAMES_CHECKED, ValidationSet
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.int8.prequantized import check_quantization
from edgekit.compiler.memory import reclaim
from edgekit.compiler.network import Analysis, Samples
from edgekit.compiler.options import ConvertOptions, StrPath
from edgekit.compiler.selftest_builder import SelfTestBuilder
from edgekit.errors import EngineError, InferenceError, InputError, ModelError, option
from edgekit.layers import variants
from edgekit.progress import Progress
from edgekit.runtime.build import build_if_possible


@dataclass(frozen=True)
class Converted:
    bundle: Bundle
    engine_lines: Sequence[str]  # what became of this machine's engine


def convert(model: StrPath, output: StrPath, settings: ConvertOptions, old: Progress | None = None) -> Converted:
    progress = old or settings.progress  # TRANSITIONAL
    _check_task(settings)
    settings.check_combinations()
    with publishing(output) as draft:
        manifest, files = _compile(model, settings, progress)
        reclaim()  # TensorRT needs the memory next
        bundle = write_bundle(draft, manifest, files)
        try:
            lines = build_if_possible(bundle, progress, settings.dla) if settings.build else []
        except EngineError as error:
            advice = "Nothing was written. Pass --no-build to get the bundle without this machine's engine."
            raise EngineError("\n".join([str(error), *bundle.manifest.report["blockers"], advice])) from None
    return Converted(Bundle.open(output), lines)


def _compile(model: StrPath, settings: ConvertOptions, progress: Progress) -> tuple[Manifest, Mapping[str, bytes]]:
    plugins = settings.read_plugins()
    progress("Reading the model", 0, 1)
    analyser = ANALYSERS[settings.task]
    source = analyser.read_source(model, settings)
    prequantized = check_quantization(source.model)
    if settings.precision == "int8" and settings.calib is None and not prequantized:
        raise InputError(analyser.calibration_advice())
    if plugins and not variants.layer_names(source.model):
        raise InputError("No node of the model has a plugin_namespace attribute, so nothing would use --plugin.")
    calibration = analyser.load_samples(source, settings, progress)
    samples: Samples = calibration or ()
    recognised = _recognise(source, samples, settings, progress)
    resizable, digest = source.resizable, source.sha256
    source_recipes, source_notes = recognised.network.spec.recipes, recognised.notes
    rewriter = passes.optimise(recognised, resizable, samples, settings)
    del source, recognised  # each of these holds the source's weights
    network = rewriter.network

    precision = "int8" if prequantized else settings.precision
    evidence = ValidationSet.gather(network, samples, passes.FRAMES_CHECKED if precision == "fp32" else FRAMES_CHECKED)
    quantized = int8.quantize(network, samples, settings) if precision == "int8" else None
    self_test = SelfTestBuilder.for_network(network, evidence.real, samples[: settings.keep_frames], progress)
    network.unload()
    contents = BundleBuilder(self_test, plugins)
    forms = Forms(precision, contents, evidence, progress)
    if quantized:
        forms.add_int8(quantized)
    if not prequantized:
        forms.add_float(passes.for_gpu(rewriter), None if quantized else lambda: passes.for_cpu(rewriter))
    if quantized and settings.dla is not None and not prequantized:
        forms.add_dla(network, settings)

    notes = [*(calibration.notes if calibration else ()), *source_notes, *evidence.notes, *forms.notes]
    notes += contents.add_self_test()
    if precision != settings.precision:
        notes.append("The model has Q/DQ pairs of its own, so the bundle is INT8.")
    notes += diagnostics.on_rewrites(rewriter)
    if settings.classes is not None:
        notes.append(diagnostics.on_classes(network.spec.names))
    if not settings.frame and settings.task == "detect" and isinstance(calibration, Calibration):
        notes += diagnostics.on_frame_size(network, resizable, calibration.sizes)
    blockers = operators.find_blockers(network.model)
    report: Any = {
        "precision": precision,
        "checked": evidence.report,
        **forms.report,
        "source_recipes": [asdict(recipe) for recipe in source_recipes],
        "source_notes": source_notes,
        "calibration": calibration.report if calibration else None,
        "rewrites": rewriter.applied,
        "dropped": rewriter.dropped,
        "blockers": [operators.listed(blockers)] if blockers else [],
        "notes": notes,
    }
    return Manifest(network.spec, tuple(contents.graphs), digest, report), contents.files


def _recognise(source: SourceModel, samples: Samples, settings: ConvertOptions, progress: Progress) -> Analysis:
    """A refusal also lists all that would stop the model later."""
    try:
        return ANALYSERS[settings.task].analyse(source, samples, settings, progress)
    except (ModelError, InferenceError) as error:
        if blockers := operators.find_blockers(source.model):
            raise ModelError(f"{error}\n{operators.listed(blockers)}") from None
        raise


def _check_task(options: ConvertOptions) -> None:  # TRANSITIONAL
    analyser = ANALYSERS[options.task]
    unused = [*analyser.unused_options, *["dla"] * (options.precision == "int8" and not analyser.int8_on_dla)]
    if given := [option(name) for name in options.given if name in unused]:
        task = option("task", options.task)
        raise InputError(f"{task} has no use for {', '.join(given)}. Leave that out, or change the task.")
