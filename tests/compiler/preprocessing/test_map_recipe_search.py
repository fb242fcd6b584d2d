"""A segmenter's recipe is measured where the frames tell, and stays assumed where they do not."""

import onnx
import pytest

from edgekit.compiler.analysers import ANALYSERS
from edgekit.compiler.importer import read_source
from edgekit.compiler.options import ConvertOptions
from edgekit.errors import ModelError
from edgekit.media.images import find_images, read_image
from tests.compiler.heads.real import change_weights, first_conv
from tests.support.task_toys import night_sky, saved, spot_finder


def segmenter(path, frames, **given):
    analyser, options = ANALYSERS["segment"], ConvertOptions(task="segment", **given)
    return analyser.analyse(read_source(path, None, analyser.rules), frames, options, options.progress)


def frames_in(folder, count=None):
    return [[read_image(path)] for path in find_images(folder)[:count]]


def test_a_normalisation_that_is_not_the_default_is_found(data):
    result = segmenter(data / "thermal/lw-irstnet.onnx", frames_in(data / "thermal/images"))
    (recipe,) = result.network.spec.recipes
    assert (recipe.mean[0], recipe.std[0]) == (123.675, 58.395)
    assert result.network.spec.origins["color"] == "assumed"  # the frames are grey
    assert not any("agree poorly" in note for note in result.notes)


def test_a_recipe_that_is_no_common_one_stays_assumed_and_is_doubted(data):
    folder = data / "papers/camvid"
    result = segmenter(folder / "espnet.onnx", frames_in(folder / "images"))
    assert {result.network.spec.origins[key] for key in ("color", "mean", "std")} == {"assumed"}
    assert "agree poorly" in result.notes[0]


def test_the_colour_order_is_measured_under_a_given_normalisation(data):
    folder, given = data / "papers/camvid", {"mean": (109.8, 107.8, 104.4), "std": (18408, 18562, 17852)}
    result = segmenter(folder / "espnet.onnx", frames_in(folder / "images"), **given)
    assert (result.network.spec.recipes[0].color, result.network.spec.origins["color"]) == ("bgr", "measured")


def test_a_model_that_is_blind_by_default_is_a_question(tmp_path):
    frames = [[((night_sky(seed)[0] - 7000) / 4).astype("uint8")] for seed in range(6)]
    assert segmenter(saved(spot_finder(), tmp_path / "unit.onnx"), frames).network.spec.recipes[0].std == (255,)
    model = onnx.load(tmp_path / "unit.onnx")
    change_weights(model, first_conv(model), lambda weights: weights / 255)
    with pytest.raises(ModelError, match=r"nothing .* with `mean=0 std=255`, and something with `mean=\d+ std=1`"):
        segmenter(saved(model, tmp_path / "plain.onnx"), frames)
