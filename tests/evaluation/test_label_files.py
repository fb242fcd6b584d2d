import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgekit.errors import InputError
from edgekit.evaluation import read_coco, read_labelled_image, read_yolo


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images" / "val").mkdir(parents=True)
    Image.new("RGB", (200, 100)).save(folder / "a.1.jpg")
    return folder


def coco(images, /, image=(), annotation=(), **whole):
    document = {
        "images": [{"id": 0, "file_name": "a.1.jpg", "width": 200, "height": 100, **dict(image)}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 3, "bbox": [80, 25, 40, 50], **dict(annotation)}],
        "categories": [{"id": 3, "name": "cat"}],
    }
    (path := images.parent / "coco.json").write_text(json.dumps(document | whole), "utf-8-sig")
    return read_coco(path, images)


def yolo(images, text, **options):
    (images / "a.1.txt").write_bytes(text.encode())
    return read_yolo(images, **options)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"image": {"file_name": "C:\\labelling\\a.1.jpg", "id": "0", "width": None}},
        {"image": {"file_name": "../val/a.1.jpg", "width": 200.0}},
        {"annotation": {"bbox": ["80", "25", "40.0", 50], "iscrowd": False, "area": 0, "category_id": "3"}},
        {"annotation": {"area": -1, "attributes": [{"name": "colour"}]}},
        {"annotation": {"attributes": {"rotation": "180"}, "segmentation": [[80, 25, 120, 25, 120, 75]]}},
    ],
)
def test_coco_as_tools_write_it(images, changes):
    dataset = coco(images, **changes)
    [image] = dataset.images
    assert read_labelled_image(image).shape == (100, 200, 3)
    assert (image.labels.xyxy.tolist(), image.labels.area.tolist()) == ([[80, 25, 120, 75]], [2000])
    assert (dataset.classes, dataset.names) == ([3], {3: "cat"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"image": {"file_name": "b.jpg"}}, "1 of the 1 images"),
        ({"image": {"width": 100, "height": 200}}, "EXIF rotation"),
        ({"image": {"width": 400, "height": 200}}, "labels are for 400x200"),
        ({"annotation": {"category_id": 4}}, "category 4"),
        ({"annotation": {"bbox": [1, 2, 3]}}, r"annotations\[0\].bbox"),
        ({"annotation": {"bbox": [9, 9, -3, 4]}}, "annotation 0"),
        ({"annotation": {"bbox": [0.4, 0.25, 0.2, 0.5]}}, "fractions"),
        ({"annotation": {"attributes": {"rotation": "left"}}}, "number of degrees"),
        ({"annotation": {"attributes": {"rotation": 30}, "segmentation": [[1, 1, 9, 1, 9, 9]]}}, "and a mask"),
        ({"image": {"not_exhaustive_category_ids": []}}, "LVIS"),
        ({"categories": [{"id": 3, "name": "a"}, {"id": 3, "name": "b"}]}, "more than once"),
    ],
)
def test_wrong_coco_labels_are_refused(images, changes, cause):
    with pytest.raises(InputError, match=cause):
        read_labelled_image(coco(images, **changes).images[0])


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5 0.5 0.2 0.5",
        "\ufeff1.0\t.5 5e-1  0.2 0.5 \r\n\r\n",
        "1 0.5 0.5 0.2 0.5\n1 0.5 0.5 0.2 0.5\n",
        "1 0.4 0.25 0.6 0.5 0.5 0.75",
    ],
)
def test_yolo_as_tools_write_it(images, text):
    [image] = yolo(images, text).images
    np.testing.assert_allclose(image.labels.xyxy, [[80, 25, 120, 75]])
    assert image.labels.class_id.tolist() == [1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 100 50 40 50", "100 is not between"),
        ("0 0,5 0,5 0,2 0,5", "'0,5'"),
        ("cat 0.5 0.5 0.2 0.5", "'cat'"),
        ("0 0.5 0.5 0.2 0.5 0.9", "6 values"),
        ("0 nan 0.5 0.2 0.5", "nan"),
        ("2 0.5 0.5 0.2 0.5", "names end at 1"),
    ],
)
def test_a_wrong_yolo_line_is_named(images, line, cause):
    (images / "classes.txt").write_text("cat\ndog\n")
    with pytest.raises(InputError, match=f"Line 2 of .*a.1.txt.*{cause}"):
        yolo(images, f"0 0.5 0.5 0.2 0.5\n{line}")


