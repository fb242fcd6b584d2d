"""The readings that a graph allows, from the deepest cut that can be proven to the shallowest."""

from dataclasses import replace

from edgekit.compiler.heads.extras import mask_and_keypoint_heads, oriented_heads
from edgekit.compiler.heads.grids import grid_heads, uses_every_channel
from edgekit.compiler.heads.planting import DecodeVerifier
from edgekit.compiler.heads.reading import HeadCandidate, tensors_of
from edgekit.compiler.heads.tables import table_readings, tables_in
from edgekit.compiler.heads.tail import Tail
from edgekit.compiler.heads.undecoded import Anchors, is_undecoded, undecoded_readings
from edgekit.errors import ModelError

_MOST_PAIRINGS = 24


def find_readings(
    tail: Tail, size: tuple[int, int], anchors: Anchors | None, classes: int | None
) -> list[HeadCandidate]:
    """Several where only frames can tell them apart, and none for an unknown head."""
    found = undecoded_readings(tail, size, anchors) if is_undecoded(tail) else _decoded_maps(tail, size)
    return found or (_before_selection(tail, size, classes) if tail.selected else _from_outputs(tail, size, classes))


def _decoded_maps(tail: Tail, size: tuple[int, int]) -> list[HeadCandidate]:
    """The last layers' maps, decoded as the graph itself decodes them."""
    listed = [name for name in tail.outputs if name in tail.values and _is_table(tail, name)]
    planter = DecodeVerifier(tail, size, listed)
    grids = {tail.values[name].shape[2:] for name in tail.behind(listed)}
    heads = [head for head in grid_heads(tail, size) if {(level.rows, level.columns) for level in head.levels} == grids]
    heads += [turned for head in heads for turned in oriented_heads(tail, head)]
    if not (proven := next(filter(None, map(planter.confirm, heads)), None)):
        return []
    others = (head for head in heads if set(tensors_of(head)).isdisjoint(tensors_of(proven)))
    if any(map(planter.confirm, others)):
        raise ModelError(
            "The model's outputs hold two detection heads, as with an auxiliary one left in from training."
            " Export it with only the head that is meant for inference."
        )
    if not proven.extras:
        proven = next(filter(None, map(planter.confirm, mask_and_keypoint_heads(tail, proven))), proven)
    if proven.iou is None and proven.bins == 16:
        proven = replace(proven, family="YOLOv10")
    return [HeadCandidate(proven, leaves_out=not uses_every_channel(tail, proven))]


def _before_selection(tail: Tail, size: tuple[int, int], classes: int | None) -> list[HeadCandidate]:
    """The last tables of boxes and scores before the graph's top-k or NMS."""
    names = [*tail.roots, *(name for node in tail.nodes for name in node.output if name not in tail.selected)]
    tables = tables_in(tail, names[::-1])
    tables.sort(key=lambda table: (tail.values[table.span.output].ndim != 3, table.rows.shape[1] != 4))
    tried = 0
    for reading in table_readings(tail, size, tables, classes):
        cut = tensors_of(reading.head)
        # An output that draws on anything else, such as an angle, is more than this head.
        outputs = [name for name in tail.outputs if set(tail.behind([name], cut)) <= set(cut)]
        if set(tail.behind(outputs, cut)) != set(cut) or any(
            _is_narrow(tail, name) for name in {*tail.outputs} - {*outputs}
        ):
            continue
        if head := DecodeVerifier(tail, size, outputs).confirm(reading.head):
            return [replace(reading, head=head, leaves_out=len(outputs) < len(tail.outputs))]
        if (tried := tried + 1) == _MOST_PAIRINGS:
            break
    return []


def _from_outputs(tail: Tail, size: tuple[int, int], classes: int | None) -> list[HeadCandidate]:
    found = list(table_readings(tail, size, tables_in(tail, tail.outputs), classes))
    if len(found) != 1:
        return []
    others = set(tail.outputs).difference(tensors_of(found[0].head))
    return [] if any(_is_narrow(tail, name) for name in others) else [replace(found[0], leaves_out=bool(others))]


def _is_table(tail: Tail, name: str) -> bool:
    return sum(size > 1 for size in tail.values[name].shape[1:]) <= 2


def _is_narrow(tail: Tail, name: str) -> bool:
    """An output with one value a box may be an angle or a part of the score, so it cannot be passed over."""
    return name in tail.values and sum(size > 1 for size in tail.values[name].shape[1:]) <= 1
