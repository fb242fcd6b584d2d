"""Whatever a recipe file holds, it is read or refused with one message."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from edgekit.compiler.preprocessing.recipe_settings import read_recipe
from edgekit.errors import InputError

LINES = """color = 'bgr'
mean = [1, 2, 3]
std = 58
fit = 'stretch'
pad = 0
size = [64, 32]
names = ['a', 'b']
anchors = [[1, 2]]
iou = 0.5
other_inputs = [{pad = 1}]
[head]
classes = 2
coding = 'ltrb'
bins = 1
[[head.levels]]
stride = 8
anchors = 2
box = {output = 'x', channel = 2}
scores = {output = 'x'}""".splitlines()
WHOLE = "\n".join(LINES).encode()
SCALARS = ["-1", "0", "9" * 23, "nan", "inf", "true", "''", "'.'", '"\\u0000"', "2020-01-01"]
VALUES = [*SCALARS, "[]", "[[]]", "[1, 'a']", "[[1], [1, 2]]", "[nan]", "{}", "{0 = 1}", "[{}]", "[{names = 1}]"]


def read(path, content):
    path.write_bytes(content)
    return read_recipe(path)


def test_any_value_under_any_key_is_read_or_refused(tmp_path):
    assert read(tmp_path / "recipe.toml", WHOLE).head.classes == 2
    for index, line in enumerate(LINES):
        for value in VALUES if "=" in line else ():
            lines = [*LINES[:index], f"{line.partition('=')[0]}= {value}", *LINES[index + 1 :]]
            with suppress(InputError):
                recipe = read(tmp_path / "recipe.toml", "\n".join(lines).encode())
                assert all(0 < std < float("inf") for std in recipe.std)
                assert all(isinstance(name, str) for name in recipe.names)


@settings(max_examples=100)
@given(st.integers(0, len(WHOLE)), st.integers(0, len(WHOLE)), st.binary(max_size=4))
def test_a_spliced_file_is_read_or_refused(tmp_path_factory, start, removed, inserted):
    with suppress(InputError):
        recipe = read(
            tmp_path_factory.getbasetemp() / "spliced.toml", WHOLE[:start] + inserted + WHOLE[start + removed :]
        )
        assert recipe.color in (None, "bgr")
