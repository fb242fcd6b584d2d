"""Small dense and tensor networks with known answers."""

import cv2
import numpy as np
import onnx
from onnx import numpy_helper

from edgekit import graphs
from edgekit.bundle import (
    DenseOutput,
    GraphVariant,
    ImageOutput,
    Manifest,
    Map,
    ModelSpec,
    Recipe,
    TensorInput,
    TensorOutput,
    publishing,
    write_bundle,
)
from edgekit.bundle.reader import Bundle
from edgekit.compare.selftest import SELF_TEST_FILE
from edgekit.compiler.network import Network
from edgekit.compiler.selftest_builder import SelfTestBuilder


def graph(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> toy {text}')
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    model.graph.initializer.extend(
        numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array, name)
        for name, array in arrays.items()
    )
    return model


def saved(model, path):
    onnx.save(model, path)
    return path


def bundle_of(network, path):
    self_test = SelfTestBuilder.for_network(network)
    self_test.add(["model.onnx"], "float", network)
    files = {"model.onnx": graphs.serialize(network.model), SELF_TEST_FILE: self_test.build().to_bytes()}
    with publishing(path) as draft:
        write_bundle(
            draft, Manifest(network.spec, (GraphVariant("model.onnx", "fp32", 0.0, cpu=True),), "0" * 64), files
        )
    return Bundle.open(path)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def colours(scaling=None):
    """Each pixel's strongest colour, whether it has much red, and its blue from 0 to 1."""
    model = graph(
        """(float[N,3,32,48] image) => (float[N,3,32,48] colour, float[N,1,32,48] red, float[N,1,32,48] depth) {
            colour = Identity(image)
            red = Conv(image, steep_red, less_half)
            depth = Conv(image, blue)
        }""",
        steep_red=np.reshape([20.0, 0, 0], (1, 3, 1, 1)),
        less_half=[-10.0],
        blue=np.reshape([0, 0, 1.0], (1, 3, 1, 1)),
    )
    maps = Map("colour", "classes", 3, 32, 48), Map("red", "mask", 1, 32, 48, logits=True)
    maps += (Map("depth", "values", 1, 32, 48),)
    spec = ModelSpec((Recipe("image", 48, 32),), DenseOutput(maps, ("red", "green", "blue")), batch=2, scaling=scaling)
    return Network(graphs.from_proto(model), spec)


def brightener(gain=4.0):
    model = graph("(float[1,3,64,96] image) => (float[1,3,64,96] bright) { bright = Mul(image, gain) }", gain=gain)
    image = Map("bright", "image", 3, 64, 96, gain=(255,) * 3, bias=(0,) * 3, rgb=True)
    return Network(graphs.from_proto(model), ModelSpec((Recipe("image", 96, 64),), ImageOutput((image,))))


def policy():
    """action = state * steps, with a float and an integer input, and the steps doubled."""
    model = graph("""(float[N,4] state, int64[N,1] steps) => (float[N,4] action, int64[N,1] twice) {
        scale = Cast<to=1>(steps)
        action = Mul(state, scale)
        twice = Add(steps, steps)
    }""")
    inputs = TensorInput("state", (4,), "float32"), TensorInput("steps", (1,), "int64")
    return Network(graphs.from_proto(model), ModelSpec(inputs, TensorOutput(), batch=2))


def spot_finder(size=48):
    """Logits that are positive where a pixel is much brighter than its surroundings."""
    contrast = np.zeros((8, 1, 7, 7)) - 1 / 49
    contrast[:, 0, 3, 3] += 1
    contrast *= np.linspace(0.5, 2, 8).reshape(-1, 1, 1, 1)
    return graph(
        f"""(float[1,1,{size},{size}] image) => (float[1,1,{size},{size}] logits) {{
            padded = Pad<mode="edge">(image, border)
            contrasts = Conv(padded, contrast)
            bright = Relu(contrasts)
            mixed = Conv(bright, mix)
            active = Relu(mixed)
            logits = Conv(active, weigh, level)
        }}""",
        border=np.array([0, 0, 3, 3] * 2),
        contrast=contrast,
        mix=np.eye(8).reshape(8, 8, 1, 1),
        weigh=np.full((1, 8, 1, 1), 8.0),
        level=[-12.0],
    )


def night_sky(seed, size=48):
    """16-bit counts from about 7000 to 7800 with two warm spots, and their mask."""
    random = np.random.default_rng(seed)
    counts = 7200 + 100 * cv2.resize(random.uniform(-1, 1, (3, 3)), (size, size)) + random.normal(0, 4, (size, size))
    mask = np.zeros((size, size), bool)
    for left in (5, size // 2 + 4):
        x, y = left + random.integers(size // 4), random.integers(5, size - 8)
        mask[y : y + 2, x : x + 3] = True
    return (counts + 450 * mask).astype(np.uint16), mask
