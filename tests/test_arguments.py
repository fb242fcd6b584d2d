import pytest

from edgekit.arguments import class_ids, parse_classes, parse_size
from edgekit.errors import InputError, command_line_spelling


@pytest.mark.parametrize("size", ["640x384", " 640 X 384 ", "640\u00d7384", "640,384", "640*384", (640, 384)])
def test_a_size_is_read_as_people_write_it(size):
    assert parse_size("frame", size) == parse_size("size", size, square=True) == (640, 384)


@pytest.mark.parametrize("side", ["640", 640])
def test_one_side_is_a_square_but_never_a_cameras_frame(side):
    assert parse_size("size", side, square=True) == (640, 640)
    with pytest.raises(InputError, match="such as 1920x1080"):
        parse_size("frame", side)


def test_classes_are_names_before_they_are_ids():
    names = ("1", "car", "bolt, large")
    assert class_ids(parse_classes(" car, 1, 2,", names), names) == (1, 0, 2)
    assert class_ids(parse_classes("bolt, large", names), names) == (2,)
    with pytest.raises(InputError, match="such as 'car'"):
        class_ids(parse_classes("Car", names), names)


def test_an_empty_list_of_classes_is_refused_in_the_callers_terms():
    with pytest.raises(InputError, match=r"^classes= names no class"):
        parse_classes(",", ["car"])
    with command_line_spelling(), pytest.raises(InputError, match=r"^--classes names no class"):
        parse_classes(",", ["car"])
