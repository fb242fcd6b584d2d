"""A tiny network with a known answer: it boxes the bright red, green and blue of a picture."""

import numpy as np
import onnx
from onnx import numpy_helper

from edgekit import graphs
from edgekit.bundle import (
    Bundle,
    DetectionOutput,
    GraphVariant,
    Head,
    Level,
    Manifest,
    ModelSpec,
    Recipe,
    Span,
    publishing,
    write_bundle,
)
from edgekit.compare.selftest import SELF_TEST_FILE
from edgekit.compiler.network import Network
from edgekit.compiler.selftest_builder import SelfTestBuilder

NAMES = ("red", "green", "blue")
SCORES = (0.9, 0.7, 0.5)


def locator(width=96, height=64, batch=1, free_batch=False, fit="letterbox"):
    size = "N" if free_batch else batch
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        locator (float[{size},3,{height},{width}] image) => (float[{size},3,4] boxes, float[{size},3,3] scores) {{
            centred = Sub(image, half)
            steep = Mul(centred, slope)
            bright = Clip(steep, zero, one)
            columns = ReduceMax<axes=[2], keepdims=0>(bright)
            rows = ReduceMax<axes=[3], keepdims=0>(bright)
            {_extent("columns")}
            {_extent("rows")}
            boxes = Concat<axis=2>(columns_start, rows_start, columns_end, rows_end)
            present = ReduceMax<axes=[2]>(rows)
            scores = Mul(present, diagonal)
        }}""")
    constants = {"half": 0.5, "slope": 1000, "zero": 0, "one": 1, "diagonal": np.diag(SCORES)[None]}
    for axis, count in (("columns", width), ("rows", height)):
        rising = np.arange(1, count + 1).reshape(1, 1, -1)
        constants |= {f"{axis}_rising": rising, f"{axis}_falling": rising[..., ::-1], f"{axis}_count": count}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.array(value, np.float32), name) for name, value in constants.items()
    )
    level = Level(3, 1, (1, 1), Span("boxes", channels_last=True), Span("scores", channels_last=True))
    head = Head("toy", 3, (level,), "xyxy", "none")
    return Network(
        graphs.from_proto(model),
        ModelSpec((Recipe("image", width, height, fit),), DetectionOutput(head, NAMES), batch=batch),
    )


def _extent(axis):
    return f"""
        {axis}_up = Mul({axis}, {axis}_rising)
        {axis}_end = ReduceMax<axes=[2]>({axis}_up)
        {axis}_down = Mul({axis}, {axis}_falling)
        {axis}_rest = ReduceMax<axes=[2]>({axis}_down)
        {axis}_start = Sub({axis}_count, {axis}_rest)"""


def picture(width, height, **boxes):
    """A black BGR frame with, say, red=(x1, y1, x2, y2)."""
    frame = np.zeros((height, width, 3), np.uint8)
    for name, (x1, y1, x2, y2) in boxes.items():
        frame[y1:y2, x1:x2, 2 - NAMES.index(name)] = 255
    return frame


SELF_TEST_FRAMES = [
    [picture(120, 90, red=(10, 20, 50, 70), blue=(60, 5, 110, 40))],
    [picture(60, 90, red=(30, 50, 55, 80), green=(5, 5, 40, 30))],
]


def toy_bundle(path, network=None, extra_graphs=(), samples=SELF_TEST_FRAMES):
    """`extra_graphs` are pairs of a Graph and its bytes, which a GPU tries first."""
    network = network or locator()
    self_test = SelfTestBuilder(network.spec, samples)
    files = {graph.file: content for graph, content in extra_graphs} | {"model.onnx": graphs.serialize(network.model)}
    self_test.add(list(files), "float", network)
    files[SELF_TEST_FILE] = self_test.build().to_bytes()
    variants = (*(graph for graph, _ in extra_graphs), GraphVariant("model.onnx", "fp32", cpu=True))
    with publishing(path) as draft:
        write_bundle(draft, Manifest(network.spec, variants, "0" * 64), files)
    return Bundle.open(path)
