"""The INT8 report as one HTML page with no scripts and no outside files."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from string import Template

import cv2

from edgekit.compiler.int8.agreement import Agreement
from edgekit.compiler.int8.report import Facts
from edgekit.compiler.network import Network, Samples
from edgekit.tasks.detection.drawing import draw
from edgekit.tasks.task import CallOptions

_PICTURE_WIDTH = 960
_LAYERS_SHOWN = 15
_PRECISIONS = {"int8": "INT8", "raised": "raised to FP16", "float": "always float"}


def render(
    rows: Sequence[tuple[str, str]],
    notes: Sequence[str],
    facts: Facts | None = None,
    agreement: Agreement | None = None,
    pictures: Sequence[tuple[bytes, bytes]] = (),
) -> str:
    body = "".join(f'<p class="note">{escape(note)}</p>' for note in notes)
    summary = "<h2>Result</h2>" + _table((), [[escape(cell) for cell in row] for row in rows])
    if facts and agreement:
        if facts["drop_is"] == "estimated":
            summary += "<p>No labels were used: the loss is estimated from how far INT8 departs from float.</p>"
        drift = _drift(agreement, facts["conf"])
        body += f'<div class="columns"><section>{summary}</section><section>{drift}</section></div>'
    else:
        body += summary
    if facts:
        body += _pictures(pictures) + _sensitivity(facts["layers"]) + _trials(facts["trials"])
        body += _boundaries(facts["boundaries"])
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(body=body)


def worst_frame_pictures(
    reference: Network, quantized: Network, samples: Samples, conf: float, indices: Sequence[int]
) -> list[tuple[bytes, bytes]]:
    """A JPEG of each network's detections in each of these frames."""

    def picture(network: Network, index: int) -> bytes:
        images = samples[index]
        drawn = draw(images[0], network.detect(images, CallOptions(conf)))
        shrink = min(1, _PICTURE_WIDTH / max(drawn.shape[:2]))
        small = cv2.resize(drawn, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        return cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()

    def pictures(network: Network) -> list[bytes]:
        made = [picture(network, index) for index in indices]
        network.unload()
        return made

    return list(zip(pictures(reference), pictures(quantized), strict=True))


def _drift(agreement: Agreement, conf: float) -> str:
    forward, backward = agreement
    new = backward.other_score == 0
    points = [*zip(forward.score, forward.other_score, strict=True), *((0, score) for score in backward.score[new])]
    dots = "".join(f'<circle cx="{100 * x:.1f}" cy="{100 - 100 * y:.1f}" r=".8"/>' for x, y in points)
    ticks = "".join(
        f'<text x="{at}" y="105">{at / 100:g}</text><text x="-5" y="{101 - at}">{at / 100:g}</text>'
        for at in range(0, 101, 20)
    )
    return (
        '<h2>Score drift</h2><svg viewBox="-16 -3 120 116" role="img" aria-label="INT8 scores against float scores">'
        f'<path d="M0 0H100V100H0ZM0 100L100 0"/>{dots}{ticks}'
        f'<path stroke-dasharray="1.5" d="M{100 * conf:g} 0V100M0 {100 - 100 * conf:g}H100"/>'
        '<text x="50" y="111">float score</text><text transform="rotate(-90)" x="-50" y="-11">INT8 score</text></svg>'
        "<p>Each dot is a detection in a held-out frame. The dashed lines are the deployed threshold.</p>"
    )


def _pictures(pictures: Sequence[tuple[bytes, bytes]]) -> str:
    def figure(jpeg: bytes, caption: str) -> str:
        image = f'<img alt="{caption} detections" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'
        return f"<figure><figcaption>{caption}</figcaption>{image}</figure>"

    pairs = "".join(
        f'<div class="pair">{figure(ours, "Float")}{figure(theirs, "INT8")}</div>' for ours, theirs in pictures
    )
    return f"<h2>The held-out frames that differ most</h2>{pairs}" if pairs else ""


def _sensitivity(layers: Sequence[Facts]) -> str:
    largest = max(layer["sensitivity"] or 0 for layer in layers) or 1
    total = sum(layer["multiply_adds"] for layer in layers)

    def row(layer: Facts) -> list[str]:
        precision, points = layer["precision"], layer["sensitivity"]
        shared = f"<code>{escape(layer['group'])}</code>" if layer["group"] not in (None, layer["name"]) else ""
        return [
            f"<code>{escape(layer['name'])}</code>",
            f'<span class="{precision}">{_PRECISIONS[precision]}</span>',
            f"{layer['multiply_adds'] / total:.1%}",
            "" if points is None else f"{points:.3f}",
            ""
            if points is None
            else f'<span class="bar {precision}"><i style="width:{points / largest:.1%}"></i></span>',
            shared,
        ]

    head = ("Layer", "Precision", "Multiply-adds", "Points", "", "In the group of")
    most = sorted(layers, key=lambda layer: -(layer["sensitivity"] or 0))[:_LAYERS_SHOWN]
    return (
        "<h2>Sensitivity</h2><p>The estimated points lost with one group alone in INT8. Layers that share a"
        " scale form a group, and show the figure of the whole group. The most sensitive come first.</p>"
        f"{_table(head, map(row, most))}<details><summary>All {len(layers)} layers, in running order</summary>"
        f"{_table(head, map(row, layers))}</details>"
    )


def _trials(trials: Sequence[Facts]) -> str:
    rows = (
        [f"{trial['int8_share']:.1%}", f"{trial['drop']:.2f}", escape("; ".join(trial["failed"]) or "passed")]
        for trial in trials
    )
    return "<h2>Mixes tried</h2>" + _table(("Multiply-adds in INT8", "Points lost", "Outcome"), rows)


def _boundaries(boundaries: Sequence[Facts]) -> str:
    rows = (
        [f"<code>{escape(boundary['tensor'])}</code>", escape(boundary["cause"]), f"{boundary['elements']:,}"]
        for boundary in sorted(boundaries, key=lambda boundary: -boundary["elements"])
    )
    return (
        "<h2>Unfused boundaries</h2><p>Where the precision changes, which may cost TensorRT a kernel of its own.</p>"
        + _table(("Tensor", "Change", "Values"), rows)
    )


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    heading = "<tr>" + "".join(f"<th>{cell}</th>" for cell in head) + "</tr>" if head else ""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>\n" for row in rows)
    return f"<table>{heading}{body}</table>"
