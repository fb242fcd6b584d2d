"""A small detector of runway debris, trained on generated scenes only, and the generator of those scenes."""

from pathlib import Path

from edgekit.sample.runway import NAMES, Scene, save_scenes, scene

__all__ = ["MODEL", "NAMES", "Scene", "save_scenes", "scene"]

MODEL = Path(__file__).with_name("runway-debris.onnx")
