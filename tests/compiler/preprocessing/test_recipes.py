"""What the user gives and what the file states."""

import numpy as np
import pytest

from edgekit.compiler.options import ConvertOptions
from edgekit.compiler.synthetic import generated_frame
from edgekit.errors import EdgekitError, InputError, ModelError
from edgekit.tasks.task import CallOptions
from tests.compiler.heads import toys
from tests.compiler.heads.real import analysed
from tests.compiler.heads.test_families import channels_first, raw_maps, raw_picodet
from tests.compiler.heads.toys import UNIT_RGB, assert_reads_like, decoded, exported, recognised
from tests.conftest import ROOT

RECIPES = ROOT / "engines/recipes"
IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@pytest.fixture(scope="module")
def plain():
    return exported(toys.distances(3, channels_first))


def with_metadata(model, **entries):
    copy = type(model)()
    copy.CopyFrom(model)
    toys.onnx.helper.set_model_props(copy, entries)
    return copy


def test_an_option_beats_the_file_which_beats_the_metadata(plain, tmp_path):
    (tmp_path / "classes.txt").write_text("a\nb\nc\n")
    text = "color = 'BGR'\r\nfit = 'stretch'\r\nnames = 'classes.txt'\r\niou = 0.4\r\n"
    (tmp_path / "recipe.toml").write_text(text, "utf-8-sig")
    model = with_metadata(plain, stride="32", names="{0: 'x', 1: 'y', 2: 'z'}")
    spec = recognised(model, tmp_path, recipe=tmp_path / "recipe.toml", fit="letterbox-top-left").network.spec
    assert (spec.recipes[0].color, spec.recipes[0].fit) == ("bgr", "letterbox-top-left")
    assert (spec.names, spec.head.iou) == (("a", "b", "c"), 0.4)
    assert (spec.origins["color"], spec.origins["std"]) == ("given", "read")


@pytest.mark.parametrize(
    ("mean", "std", "expected"),
    [
        ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), IMAGENET),
        (*IMAGENET, IMAGENET),
        (0, 1, ((0,) * 3, (1,) * 3)),
        (np.float32(0.5), [0.5], ((127.5,) * 3,) * 2),
    ],
)
def test_normalisation_is_in_pixels_or_in_fractions(mean, std, expected):
    settings = ConvertOptions(mean=mean, std=std).settings
    np.testing.assert_allclose(np.broadcast_to([settings.mean, settings.std], (2, 3)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"color": "yuv"}, "one of rgb, bgr, gray"),
        ({"color": "grey"}, "takes 3 channels"),
        ({"fit": "crop"}, "one of letterbox"),
        ({"std": 0}, "std"),
        ({"mean": float("nan")}, "mean"),
        ({"mean": (1, 2)}, "has 2 values"),
        ({"mean": (103.53, 116.28, 123.675), "std": (0.017429, 0.017507, 0.017125)}, "different units"),
        ({"mean": 0.5, "std": 255}, "different units"),
        ({"size": (0, 9)}, "size"),
        ({"names": ["a", "b"]}, "You gave 2 class names, but the model's head has 3"),
        ({"names": "absent.txt"}, "^Cannot read absent.txt.*Check the path.$"),
        ({"recipe": "absent.toml"}, "Cannot read absent.toml"),
    ],
)
def test_a_bad_option_is_named(options, message, plain, tmp_path):
    with pytest.raises(EdgekitError, match=message):
        recognised(plain, tmp_path, **options)


LEVEL = "[head]\nclasses = 3\ncoding = 'ltrb'\n[[head.levels]]\nbox = {output = 'x'}\nscores = {output = 'x'}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("colour = 'rgb'", "unknown field `colour`"),
        ("color = rgb", "line 1"),
        ("anchors = [[1, 2]]", "has its own or uses none"),
        (LEVEL, "either `stride` or `count`"),
        (LEVEL + "stride = 8", "the head reads 'x', but the network's outputs are"),
    ],
)
def test_a_bad_recipe_file_is_named(text, message, plain, tmp_path):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        recognised(plain, tmp_path, recipe=tmp_path / "recipe.toml")