def test_keypoints_with_no_visibility_are_not_taken_for_polygons(images):
    places = np.linspace(0.2, 0.8, 5)
    with pytest.raises(InputError, match="box followed by keypoints"):
        yolo(images, "".join(f"0 {x} 0.5 0.2 0.4 {x} 0.4 0 0 {x + 0.05} 0.6\n" for x in places))
    polygons = "".join(f"0 {x} 0.1 {x + 0.1} 0.2 {x + 0.1} 0.8 {x - 0.1} 0.8 {x - 0.1} 0.2\n" for x in places)
    assert len(yolo(images, polygons).images[0].labels.xyxy) == 5


def test_the_usual_yolo_layout_needs_no_options(images, tmp_path, caplog):
    (tmp_path / "labels" / "val").mkdir(parents=True)
    (tmp_path / "labels" / "val" / "a.1.TXT").write_text("1 0.5 0.5 0.2 0.5")
    (tmp_path / "data.yaml").write_text("names: [cat, dog]")
    Image.new("RGB", (9, 9)).save(images / "background.png")
    (tmp_path / "labels" / "val" / "lost.txt").touch()
    dataset = read_yolo(images)
    assert "lost.txt, belong to no image" in caplog.text
    assert ([len(image.labels.xyxy) for image in dataset.images], dataset.names) == ([1, 0], {0: "cat", 1: "dog"})
    assert "1 of 2 images have no label file" in caplog.text


def test_a_folder_with_no_labels_is_refused(images):
    with pytest.raises(InputError, match="no label file for any image"):
        read_yolo(images)


def listing(images, *file_names):
    """The paths, inside the folder, that these names lead to."""
    entries = [{"id": number, "file_name": str(name)} for number, name in enumerate(file_names)]
    return [image.path.relative_to(images).as_posix() for image in coco(images, images=entries).images]


