"""What a source model or a bundle is, and what would stop it on a Jetson."""

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from edgekit import graphs
from edgekit.bundle import Bundle, GraphVariant, ModelSpec, with_one_version
from edgekit.compiler import diagnostics, fusion, legacy, passes
from edgekit.compiler.analysers import ANALYSERS
from edgekit.compiler.fp16 import half_risks
from edgekit.compiler.importer import load_model
from edgekit.compiler.int8.prequantized import check_quantization
from edgekit.compiler.operators import OLDEST_JETPACK, Blocker, find_blockers, tensorrt_of
from edgekit.compiler.options import ConvertOptions, StrPath
from edgekit.compiler.preprocessing import Overrides
from edgekit.errors import InferenceError, InputError, ModelError


@dataclass(frozen=True)
class Inspection:
    model: str
    jetpack: str
    tensorrt: str
    blockers: list[Blocker] = field(default_factory=list)
    refusal: str | None = None  # why the model cannot be converted
    spec: ModelSpec | None = None  # with the recipes that the source model takes
    multiply_adds: int | None = None  # for one frame
    weights: int | None = None
    layers: list[str] = field(default_factory=list)  # the nonstandard ones
    fp16_risks: dict[str, str] | None = None  # why a node stays in FP32, by its output
    graphs: tuple[GraphVariant, ...] = ()  # a bundle's
    notes: list[str] = field(default_factory=list)


def inspect(model: StrPath, settings: ConvertOptions, jetpack: str = OLDEST_JETPACK) -> Inspection:
    progress = settings.progress
    found = Inspection(os.fspath(model), jetpack, ".".join(map(str, tensorrt_of(jetpack))))
    if Path(model).is_dir() or Path(model).suffix == ".edgekit":
        if settings.overrides != Overrides() or settings.calib:
            raise InputError(
                f"The recipe of {model} was fixed by convert. Leave the options out, or inspect its source."
            )
        return with_one_version(model, lambda bundle: _of_bundle(bundle, found))
    analyser = ANALYSERS[settings.task]
    try:
        source = analyser.read_source(model, settings)
    except ModelError as error:
        if not Path(model).is_file():
            raise
        return replace(found, refusal=str(error), blockers=find_blockers(load_model(Path(model)).model, jetpack))
    calibration = analyser.load_samples(source, settings, progress)
    samples = calibration or ()
    try:
        check_quantization(source.model)
        recognised = analyser.analyse(source, samples, settings, progress)
    except (ModelError, InferenceError) as error:
        return replace(found, refusal=str(error), blockers=find_blockers(source.model, jetpack))
    resizable, spec, notes = source.resizable, recognised.network.spec, recognised.notes
    rewriter = passes.optimise(recognised, resizable, samples, settings)
    del source, recognised  # each of these holds the source's weights
    return replace(
        _with_graph(found, rewriter.network.proto, rewriter.network.spec.batch),
        spec=spec,
        fp16_risks=half_risks(rewriter.network, samples, progress=progress),
        notes=[*notes, *diagnostics.on_rewrites(rewriter)],
    )


def _of_bundle(bundle: Bundle, found: Inspection) -> Inspection:
    manifest, report = bundle.manifest, bundle.manifest.report
    # A graph for plugins holds only its layers' names. Their bodies are in the first graph without plugins.
    standard = next(graph for graph in manifest.graphs if not graph.plugins)
    first, model = (onnx.load_model_from_string(bundle.read(graph.file)) for graph in (manifest.graphs[0], standard))
    recipes = [
        replace(recipe, mean=tuple(source["mean"]), std=tuple(source["std"]))
        for recipe, source in zip(manifest.spec.recipes, report.get("source_recipes", ()), strict=False)
    ]
    return replace(
        _with_graph(found, model, model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 1),
        spec=manifest.spec.with_recipes(tuple(recipes) or manifest.spec.recipes),
        fp16_risks=(report.get("int8_in_fp16") or report.get("fp16") or {}).get("kept_in_fp32"),
        graphs=manifest.graphs,
        layers=fusion.layer_names(first),
        notes=report.get("notes", []),
    )


def _with_graph(found: Inspection, model: onnx.ModelProto, batch: int) -> Inspection:
    return replace(
        found,
        blockers=find_blockers(model, found.jetpack),
        multiply_adds=sum(map(_multiply_adds, legacy.edit(fusion.without_plugins(model)).graph)) // batch,
        weights=sum(math.prod(tensor.dims) for tensor in model.graph.initializer),
        layers=fusion.layer_names(model),
    )


def _multiply_adds(node: ir.Node) -> int:
    if node.op_type not in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
        return 0
    first, second, result = (
        [size or 1 for size in graphs.sizes(value) or (0, 0)] for value in (*node.inputs[:2], node.outputs[0])
    )
    if node.op_type in ("MatMul", "Gemm"):
        return math.prod(result) * first[0 if node.attributes.get_int("transA", 0) else -1]
    return math.prod(result if node.op_type == "Conv" else first) * math.prod(second[1:])
