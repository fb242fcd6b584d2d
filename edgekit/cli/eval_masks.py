"""`edgekit eval --masks`"""

from dataclasses import asdict
from pathlib import Path

from edgekit.cli import console


def run(models: list[str], images: Path, masks: Path, device: str, as_json: bool) -> None:
    from edgekit.cli.eval_runners import ScoredSegmenter, print_scores
    from edgekit.evaluation.targets import evaluate_targets, pair_masks

    pairs, notes = pair_masks(images, masks)
    for note in notes:
        console.note(note, "yellow")
    rows, runs = [], []
    for model in models:
        with ScoredSegmenter(model, device) as segmenter, console.progress_bar() as progress:
            scores = evaluate_targets(segmenter, pairs, progress)
        if as_json:
            console.print_json({"model": model} | asdict(segmenter.ran) | asdict(scores))
        shares = (f"{100 * share:.2f}" for share in (scores.iou, scores.niou, scores.pd))
        rows.append([model, *shares, f"{1e6 * scores.fa:.2f}", f"{scores.detected} of {scores.targets}"])
        runs.append(segmenter.ran)
    if not as_json:
        print_scores(["Model", "IoU %", "nIoU %", "Pd %", "Fa 1e-6", "Targets"], rows, runs, f"On {len(pairs)} images")