def copied(images, *paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(images / "a.1.jpg", path)


def test_file_names_do_not_lead_out_of_the_folder(images, tmp_path):
    copied(images, tmp_path / "other/a.1.jpg", tmp_path / "other/b.jpg")
    for other in (tmp_path / "other", Path("../../other")):
        assert listing(images, other / "a.1.jpg") == ["a.1.jpg"]
        with pytest.raises(InputError, match="1 of the 2 images"):
            listing(images, other / "a.1.jpg", other / "b.jpg")
    with pytest.raises(InputError, match="1 of the 1 images"):
        listing(images, tmp_path / "other/b.jpg")


def test_relative_names_may_start_from_a_folder_that_has_none_of_the_images(images):
    (folder := images.parent / "annotations").mkdir()
    assert coco(folder, {"file_name": "../val/a.1.jpg"}).images[0].path.samefile(images / "a.1.jpg")


def test_subfolders_tell_images_of_one_name_apart(images):
    copied(images, images / "north/a.1.jpg", images / "south/a.1.jpg")
    names = "/mnt/south/a.1.jpg", "D:\\north\\a.1.jpg", "/mnt/a.1.jpg"
    assert listing(images, *names) == ["south/a.1.jpg", "north/a.1.jpg", "a.1.jpg"]
    assert listing(images, images / "north/a.1.jpg") == ["north/a.1.jpg"]
    with pytest.raises(InputError, match="names both"):
        listing(images, "/east/a.1.jpg", "/west/a.1.jpg")
    (images / "a.1.jpg").unlink()
    with pytest.raises(InputError, match="more than once"):
        listing(images, "/mnt/a.1.jpg")


def test_an_image_with_two_sets_of_labels_is_refused(images):
    with pytest.raises(InputError, match="more than once, with different labels"):
        listing(images, "a.1.jpg", "a.1.jpg")


@given(st.integers(-720, 720))
def test_a_rotated_box_is_scored_by_its_upright_bounds(images, degrees):
    corners = cv2.boxPoints(((100, 50), (30, 120), degrees)).clip(0, (200, 100))
    upright = degrees % 180 == 0  # which is left as it is, even outside the image
    expected = [85, -10, 115, 110] if upright else [*corners.min(axis=0), *corners.max(axis=0)]
    label = {"bbox": [85, -10, 30, 120], "segmentation": [], "attributes": {"occluded": False, "rotation": degrees}}
    np.testing.assert_allclose(coco(images, annotation=label).images[0].labels.xyxy, [expected], atol=1e-3)


def annotations(*changes):
    return [{"image_id": 0, "category_id": 3, "bbox": [80, 25, 40, 50]} | change for change in changes]


def test_cvats_painted_masks_are_objects_and_other_crowds_are_not(images):
    crowd = {"iscrowd": 1, "segmentation": {"size": [100, 200], "counts": [20000]}}
    painted = crowd | {"attributes": {"occluded": False}}
    for changes, expected in (
        ([painted, painted], [False, False]),
        ([crowd, {"ignore": 1}], [True, True]),
        ([painted, {}], [True, False]),
    ):
        assert coco(images, annotations=annotations(*changes)).images[0].labels.crowd.tolist() == expected


def test_corners_are_not_taken_for_sizes(images):
    assert coco(images, annotations=annotations(*[{"bbox": [10, 10, 150, 80]}] * 5)).most_objects == 5
    assert coco(images, annotations=annotations(*[{"bbox": [150, 10, 90, 80]}] * 5)).most_objects == 5
    with pytest.raises(InputError, match="two corners"):
        coco(images, annotations=annotations(*[{"bbox": [80, 25, 120, 75]}] * 4, {"bbox": [90, 50, 190, 95]}))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("images/val/_darknet.labels", "cat\ndog"),
        ("images/val/_classes.txt", "cat\ndog"),
        ("images/pets.names", "cat\ndog"),
        ("labels.txt", "cat\ndog"),
        ("classes.json", '["cat", "dog"]'),
        ("pets.yaml", "val: images/val\nnames: [cat, dog]"),
        ("My Pets.YML", "\ufeff  names:\r\n    1: dog\r\n    0: cat"),
        ("images/pets.yaml", '{"nc": 2, "names": ["cat", "dog"]}'),
    ],
)
def test_class_names_are_found_among_other_files(images, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (images / "args.yaml").write_text("classes: [0, 2]\nmodel:\n  names: [a, b]")
    (images / "chart.yaml").write_text("{{ not: [yaml")
    dataset = yolo(images, "1 0.5 0.5 0.2 0.5")
    assert (dataset.names, dataset.names_file, dataset.images_left_out) == ({0: "cat", 1: "dog"}, tmp_path / name, 0)


def test_names_beside_the_images_serve_labels_elsewhere(images, tmp_path):
    (labels := tmp_path / "a/b/c").mkdir(parents=True)
    (labels / "A.1.txt").write_text("1 0.5 0.5 0.2 0.5")
    (images / "_darknet.labels").write_text("cat\ndog")
    dataset = read_yolo(images, labels)
    assert (dataset.names, dataset.classes) == ({0: "cat", 1: "dog"}, [1])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"names: [dog, cat]", "list different classes"),
        (b"names: [cat, dog", r"b\.yaml"),
        ("names: [cat, dog]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_unclear_class_names_are_refused_until_one_file_is_named(images, content, cause):
    (images / "a.yaml").write_text("names: [cat, dog]")
    (images / "b.yaml").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        yolo(images, "1 0.5 0.5 0.2 0.5")
    assert read_yolo(images, names=images / "a.yaml").names == {0: "cat", 1: "dog"}


@pytest.mark.parametrize("beside", [False, True])
def test_of_several_datasets_yaml_files_the_one_that_names_the_images_is_read(tmp_path, beside):
    (images := tmp_path / "pets/images/val").mkdir(parents=True)
    Image.new("RGB", (200, 100)).save(images / "a.1.jpg")
    folder, root = (tmp_path, "/content/datasets/pets") if beside else (tmp_path / "pets", ".")
    (folder / "cars.yaml").write_text("path: ../cars\nval: images/val\nnames: [car, bus]")
    assert yolo(images, "1 0.5 0.5 0.2 0.5").names == (None if beside else {0: "car", 1: "bus"})
    (folder / "mine.yaml").write_text(f"path: {root}\nval: [images/val]\nnames: [cat, dog]")
    assert read_yolo(images).names == {0: "cat", 1: "dog"}


@pytest.mark.parametrize(
    ("usual", "other", "content"),
    [
        ("obj.names", "coco.names", b"person\nbicycle\ndog"),
        ("classes.txt", "predefined_classes.txt", b"dog\nperson\ncat"),
        ("classes.txt", "data.yaml", b"names: [Cat, Dog]"),
        ("classes.txt", "chart.yaml", b"names: {{ x }}\n  - a"),
        ("classes.txt", "config.yaml", b"names: caf\xe9"),
        ("data.yaml", "metadata.yaml", b"stride: 32\nnames: {0: person, 1: bicycle}"),
        ("data.yaml", "labels.txt", b"a.1.jpg 1 2 3 4"),
    ],
)
def test_a_names_file_of_a_usual_name_outranks_other_lists(images, tmp_path, usual, other, content):
    (tmp_path / usual).write_text("names: [cat, dog]" if usual.endswith("yaml") else "cat\ndog")
    (tmp_path / other).write_bytes(content)
    assert yolo(images, "1 0.5 0.5 0.2 0.5").names == {0: "cat", 1: "dog"}
    (tmp_path / "_darknet.labels").write_text("dog\ncat")
    with pytest.raises(InputError, match="list different classes"):
        read_yolo(images)


@pytest.mark.parametrize(
    ("name", "splits", "ours"),
    [
        ("pets.yaml", "path: pets\nval: images/val", True),
        ("pets.yaml", "path: ../datasets/pets\nval: images/val", True),
        ("pets.yaml", "val: 'D:\\work\\pets\\images\\val'", True),
        ("datasets/pets.yaml", "path: pets\nval: val.txt", True),
        ("datasets/all.yaml", "val: val.txt", False),
        ("datasets/cars.yaml", "path: /content/cars\nval: images/val", False),
        ("datasets/pets/renamed.yaml", "path: /content/v2\nval: images/val", True),
    ],
)
def test_a_yaml_file_above_the_dataset_counts_if_it_names_it(tmp_path, name, splits, ours):
    (images := tmp_path / "datasets/pets/images/val").mkdir(parents=True)
    Image.new("RGB", (200, 100)).save(images / "a.1.jpg")
    (tmp_path / name).write_text(f"{splits}\nnames: [cat, dog]")
    assert yolo(images, "1 0.5 0.5 0.2 0.5").names == ({0: "cat", 1: "dog"} if ours else None)


def test_other_files_near_a_dataset_give_it_no_names(tmp_path):
    (images := tmp_path / "pets/images").mkdir(parents=True)
    Image.new("RGB", (200, 100)).save(images / "a.1.jpg")
    (tmp_path / "coco8.yaml").write_text("path: ../datasets/coco8\nval: images/val\nnames: [person, bicycle]")
    (tmp_path / "pets/image_names.txt").write_text("a.1.jpg\nb.jpg")
    assert yolo(images, "1 0.5 0.5 0.2 0.5").names is None
