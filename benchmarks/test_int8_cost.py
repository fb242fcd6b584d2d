"""What an INT8 conversion costs: it has to fit an Orin Nano."""

import sys

import cv2
import numpy as np

from benchmarks.harness import Row
from benchmarks.memory import limit_for, peak_megabytes
from edgekit.bundle import Bundle
from edgekit.media.images import find_images, read_image

_ON_TWO_CORES = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import edgekit
edgekit.convert(sys.argv[1], sys.argv[2], "int8", sys.argv[3], build=False)
"""


def convert(model, output, frames):
    return peak_megabytes([sys.executable, "-c", _ON_TWO_CORES, model, output, frames])


def test_time_and_memory(benchmark, record, data, tmp_path):
    model, frames, more = data / "models/yolov8n.onnx", data / "coco/calib", tmp_path / "more"
    more.mkdir()
    for file in find_images(frames):
        image = read_image(file)
        for copy in range(10):
            cv2.imwrite(str(more / f"{copy}-{file.name}"), np.roll(image, 16 * copy, axis=1))
    memory = benchmark.pedantic(convert, (model, tmp_path / "first", frames))
    memory_for_more = convert(model, tmp_path / "second", more)
    convert(model, tmp_path / "again", frames)
    assert Bundle.open(tmp_path / "first").manifest == Bundle.open(tmp_path / "again").manifest
    record(
        Row("INT8 convert, yolov8n, 128 images: time", benchmark.stats["max"], "s", limit=240),
        Row("INT8 convert, yolov8n, 128 images: memory", memory, "MB", limit=limit_for(model)),
        Row("INT8 convert, yolov8n, 1,280 images: memory", memory_for_more, "MB", limit=1.1 * memory),
    )
