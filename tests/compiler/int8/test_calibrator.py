"""Calibration must see what the deployed network will see."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import edgekit
from edgekit.backends.onnx_runtime import Session
from edgekit.compiler.calibration import load_calibration
from edgekit.compiler.int8.calibrator import batches
from edgekit.progress import silent
from edgekit.sample import scene
from tests.support.toys import locator, toy_bundle


@pytest.mark.parametrize(
    "recipe",
    [
        {"fit": "letterbox", "color": "rgb", "pad": 77, "mean": (124, 116, 104), "std": (58, 57, 56)},
        {"fit": "stretch", "color": "bgr", "mean": (0, 0, 0), "std": (1, 1, 1)},
    ],
)
def test_calibration_feeds_the_network_the_same_tensor_as_inference(recipe, tmp_path, monkeypatch):
    toy = locator()
    network = replace(toy, spec=toy.spec.with_recipes((replace(toy.spec.recipes[0], **recipe),)))
    (folder := tmp_path / "frames").mkdir()
    for seed, size in enumerate([(160, 96), (97, 131), (288, 192)]):
        cv2.imwrite(str(folder / f"{seed}.png"), scene(seed, *size).image)
    calibration = load_calibration(folder, ["image"])
    feeds = batches(network, calibration, "Calibrating", silent)
    fed = [feed["image"] for feed in feeds]

    inferred, run = [], Session.run

    def recording(session, feed):
        inferred.append(feed["image"].copy())
        return run(session, feed)

    with edgekit.Detector(toy_bundle(tmp_path / "bundle", network), device="cpu") as detector:
        monkeypatch.setattr(Session, "run", recording)
        for path in folder.iterdir():
            detector(cv2.imread(str(path)))
    assert len(inferred) == 3
    np.testing.assert_array_equal(sorted(fed, key=np.sum), sorted(inferred, key=np.sum), strict=True)
