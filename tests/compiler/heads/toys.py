"""Small detectors with random weights, written as various exporters do. Each also decodes itself in PyTorch."""

import io
import warnings

import numpy as np
import onnx
import pytest

from edgekit.compiler.synthetic import generated_frame
from edgekit.runtime.preprocess import feed_of
from edgekit.tasks.detection.decode import level_boxes, level_scores
from tests.compiler.heads.real import analysed

torch = pytest.importorskip("torch")
nn = torch.nn

WIDTH, HEIGHT = 192, 128
STRIDES = (8, 16, 32)
STANDARD_ANCHORS = ((10, 13, 16, 30, 33, 23), (30, 61, 62, 45, 59, 119), (116, 90, 156, 198, 373, 326))
OWN_ANCHORS = ((5, 6, 9.5, 7, 12, 15), (21, 14, 18, 33, 40, 28), (50, 70, 90, 44, 101, 99))
UNIT_RGB = {"color": "rgb", "mean": 0, "std": 255}


def corners(centre, size):
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def centred(xyxy):
    return torch.cat([(xyxy[..., :2] + xyxy[..., 2:]) / 2, xyxy[..., 2:] - xyxy[..., :2]], -1)


def rows(feature_map):
    return feature_map.flatten(2).transpose(1, 2)


def cells(feature_map):
    y, x = torch.meshgrid(torch.arange(feature_map.shape[2]), torch.arange(feature_map.shape[3]), indexing="ij")
    return torch.stack([x, y], -1).reshape(-1, 2).float()


class Toy(nn.Module):
    """`biases` has a list a branch, with an entry a channel. `ending` makes the outputs from the toy and its maps."""

    def __init__(self, biases, decode, ending, strides=STRIDES, channels=3):
        super().__init__()
        torch.manual_seed(0)
        self.decode_level, self.ending, self.strides = decode, ending, strides
        self.stems = nn.ModuleList(nn.Conv2d(channels, 8, stride, stride) for stride in strides)
        self.branches = nn.ModuleList(nn.ModuleList(nn.Conv2d(8, len(bias), 1) for bias in biases) for _ in strides)
        for level in self.branches:
            for branch, bias in zip(level, biases, strict=True):
                branch.bias.data = torch.tensor(bias, dtype=torch.float32)

    def maps(self, x):
        levels = zip(self.stems, self.branches, strict=True)
        return [[branch(stem(x).tanh()) for branch in branches] for stem, branches in levels]

    def decode(self, maps):
        """Corners, class scores, and whatever else the family has, each as [batch, boxes, channels]."""
        levels = [self.decode_level(at, self.strides[at], *level) for at, level in enumerate(maps)]
        return [torch.cat(part, 1) for part in zip(*levels, strict=True)]

    def truth(self, x):
        xyxy, scores, *objectness = self.decode(self.maps(x))
        return xyxy, scores * objectness[0] if objectness else scores

    def forward(self, x):
        return self.ending(self, self.maps(x))


def distances(classes, ending, bins=16, offset=0.5, extra=0, **options):
    def decode(at, stride, box, scores, *_):
        ltrb = rows(box)
        if bins > 1:
            ltrb = ltrb.reshape(ltrb.shape[0], -1, 4, bins).softmax(-1) @ torch.arange(bins).float()
        centre = cells(box) + offset
        return torch.cat([centre - ltrb[..., :2], centre + ltrb[..., 2:]], -1) * stride, rows(scores).sigmoid()

    return Toy([[2] * 4 * bins, [-4] * classes, *[[0] * extra] * bool(extra)], decode, ending, **options)


def anchored(classes, ending, anchors=OWN_ANCHORS, darknet=False, **options):
    def decode(at, stride, raw):
        table = raw.reshape(raw.shape[0], 3, 5 + classes, -1).transpose(2, 3)
        anchor, squashed = torch.tensor(anchors[at]).float().reshape(3, 1, 2), table.sigmoid()
        shift = squashed[..., :2] if darknet else 2 * squashed[..., :2] - 0.5
        size = table[..., 2:4].exp() if darknet else (2 * squashed[..., 2:4]) ** 2
        parts = corners((cells(raw) + shift) * stride, size * anchor), squashed[..., 5:], squashed[..., 4:5]
        return [part.flatten(1, 2) for part in parts]

    return Toy([([0] * 4 + [-4] * (1 + classes)) * 3], decode, ending, **options)


