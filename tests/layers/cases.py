"""Seeded inputs for every layer, at given or at drawn sizes."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from edgekit.layers import LAYERS
from edgekit.layers.attention_onnx import point_maps
from tests.layers.references import REFERENCES


@dataclass(frozen=True, repr=False)
class Case:
    name: str
    inputs: tuple
    attributes: dict

    def __repr__(self):
        return f"{self.name}-{'x'.join(map(str, self.inputs[0].shape))}"

    def typed(self, dtype):
        layer = LAYERS[self.name]
        types = [np.float32 if name in layer.float32 else dtype for name in layer.inputs]
        return replace(self, inputs=tuple(map(np.ndarray.astype, self.inputs, types)))

    def check(self, actual):
        """Within the rounding of the output's type, plus that of FP32 sums and positions."""
        expected = REFERENCES[self.name](*(x.astype(np.float64) for x in self.inputs), **self.attributes)
        assert (actual.shape, actual.dtype) == (expected.shape, self.inputs[0].dtype)
        rounding = np.finfo(actual.dtype)
        floor = 2e-5 * max(np.abs(expected).max(), 1e-3) + rounding.smallest_subnormal
        np.testing.assert_allclose(actual, expected, rtol=rounding.eps, atol=floor, equal_nan=False)


def _case(name, *inputs, **attributes):
    return Case(name, tuple(x.astype(np.float32) for x in inputs), attributes)


def dysample(batch, per_group, height, width, scale=2, groups=4, reach=1.5):
    noise = np.random.default_rng(0).normal
    x = noise(size=(batch, per_group * groups, height, width))
    offset = noise(scale=reach, size=(batch, 2 * groups * scale**2, height, width))
    return _case("DySample", x, offset, scale=scale, groups=groups)


def affine_sample(batch, channels, height, width, align_corners=0, padding_mode="zeros", reach=0.4):
    noise = np.random.default_rng(0).normal
    x, theta = noise(size=(batch, channels, height, width)), np.eye(2, 3) + noise(scale=reach, size=(batch, 2, 3))
    return _case("AffineSample", x, theta, align_corners=align_corners, padding_mode=padding_mode)


def attention(batch, queries, heads, channels, levels):
    """A level is (height, width, points)."""
    random, (heights, widths, points) = np.random.default_rng(0), zip(*levels, strict=True)
    value = random.normal(size=(batch, np.dot(heights, widths), heads, channels))
    weights = random.dirichlet(np.ones(sum(points)), size=(batch, queries, heads))
    locations = random.uniform(-0.1, 1.1, size=(*weights.shape, 2))
    return _case(
        "DeformableAttention", value, locations, weights, **point_maps([level[:2] for level in levels], points)
    )


def real_fft2(batch, channels, height, width, power=0.5):
    return _case("RealFft2", np.random.default_rng(0).normal(size=(batch, channels, height, width)), power=power)


def inverse_real_fft2(batch, channels, height, width, power=0.5):
    """Like a filtered spectrum, it lacks the symmetry of a real map's."""
    spectrum = np.random.default_rng(0).normal(size=(batch, 2 * channels, height, width // 2 + 1))
    return _case("InverseRealFft2", spectrum, power=power, odd_width=width % 2)


def _scan_inputs(u, delta, bc, states, decay, seed):
    random, rows = np.random.default_rng(seed), delta[1]
    a, b, c = -decay * random.uniform(0.5, 2, (rows, states)), random.normal(size=bc), random.normal(size=bc)
    return random.normal(size=u), random.random(delta), a, b, c, random.normal(size=rows), random.random(rows)


def scan(batch, per_group, length, states=4, groups=2, softplus=1, decay=0.1, seed=0):
    u, bc = (batch, per_group * groups, length), (batch, groups, states, length)
    return _case("SelectiveScan", *_scan_inputs(u, u, bc, states, decay, seed), softplus=softplus)


def scan_2d(batch, channels, height, width, states=4, decay=0.1):
    u, delta, bc = ((batch, planes, height, width) for planes in (channels, 4 * channels, 4 * states))
    return _case("SelectiveScan2d", *_scan_inputs(u, delta, bc, states, decay, 0))


_FEW, _SIDE, _FLAG = st.integers(1, 3), st.integers(1, 13), st.integers(0, 1)
_POWER, _DECAY = st.sampled_from([0.0, 0.5, 1.0]), st.sampled_from([0.001, 0.1, 50.0])
_LEVELS = st.lists(st.tuples(_SIDE, _SIDE, st.integers(1, 5)), min_size=1, max_size=4)

DRAWN = {
    "AffineSample": st.builds(affine_sample, _FEW, _SIDE, _SIDE, _SIDE, _FLAG, st.sampled_from(["zeros", "border"])),
    "DeformableAttention": st.builds(
        attention, _FEW, st.integers(1, 5), _FEW, st.sampled_from([1, 5, 8, 24, 37]), _LEVELS
    ),
    "DySample": st.builds(dysample, _FEW, _SIDE, _SIDE, _SIDE, _FEW, _FEW),
    "InverseRealFft2": st.builds(inverse_real_fft2, _FEW, _FEW, _SIDE, _SIDE, _POWER),
    "RealFft2": st.builds(real_fft2, _FEW, _FEW, _SIDE, _SIDE, _POWER),
    "SelectiveScan": st.builds(scan, _FEW, _FEW, st.integers(1, 300), _FEW, _FEW, _FLAG, _DECAY),
    "SelectiveScan2d": st.builds(scan_2d, _FEW, _FEW, _SIDE, _SIDE, _FEW, _DECAY),
}

# Between them these launch every kernel, and take every branch of the launchers.
EVERY_KERNEL = [
    dysample(3, 9, 12, 20),
    dysample(1, 3, 5, 7, scale=3, groups=2),
    affine_sample(2, 11, 9, 14),
    affine_sample(1, 3, 6, 7, 1, "border"),
    attention(2, 7, 3, 32, [(8, 9, 4), (4, 5, 4), (2, 3, 4)]),
    attention(1, 5, 2, 37, [(6, 5, 3)]),
    real_fft2(2, 3, 15, 23),
    real_fft2(1, 1, 48, 48, 0.0),
    real_fft2(2, 2, 5, 50),
    inverse_real_fft2(2, 3, 15, 23),
    inverse_real_fft2(1, 1, 48, 48, 1.0),
    inverse_real_fft2(2, 2, 5, 50),
    inverse_real_fft2(1, 1, 50, 7),
    scan(2, 2, 45, softplus=0),
    scan(1, 1, 4500, states=1, groups=1, decay=0.001),
    scan_2d(2, 2, 17, 23, states=3),
    scan_2d(1, 1, 65, 70, states=2, decay=0.001),
]
