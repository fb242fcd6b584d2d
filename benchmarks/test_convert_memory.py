"""A conversion, with its child processes, has to fit an Orin Nano however large the model or the frames are."""

import sys

import av
import cv2
import pytest

from benchmarks.harness import Row
from benchmarks.memory import limit_for, peak_megabytes
from edgekit import sample
from tests.support.large_models import widened_sample

_CONVERT = """
import sys, edgekit
edgekit.convert(*sys.argv[1:], max_drop=3, build=False)
"""
# The copies of each channel, and the layers that get them. Both make about 210 MB.
_MODELS = {"many large layers": (30, None), "one huge layer": (150, [-2, -1])}
_CONVERSIONS = [("fp32", False), ("fp16", False), ("fp16", True), ("int8", True)]
_FRAMES = 24
_8K = 7680, 4320


def peak_of_convert(*arguments):
    return peak_megabytes([sys.executable, "-c", _CONVERT, *arguments])


@pytest.fixture(scope="module", params=_MODELS)
def large_model(request, tmp_path_factory):
    return widened_sample(tmp_path_factory.mktemp("model") / f"{request.param}.onnx", *_MODELS[request.param])


def scenes(size):
    return (cv2.resize(sample.scene(seed, 960, 540).image, size) for seed in range(_FRAMES))


def folder_of(frames, path):
    path.mkdir()
    for index, frame in enumerate(frames):
        cv2.imwrite(str(path / f"{index}.jpg"), frame)
    return path


def video_of(frames, path):
    with av.open(path.with_suffix(".mp4"), "w") as file:
        stream = file.add_stream("libx264", rate=10, options={"preset": "ultrafast", "x264-params": "ref=3:bframes=2"})
        stream.codec_context.width, stream.codec_context.height = _8K
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="bgr24")))
        file.mux(stream.encode())
    return path.with_suffix(".mp4")


@pytest.mark.parametrize(("precision", "calibrated"), _CONVERSIONS)
def test_a_large_model(record, tmp_path, large_model, precision, calibrated):
    calib = [folder_of(scenes((960, 540)), tmp_path / "frames")] if calibrated else []
    peak = peak_of_convert(large_model, tmp_path / "bundle", precision, *calib)
    size = large_model.stat().st_size / 1e6
    case = f"{precision.upper()} convert{' with --calib' * calibrated}, {size:.0f} MB in {large_model.stem}: memory"
    record(Row(case, peak, "MB", limit=limit_for(large_model)))


def test_a_small_model(record, tmp_path, data):
    model = data / "models/yolov8n.onnx"
    peak = peak_of_convert(model, tmp_path / "bundle", "fp16", data / "coco/calib")
    record(Row("FP16 convert with --calib, yolov8n: memory", peak, "MB", limit=limit_for(model)))


@pytest.mark.parametrize(("kind", "save"), [("folder", folder_of), ("video", video_of)])
def test_8k_frames(record, tmp_path, kind, save):
    peak = peak_of_convert(sample.MODEL, tmp_path / "bundle", "int8", save(scenes(_8K), tmp_path / "frames"))
    record(Row(f"INT8 convert, a {kind} of 8K frames: memory", peak, "MB", limit=1000))
