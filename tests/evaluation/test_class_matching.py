import json
from pathlib import Path

import pytest

from edgekit.errors import InputError
from edgekit.evaluation import Dataset, LabelledImage, Labels, match_classes


def labelled(names, used=None):
    used = list(names if used is None else used)
    return Dataset([LabelledImage(Path(), (0, 0), Labels.of([[0, 0, 1, 1]] * len(used), used))], names)


def unnamed(count):
    return tuple(map(str, range(count)))


@pytest.mark.parametrize(
    ("model", "labels", "expected"),
    [
        (("dog", "cat"), {3: "cat", 7: "dog"}, {0: 7, 1: 3}),
        (("Traffic_Light", "motorbike"), {1: "motorcycle", 2: "traffic light"}, {0: 2, 1: 1}),
        (("sofa", "couch"), {1: "couch", 2: "sofa"}, {0: 2, 1: 1}),
        (("N/A", "cat", "N/A"), {5: "cat"}, {1: 5}),
        (unnamed(2), {4: "nut", 2: "bolt"}, {0: 2, 1: 4}),
        (unnamed(2), {0: "1", 1: "0"}, {0: 1, 1: 0}),
        (unnamed(1), {3: "car"}, {0: 3}),
        (unnamed(80), {0: "toothbrush", 1: "Person"}, {79: 0, 0: 1}),
        (("LABEL_0", "LABEL_1"), {1: "nut", 2: "bolt"}, {0: 1, 1: 2}),
    ],
)
def test_classes_are_matched(model, labels, expected):
    assert match_classes(model, labelled(labels)) == expected


def test_coco_layouts_agree_with_cocos_own_file(data, caplog):
    categories = {one["id"]: one["name"] for one in json.loads((data / "coco/val.json").read_text())["categories"]}
    dataset = labelled(categories)
    assert match_classes(unnamed(80), dataset) == dict(enumerate(sorted(categories)))
    assert match_classes(unnamed(91), dataset) == {i: i for i in categories}
    assert match_classes(unnamed(90), dataset) == {i - 1: i for i in categories}
    assert match_classes(unnamed(1), dataset) == {0: 1}
    assert caplog.text.count("has no class names") == 4


def test_a_parent_category_with_no_objects_is_no_rival():
    assert match_classes(("nut",), labelled({0: "nut", 1: "nut"}, used=[1])) == {0: 1}


def test_labelled_classes_that_the_model_lacks_are_named(caplog):
    assert match_classes(("cat",), labelled({0: "cat", 1: "dog"})) == {0: 0}
    assert "does not have: dog" in caplog.text


@pytest.mark.parametrize(
    ("model", "dataset", "cause"),
    [
        (("cat",), labelled({0: "dog"}), "share no name"),
        (("Cat", "CAT"), labelled({0: "cat"}), "cannot be paired"),
        (("cat",), labelled({0: "cat", 1: "cat"}), "cannot be paired"),
        (unnamed(3), labelled({0: "nut", 1: "bolt"}), "3 classes with no names"),
        (unnamed(80), labelled({0: "nut", 1: "person"}), "80 classes with no names"),
        (("cat",), labelled(None, used=[1]), "use class 1"),
        (("cat",), labelled({0: "cat"}, used=[]), "no object"),
    ],
)
def test_an_unclear_match_is_refused(model, dataset, cause):
    with pytest.raises(InputError, match=cause):
        match_classes(model, dataset)