def test_metadata_that_is_unreadable_is_told_and_never_run(plain, tmp_path):
    result = recognised(with_metadata(plain, names=f"open({str(tmp_path / 'ran')!r}, 'w')"), tmp_path)
    assert "'names' is ignored" in result.notes[0]
    assert result.network.spec.origins["names"] == "assumed"
    assert not (tmp_path / "ran").exists()


def test_metadata_of_another_model_is_refused(plain, tmp_path):
    with pytest.raises(ModelError, match="metadata has 1 class names, but the model's head has 3"):
        recognised(with_metadata(plain, names="{0: 'a'}"), tmp_path)
    with pytest.raises(ModelError, match="oriented boxes"):
        recognised(with_metadata(plain, task="obb"), tmp_path)


def test_a_standard_recipe_is_assumed_and_told(plain, tmp_path):
    result = recognised(plain, tmp_path)
    assert {result.network.spec.origins[key] for key in ("color", "mean", "std", "fit")} == {"assumed"}
    assert "color='rgb' mean=0 std=255 fit='letterbox'" in result.notes[0]


def test_a_family_with_no_standard_asks(tmp_path):
    with pytest.raises(ModelError, match=r"no one standard. Pass calib= .* color=, mean= and std="):
        recognised(exported(toys.distances(3, raw_picodet, bins=8)), tmp_path)


def test_given_anchors_replace_the_standard_ones(tmp_path):
    toy = toys.anchored(3, raw_maps, strides=(16, 32))
    (tmp_path / "recipe.toml").write_text(f"anchors = {[list(sizes) for sizes in toys.OWN_ANCHORS[:2]]}")
    network = recognised(exported(toy), tmp_path, recipe=tmp_path / "recipe.toml").network
    assert network.spec.origins["anchors"] == "given"
    assert_reads_like(network, toy)


def test_an_unknown_head_can_be_described(tmp_path):
    toy = toys.distances(3, raw_maps, bins=1)
    model = exported(toy)

    def described(strides):
        text = "[head]\nclasses = 3\ncoding = 'ltrb'\n"
        for stride, output in zip(strides, model.graph.output, strict=True):
            text += f"[[head.levels]]\nstride = {stride}\nbox.output = '{output.name}'\n"
            text += f"scores = {{ output = '{output.name}', channel = 4 }}\n"
        (tmp_path / "recipe.toml").write_text(text)
        return recognised(model, tmp_path, recipe=tmp_path / "recipe.toml").network

    assert_reads_like(described(toys.STRIDES), toy)
    with pytest.raises(InputError, match="cover 96 of the 384 cells"):
        described((16, 16, 32))


def test_a_decode_function_takes_the_place_of_a_head(plain, tmp_path):
    def decode(outputs):
        (table,) = outputs.values()
        return np.concatenate([table[:2] - table[2:4] / 2, table[:2] + table[2:4] / 2]).T, table[4:].T

    own, known = (recognised(plain, tmp_path, decode=function, **UNIT_RGB).network for function in (decode, None))
    assert (own.spec.head, len(own.spec.names)) == (None, 3)
    found = [
        network.detect([generated_frame(0, 300, 200)], CallOptions(conf=0.01, max_det=5)) for network in (own, known)
    ]
    assert len(found[0]) == 5
    np.testing.assert_allclose(found[0].xyxy, found[1].xyxy, atol=0.01)
    with pytest.raises(InputError, match=r"gave dict. Return \(N, 4\) corners"):
        recognised(plain, tmp_path, decode=lambda outputs: outputs)


def test_the_shipped_recipes_leave_nothing_about_the_input_assumed(data):
    models = {"picodet": "picodet-s-320", "yolov5-raw": "yolov5n-raw", "yolox-416": "yolox-nano"}
    assert {path.stem for path in RECIPES.glob("*.toml")} == set(models)
    for recipe, model in models.items():
        path = data / f"models/{model}.onnx"
        network = analysed(path, recipe=RECIPES / f"{recipe}.toml").network
        assert {network.spec.origins.get(key, "given") for key in ("color", "std", "fit", "anchors")} == {"given"}
        given = {"mean": IMAGENET[0], "std": IMAGENET[1], "color": "rgb"} if recipe == "picodet" else {}
        other = analysed(path, **given)
        images = [generated_frame(0, 300, 200)]
        for ours, theirs in zip(decoded(network, images), decoded(other.network, images), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3)
