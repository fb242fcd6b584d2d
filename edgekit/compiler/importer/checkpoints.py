"""Exporting a transformers checkpoint. Code that comes with a checkpoint is never run."""

from pathlib import Path
from typing import Any

from edgekit.errors import EdgekitError, ModelError, needing_extras

# By kind: the class that loads it, its input's name, and each of its outputs' names there and in the graph.
_KINDS = {
    "detector": ("AutoModelForObjectDetection", "images", {"logits": "logits", "pred_boxes": "boxes"}),
    "classifier": ("AutoModelForImageClassification", "pixel_values", {"logits": "logits"}),
    "backbone": ("AutoModel", "pixel_values", {name: name for name in ("last_hidden_state", "pooler_output")}),
}


def export_checkpoint(
    repo: str, revision: str | None, size: tuple[int, int], path: Path, kind: str, offline: bool = False
) -> None:
    loader, input_name, outputs = _KINDS[kind]
    try:
        with needing_extras("transformers"):
            import torch
            import transformers

            from edgekit.layers.export import export

            network = getattr(transformers, loader).from_pretrained(
                repo, revision=revision, local_files_only=offline, trust_remote_code=False, attn_implementation="eager"
            )
    except EdgekitError as error:
        raise ModelError(f"hf://{repo} is a transformers checkpoint, which must be exported. {error}") from error
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"transformers cannot load hf://{repo} as {'an object detector' if kind == 'detector' else f'a {kind}'}:"
            f" {reason}. Give an ONNX file{', or --task tensor for a classifier or a backbone' * (kind == 'detector')}."
        ) from None

    class PlainOutputs(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, images: Any) -> Any:
            found = self.network(pixel_values=images)
            return tuple(found[name] for name in outputs)

    example = {input_name: torch.linspace(-2, 2, 3 * size[1] * size[0]).reshape(1, 3, size[1], size[0])}
    export(PlainOutputs(), example, path, output_names=list(outputs.values()))