def yolox(classes, ending):
    def decode(at, stride, box, objectness, scores):
        xyxy = corners((cells(box) + rows(box)[..., :2]) * stride, rows(box)[..., 2:].exp() * stride)
        return xyxy, rows(scores).sigmoid(), rows(objectness).sigmoid()

    return Toy([[0.5] * 4, [-4], [-1] * classes], decode, ending)


def priors(classes, ending):
    """Two boxes a cell, and a softmax whose first channel is the background."""

    def decode(at, stride, box, scores):
        offsets = rows(box).reshape(box.shape[0], -1, 4)
        centre = (cells(box).repeat_interleave(2, 0) + 0.5 + 0.3 * offsets[..., :2]) * stride
        xyxy = corners(centre, 3 * stride * (0.2 * offsets[..., 2:]).exp())
        return xyxy, rows(scores).reshape(box.shape[0], -1, classes + 1).softmax(-1)

    toy = Toy([[0] * 8, ([4] + [0] * classes) * 2], decode, ending)
    toy.truth = lambda x: (toy.decode(toy.maps(x))[0], toy.decode(toy.maps(x))[1][..., 1:])
    return toy


class Queries(nn.Module):
    def __init__(self, classes, ending, softmax=False, queries=24):
        super().__init__()
        torch.manual_seed(0)
        self.ending, self.softmax = ending, softmax
        self.stem, self.queries = nn.Conv2d(3, 8, 32, 32), nn.Parameter(2 * torch.randn(queries, 8))
        self.box, self.scores = nn.Linear(8, 4), nn.Linear(8, classes + softmax)
        self.scores.bias.data = torch.tensor([0.0] * classes + [6.0] if softmax else [-4.0] * classes)

    def raw(self, x):
        hidden = self.queries + self.stem(x).mean((2, 3))[:, None]
        return self.scores(hidden), self.box(hidden).sigmoid()

    def truth(self, x):
        logits, boxes = self.raw(x)
        xyxy = corners(boxes[..., :2], boxes[..., 2:]) * torch.tensor([WIDTH, HEIGHT] * 2)
        return xyxy, logits.softmax(-1)[..., :-1] if self.softmax else logits.sigmoid()

    def forward(self, x, *size):
        return self.ending(*self.raw(x), *size)


class Suppress(torch.autograd.Function):
    """Exports as the NonMaxSuppression operator, with an IoU of 0.45."""

    @staticmethod
    def forward(context, boxes, scores, threshold=0.25):
        return torch.zeros(3, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, boxes, scores, threshold=0.25):
        limits = (graph.op("Constant", value_t=torch.tensor([value])) for value in (100, 0.45, threshold))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def exported(toy, *more_inputs, example=None, opset=17, free=(), **metadata):
    """`free` lists the image's free axes."""
    file = io.BytesIO()
    axes = {"images": {axis: f"axis{axis}" for axis in free}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = (torch.rand(1, 3, HEIGHT, WIDTH) if example is None else example, *more_inputs)
        torch.onnx.export(
            toy, inputs, file, dynamo=False, opset_version=opset, input_names=["images"], dynamic_axes=axes
        )
    model = onnx.load_model_from_string(file.getvalue())
    onnx.helper.set_model_props(model, metadata)
    return model


def recognised(model, folder, samples=(), **overrides):
    onnx.save(model, folder / "model.onnx")
    return analysed(folder / "model.onnx", samples, **overrides)


def decoded(network, images):
    """Every box and its scores, as the network's head reads them."""
    outputs, head = network.run(images), network.spec.head
    boxes = [level_boxes(outputs, head, level, np.arange(level.cells)) for level in head.levels]
    scores = [level_scores(outputs, head, level, np.arange(level.cells)) for level in head.levels]
    return np.concatenate(boxes), np.concatenate(scores)


def assert_reads_like(network, toy):
    images = [generated_frame(7, 300, 200)] * len(network.spec.recipes)
    with torch.no_grad():
        boxes, scores = toy.truth(*map(torch.from_numpy, feed_of(images, network.spec.recipes).values()))
    actual_boxes, actual_scores = decoded(network, images)
    np.testing.assert_allclose(actual_boxes, boxes[0], atol=0.02, rtol=1e-3)
    np.testing.assert_allclose(actual_scores, scores[0], atol=1e-4)
