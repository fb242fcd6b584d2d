"""Preprocessing inside a graph is found by its numbers, however it is written, and outranks metadata."""

import pytest

from edgekit.compiler.analysers import ANALYSERS
from edgekit.compiler.importer import read_source
from edgekit.errors import ModelError
from tests.compiler.heads.test_export_styles import Wrapped
from tests.compiler.heads.toys import HEIGHT, WIDTH, assert_reads_like, exported, nn, recognised, torch
from tests.support.task_toys import saved

ULTRALYTICS = {"stride": "32", "names": "['a', 'b', 'c']"}
MEAN, STD = (torch.tensor(values).reshape(3, 1, 1) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


def focus(x):
    return nn.functional.interpolate(torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2]], 1), scale_factor=2)


def resized(x):
    return nn.functional.interpolate(x, (HEIGHT, WIDTH), mode="bilinear")


@pytest.mark.parametrize(
    ("prepare", "channels", "color", "std"),
    [
        (lambda x: x[:, [2, 1, 0]] / 255, 3, "bgr", 1),
        (lambda x: torch.cat(x.split(1, 1)[::-1], 1) * 0.0625 * 0.0627, 3, "bgr", 1),
        (lambda x: focus(x.flip(1)) / 255, 6, "bgr", 1),
        (lambda x: x.flip(1).flip(1), 3, "rgb", 255),
        (lambda x: x.flip(1), 3, "bgr", 255),
        (lambda x: nn.functional.pad(x, (0, 1, 0, 1)) / 127.5 - 1, 3, "rgb", 1),
        (lambda x: (x - MEAN) / STD, 3, "rgb", 255),
        (lambda x: (x / 255 - MEAN) / STD, 3, "rgb", 1),
        (lambda x: (x / 255).mean(1, keepdim=True), 1, "rgb", 1),
    ],
)
def test_the_graph_outranks_its_exporters_recipe(prepare, channels, color, std, tmp_path):
    spec = recognised(exported(Wrapped(prepare, channels), **ULTRALYTICS), tmp_path).network.spec
    assert (spec.recipes[0].color, spec.recipes[0].mean, spec.recipes[0].std) == (color, (0,) * 3, (std,) * 3)
    assert {spec.origins[key] for key in ("color", "mean", "std")} == {"read"}


def test_arithmetic_that_is_not_linear_is_not_read(tmp_path):
    spec = recognised(exported(Wrapped(lambda x: (x * x) / 255)), tmp_path).network.spec
    assert spec.origins["std"] == "assumed"


@pytest.mark.parametrize(
    ("stated_std", "expected"), [(255, ("bgr", "read", (1, 1, 1))), (1, ("bgr", "assumed", (1, 1, 1)))]
)
def test_a_stated_colour_is_read_through_a_swap_only_if_it_describes_the_layers(stated_std, expected, tmp_path):
    stated = {"edgekit.recipe": f'{{"color": "rgb", "mean": [0], "std": [{stated_std}]}}'}
    spec = recognised(exported(Wrapped(lambda x: x.flip(1) / 255), **stated), tmp_path).network.spec
    assert (spec.recipes[0].color, spec.origins["color"], spec.recipes[0].std) == expected


@pytest.mark.parametrize("prepare", [resized, lambda x: resized(x.flip(1) / 255)])
def test_a_graph_that_resizes_is_fed_at_that_size(prepare, tmp_path):
    toy = Wrapped(prepare)
    model = exported(toy, free=[2, 3], imgsz="[640, 640]", **ULTRALYTICS)
    network = recognised(model, tmp_path).network
    (recipe,) = network.spec.recipes
    assert (recipe.width, recipe.height, recipe.fit) == (WIDTH, HEIGHT, "stretch")
    assert network.spec.origins["size"] == network.spec.origins["fit"] == "read"
    assert_reads_like(network, toy)
    with pytest.raises(ModelError, match="resizes every image to 192x128 itself"):
        recognised(model, tmp_path, size=(640, 640))


class WithThumbnail(nn.Module):
    """A small copy of the image predicts a gain for each colour, which is applied at full size."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return x * self.gains(resized(x)).mean((2, 3), keepdim=True)


def test_a_branch_that_resizes_leaves_the_size_free(tmp_path):
    assert read_source(saved(exported(WithThumbnail(), free=[2, 3]), tmp_path / "model.onnx")).resizable


@pytest.mark.parametrize("task", ["segment", "enhance"])
def test_only_a_detector_is_fed_at_the_size_that_it_resizes_to(task, tmp_path):
    path = saved(exported(Wrapped(resized), free=[2, 3]), tmp_path / "model.onnx")
    assert (read_source(path).resizable, read_source(path, None, ANALYSERS[task].rules).resizable) == (False, True)


def test_resizing_by_a_factor_leaves_the_size_free(tmp_path):
    model = exported(Wrapped(lambda x: nn.functional.interpolate(x, scale_factor=0.5)), free=[2, 3])
    assert read_source(saved(model, tmp_path / "model.onnx")).resizable


@pytest.mark.parametrize(("top", "fit"), [(0, "letterbox-top-left"), (16, "letterbox")])
def test_padding_to_a_fixed_size_is_a_letterbox(top, fit, tmp_path):
    def padded(x):
        small = nn.functional.interpolate(x, scale_factor=0.125)
        return nn.functional.pad(small, (0, WIDTH - small.shape[3], top, HEIGHT - top - small.shape[2]))

    (image,) = read_source(saved(exported(Wrapped(padded), free=[2, 3]), tmp_path / "model.onnx")).inputs
    assert (image.width, image.height, image.preprocessing.fit) == (WIDTH, HEIGHT, fit)
