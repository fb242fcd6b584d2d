"""From a source model to a network whose outputs, recipe and classes are known."""

from dataclasses import replace

from edgekit.bundle import DetectionOutput, Head, ModelSpec, Origin
from edgekit.compiler.heads.candidates import Cut, cut_graph
from edgekit.compiler.heads.evidence import choose_reading
from edgekit.compiler.heads.probing import probe
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.network import Analysis, Network, Samples
from edgekit.compiler.preprocessing import Overrides
from edgekit.compiler.preprocessing.measuring import settle_recipe
from edgekit.compiler.preprocessing.metadata import exporters_recipe, read_metadata
from edgekit.compiler.preprocessing.names import names_for
from edgekit.compiler.preprocessing.settings import RecipeSettings, merged
from edgekit.compiler.preprocessing.size import input_size
from edgekit.compiler.preprocessing.standards import recipes_for
from edgekit.compiler.preprocessing.trials import CandidateRunner
from edgekit.errors import ModelError
from edgekit.progress import Progress, silent

_STAGE = "Recognising the head"


def recognise(
    source: SourceModel, samples: Samples = (), overrides: Overrides | None = None, progress: Progress = silent
) -> Analysis:
    """Cut the graph at its raw head outputs. `samples` settle what neither the user nor the file does."""
    progress(_STAGE, 0, 1)
    decode, given = (overrides.decode, overrides.settings()) if overrides else (None, RecipeSettings())
    read, notes = read_metadata(source)
    size, size_origin = input_size(source, given.size, read.size)
    if size_origin == "assumed":
        notes.append(f"The model takes any size and names none, so {size[0]}x{size[1]} is assumed; --size sets it.")

    def cut_at(size: tuple[int, int], settings: RecipeSettings) -> Cut:
        return cut_graph(probe(source, recipes_for(source.inputs, settings, size)), size, settings, decode)

    cut = cut_at(size, given.over(read))
    likeliest = cut.readings[0].head if cut.readings else None
    if source.metadata.get("task") == "obb" and likeliest and not likeliest.oriented:
        raise ModelError(
            f"{source.name} is marked as predicting oriented boxes, but no angle was found in its head."
            " Export it again, with its box decoding."
        )
    settings, origins = merged([("given", given), ("read", read), ("read", exporters_recipe(source, likeliest))])
    names, names_note = names_for(cut.classes, settings.names, origins.get("names"))
    progress(_STAGE, 1, 1)

    trials = CandidateRunner(cut.model, decode)
    trial = ModelSpec(
        recipes_for(source.inputs, settings, size), DetectionOutput(likeliest, names), batch=source.batch or 1
    )
    settled = settle_recipe(source, trials, trial, settings, samples, progress)
    recipes = recipes_for(source.inputs, settled.settings, size)
    choice = choose_reading(cut.readings, trials, trial.with_recipes(recipes), samples, progress)
    assumed: dict[str, Origin] = {"names": "assumed"}
    origins = assumed | choice.origins | settled.origins | origins | {"size": size_origin}
    origins.pop("other_inputs", None)
    notes += [*settled.notes, *choice.notes, *filter(None, [names_note])]

    def network_of(cut: Cut, size: tuple[int, int]) -> Network:
        head = (
            _with_iou(cut.readings[choice.position].head, settings.iou or source.plugin_iou) if cut.readings else None
        )
        spec = ModelSpec(
            recipes_for(source.inputs, settled.settings, size),
            DetectionOutput(head, names),
            batch=trial.batch,
            origins=origins,
        )
        return Network(cut.model, spec, decode)

    def at_size(other: tuple[int, int]) -> Network:
        input_size(source, other, None)
        again = cut_at(other, settings)
        if (len(again.readings), again.classes) != (len(cut.readings), cut.classes):
            raise ModelError(f"{source.name} has another head at {other[0]}x{other[1]}. Convert it at its own size.")
        return network_of(again, other)

    return Analysis(network_of(cut, size), tuple(notes), at_size)


def _with_iou(head: Head, iou: float | None) -> Head:
    return replace(head, iou=iou) if iou else head
