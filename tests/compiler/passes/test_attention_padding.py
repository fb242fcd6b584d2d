"""A fitted network's attention still weighs the padding that was removed, or the network is not fitted."""

import numpy as np
import onnx
import pytest

import edgekit
from edgekit.compare.output_summary import rms
from edgekit.compiler.passes import frame
from edgekit.compiler.passes.shapes import check_independent, free_batch
from edgekit.compiler.synthetic import generated_frame
from edgekit.errors import ModelError
from tests.compiler.heads import toys
from tests.compiler.heads.test_families import channels_first
from tests.support.nets import FRAMES, detector

START = """
    values = Reshape(x, by_head)
    queries = Transpose<perm=[0, 1, 3, 2]>(values)
    products = MatMul(queries, values)
    logits = Mul(products, scale)
    attention = Softmax(logits)
"""
ENDINGS = {
    "transposed": "swapped = Transpose<perm=[0, 1, 3, 2]>(attention)\n mixed = MatMul(values, swapped)",
    "plain": "rows = MatMul(attention, queries)\n mixed = Transpose<perm=[0, 1, 3, 2]>(rows)",
}


def with_attention(ending, start=START):
    body = f"{start}\n {ending}\n back = Reshape(mixed, grid)\n y = Add(x, back)"
    return detector(body, size=(128, 128), by_head=[1, 2, 4, 256], grid=[1, 8, 16, 16], scale=0.5)


@pytest.mark.parametrize("size", [(128, 64), (64, 128)])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_fitted_network_computes_what_the_square_one_does_on_a_padded_frame(ending, size):
    """The toy's cells do not overlap, so its padding is the same beside any picture."""
    square, picture = with_attention(ENDINGS[ending]), [generated_frame(9, *size)]
    cells = np.s_[:, 4:12] if size[0] > size[1] else np.s_[:, :, 4:12]
    expected = square.run(picture)["scores"][cells]
    fitted, only_resized = frame.fit_frame(square, size), frame.resize(square, size)
    assert (
        rms(expected, fitted.run(picture)["scores"]) < 1e-5 < 1e-3 < rms(expected, only_resized.run(picture)["scores"])
    )
    frame.check_fitted(square, fitted, [])
    check_independent(free_batch(fitted, 3), FRAMES)


def test_another_softmax_over_the_image_is_refused_and_one_over_channels_is_not():
    over_cells, over_channels = (f"values = Reshape(x, by_head)\n mixed = Softmax<axis={at}>(values)" for at in (3, 2))
    assert frame.fit_frame(with_attention("", over_channels), (128, 64)).spec.frame
    with pytest.raises(ModelError, match="weighs the whole image"):
        frame.fit_frame(with_attention("", over_cells), (128, 64))


class Attention(toys.nn.Module):
    def forward(self, x):
        values = x.flatten(2)
        return (values @ (values.transpose(1, 2) @ values * 0.5).softmax(-1).transpose(1, 2)).view_as(x)


@pytest.mark.usefixtures("simplifier_in_process")
def test_an_export_of_any_size_keeps_the_padding_too(tmp_path):
    toy = toys.distances(3, channels_first)
    toy.stems[2] = toys.nn.Sequential(toy.stems[2], Attention())
    onnx.save(toys.exported(toy, free=[2, 3]), tmp_path / "model.onnx")
    options = {"size": 192, "frame": (192, 128), "build": False, **toys.UNIT_RGB}
    bundle = edgekit.convert(tmp_path / "model.onnx", tmp_path / "b", "fp32", **options)
    assert (bundle.manifest.spec.frame, bundle.manifest.report["dropped"]) == ((192, 128), {})
    assert [node.op_type for node in onnx.load_from_string(bundle.read("model.onnx")).graph.node].count("Pad") == 2
