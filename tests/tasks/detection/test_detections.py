import json
import pickle

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from edgekit import Detections
from edgekit.errors import InputError
from edgekit.tasks.detection.masks import Masks

NAMES = ("person", "car", "bus")


def detections(*class_ids):
    """Each row's box and mask tell its number."""
    rows = np.arange(len(class_ids))
    found = Detections(np.float32(rows[:, None] + [0, 0, 1, 1]), np.float32(1 / (1 + rows)), np.int64(class_ids), NAMES)
    found.compact_mask = Masks.of(np.eye(len(rows), dtype=bool)[:, None])
    return found


@given(st.lists(st.integers(0, 2), max_size=6), st.sampled_from([*NAMES, "tram"]))
def test_a_name_selects_its_class(class_ids, name):
    found, rows = detections(*class_ids), [row for row, one in enumerate(class_ids) if NAMES[one] == name]
    assert found[found.labels == name].xyxy[:, 0].tolist() == rows
    assert found[name == found.labels].labels == found.labels[found.labels == name] == [name] * len(rows)
    assert found[found.labels != name].labels == [NAMES[one] for one in class_ids if NAMES[one] != name]
    assert len(found[(found.labels == name) & (found.confidence > 0)]) == len(rows)
    assert found[1:][found.labels[1:] == name].xyxy[:, 0].tolist() == [row for row in rows if row]


def test_labels_still_serve_as_a_list():
    labels, plain = detections(1, 0, 1).labels, ["car", "person", "car"]
    assert (labels == plain, plain == labels, labels != plain, labels == plain[:2]) == (True, True, False, False)
    assert (str(labels), json.dumps(labels), ", ".join(labels)) == (str(plain), json.dumps(plain), ", ".join(plain))
    assert (labels.count("car"), labels.index("person"), "car" in labels, "bus" in labels) == (2, 1, True, False)
    assert (bool(labels), bool(detections().labels), labels[-1], labels[np.int64(1)]) == (True, False, "car", "person")
    assert (labels[::-1], labels[np.array(1)]) == (plain, "person")


@pytest.mark.parametrize("dump", [yaml.safe_dump, yaml.dump, pickle.dumps])
def test_labels_are_saved_as_a_plain_list(dump):
    saved = dump({"labels": detections(1, 0).labels})
    loaded = (pickle.loads if dump is pickle.dumps else yaml.safe_load)(saved)["labels"]
    assert (type(loaded), loaded) == (list, ["car", "person"])


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("index", [True, False, np.True_, np.array(False), (False,), None, "car"])
def test_an_index_that_names_no_rows_is_refused(count, index):
    found = detections(*range(count))
    for rows in (found, found.compact_mask, found.labels):
        with pytest.raises(InputError, match=r"found\.labels =="):
            rows[index]


def test_the_mask_of_another_result_is_refused():
    with pytest.raises(InputError, match="which of the 2 rows"):
        detections(0, 1)[detections().labels == "car"]
    with pytest.raises(IndexError):
        detections(0, 1)[detections(1).labels == "car"]


def test_masks_take_truth_values_as_such():
    assert detections(0, 1, 2).compact_mask[[False, False, True]].array.tolist() == [[[False, False, True]]]


def test_a_result_can_be_iterated():
    assert [one.labels for one in detections(2, 0)] == [["bus"], ["person"]]
