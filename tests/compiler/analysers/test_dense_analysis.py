import json

import cv2
import numpy as np
import onnx_ir as ir
import pytest

import edgekit
from edgekit.bundle import Bundle, Scaling
from edgekit.errors import EdgekitError
from tests.support import task_toys as toys
from tests.support.cli import run_cli
from tests.support.toys import picture

pytestmark = pytest.mark.usefixtures("simplifier_in_process")


@pytest.fixture(scope="module")
def thermal(tmp_path_factory, simplifier_in_process):
    """A folder with 16-bit frames, their masks and an INT8 bundle, and what converting printed."""
    folder = tmp_path_factory.mktemp("thermal")
    for seed in range(12):
        for name, image in zip(("images", "masks"), toys.night_sky(seed), strict=True):
            (folder / name).mkdir(exist_ok=True)
            cv2.imwrite(str(folder / name / f"{seed}.png"), image.astype(np.uint8) if name == "masks" else image)
    model = toys.saved(toys.spot_finder(), folder / "spots.onnx")
    options = "--task", "segment", "--thermal", "7000:8000", "--precision", "int8", "--calib", folder / "images"
    code, out, err = run_cli("convert", model, "-o", folder / "bundle", *options, "--no-build")
    assert code == 0, err
    return folder, out + err


def test_thermal_frames_are_calibrated_and_run_with_one_recorded_scaling(thermal):
    folder, printed = thermal
    counts, mask = toys.night_sky(99)
    with edgekit.Segmenter(folder / "bundle", "cpu") as segmenter:
        assert (segmenter.precision, segmenter.bundle.manifest.spec.scaling) == ("int8", Scaling(7000, 8000))
        np.testing.assert_array_equal(segmenter(counts).mask, mask)
    assert "0 of 8 lost" in printed
    assert "Assumed, and not measured: --mean 0 --std 255 --fit stretch" in printed
    assert "'logits' is assumed to hold a mask" in printed


def test_a_16_bit_file_is_scaled_like_its_array(thermal, tmp_path):
    counts, _ = toys.night_sky(99)
    with edgekit.Segmenter(thermal[0] / "bundle", "cpu") as segmenter:
        for suffix in ("png", "tif"):
            cv2.imwrite(str(path := tmp_path / f"frame.{suffix}"), counts)
            np.testing.assert_array_equal(segmenter(path).soft_mask, segmenter(counts).soft_mask)
            cv2.imwrite(str(path), np.dstack([counts] * 3))
            np.testing.assert_array_equal(segmenter(path).soft_mask, segmenter(counts).soft_mask)


def test_the_commands_work_on_a_segmenter_or_say_why_not(thermal):
    folder, bundle = thermal[0], thermal[0] / "bundle"
    labels = "--images", folder / "images", "--masks", folder / "masks"
    scores = json.loads(run_cli("eval", bundle, *labels, "--json", "--device", "cpu")[1])
    assert [scores[key] for key in ("iou", "niou", "pd", "fa", "targets")] == [1, 1, 1, 0, 24]
    assert (scores["precision"], scores["simulated"]) == ("int8", True)
    assert "PASS" in run_cli("verify", bundle, "--device", "cpu")[1]
    assert "counts 7000 to 8000" in run_cli("inspect", bundle)[1]
    timed = run_cli(
        "bench", bundle, "--frame", "64x48", "--runs", "2", "--fps", "0", "--seconds", "0.01", "--device", "cpu"
    )
    assert (timed[0], "Detections" in timed[1]) == (0, False)
    for command in (("package", bundle, "-o", folder / "served"), ("detect", bundle, folder / "images")):
        code, _, err = run_cli(*command)
        assert (code, "edgekit.Segmenter" in err) == (1, True)


def test_named_outputs_are_kept_as_declared_and_in_batches(tmp_path):
    model = toys.saved(ir.to_proto(toys.colours().model), tmp_path / "colours.onnx")
    options = {"task": "segment", "outputs": "colour=classes, depth=values", "names": ["r", "g", "b"], "batch": 2}
    bundle = edgekit.convert(model, tmp_path / "bundle", build=False, **options)
    frame = picture(48, 32, green=(4, 4, 20, 20), blue=(30, 8, 40, 30))
    with edgekit.Segmenter(bundle, "cpu") as segmenter:
        maps = segmenter([frame * 0, frame])[1]
    assert (list(maps), maps.names, bundle.manifest.spec.batch) == (["colour", "depth"], ("r", "g", "b"), 2)
    np.testing.assert_array_equal(maps.class_map, frame[..., ::-1].argmax(axis=2))


@pytest.mark.parametrize(("gain", "outputs"), [(1.0, None), (255.0, {"bright": "image:0:255"})])
def test_an_enhancers_units_are_its_inputs_unless_they_are_given(tmp_path, gain, outputs):
    model = toys.saved(ir.to_proto(toys.brightener(gain).model), tmp_path / "same.onnx")
    bundle = edgekit.convert(model, tmp_path / "bundle", task="enhance", outputs=outputs, build=False)
    frame = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    with edgekit.Enhancer(bundle, "cpu") as enhancer:
        np.testing.assert_array_equal(enhancer(frame), frame)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (toys.spot_finder(), {}, "declare what it is with task='segment'"),
        (ir.to_proto(toys.brightener().model), {}, "task='enhance'"),
        (ir.to_proto(toys.policy().model), {}, "task='tensor'"),
        (ir.to_proto(toys.brightener(255.0).model), {"task": "enhance"}, "bright=image:0:1"),
        (ir.to_proto(toys.colours().model), {"task": "segment"}, r"has the outputs \['colour', 'red', 'depth'\]"),
        (ir.to_proto(toys.colours().model), {"task": "segment", "outputs": "red=depth"}, "classes, mask or values"),
        (ir.to_proto(toys.colours().model), {"task": "segment", "outputs": "red=classes"}, "needs from 2"),
        (toys.spot_finder(), {"task": "segment", "frame": "640x480"}, "no use for frame="),
        (toys.spot_finder(), {"task": "segment", "precision": "int8", "dla": 0}, "no use for dla= in INT8"),
        (toys.spot_finder(), {"task": "segment", "thermal": "9000:7000"}, "black and white"),
        (toys.spot_finder(), {"task": "segment", "thermal": "1:99"}, "percentiles of each frame"),
        (toys.spot_finder(), {"task": "segment", "thermal": "1%:7000"}, "black and white"),
        (toys.spot_finder(), {"task": "tensor", "thermal": "0%:100%"}, "no use for thermal="),
        (toys.spot_finder(), {"task": "depth"}, "not known"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_declared_or_does_not_fit_is_refused(tmp_path, model, options, message):
    with pytest.raises(EdgekitError, match=message):
        edgekit.convert(toys.saved(model, tmp_path / "model.onnx"), tmp_path / "bundle", build=False, **options)
    with pytest.raises(EdgekitError, match="does not exist"):
        Bundle.open(tmp_path / "bundle")
