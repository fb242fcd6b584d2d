import pytest

from edgekit.errors import InputError
from edgekit.media.names import read_names

NAMES = ("no", "traffic light", "007", "Käfer")
FORMS = {
    "plain.txt": "no\ntraffic light\n007\nKäfer",
    "spaced.names": "# classes\n no \ntraffic\xa0light\t\n\n007\nKäfer\n\n",
    "numbered.txt": "0  no\n1: traffic light\n3,Käfer\n2\t007\n",
    "list.json": '["no", "traffic light", "007", "Käfer"]',
    "by-id.JSON": '{"3": "Käfer", "0": "no", "1": "traffic light", "2": "007"}',
    "by-name.json": '{"no": 0, "007": 2, "traffic light": 1, "Käfer": 3}',
    "config.json": '{"size": 3, "id2label": {"0": "no", "1": "traffic light", "2": "007", "3": "Käfer"}}',
    "coco.json": '{"categories": [{"id": 9, "name": "Käfer"}, {"id": 1, "name": "no"},'
    ' {"id": 2, "name": "traffic light"}, {"id": 5, "name": "007"}]}',
    "list.yaml": "nc: 4\nnames: [no, traffic light, 007, 'Käfer']  # all\n",
    "mapping.yml": "path: ../data\nnames:\n  0: no\n  1: traffic light\n  2: 007\n  3: Käfer\n",
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_every_format_gives_the_same_names(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(FORMS[name].replace("\n", newline).encode(encoding))
    assert read_names(tmp_path / name) == NAMES


def test_names_may_start_with_numbers(tmp_path):
    (tmp_path / "a.txt").write_text("20 km/h\n30 km/h\n")
    assert read_names(tmp_path / "a.txt") == ("20 km/h", "30 km/h")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"\n", "lists none"),
        ("a.txt", "Käfer".encode("cp1252"), "not UTF-8"),
        ("a.txt", "cat\ndog".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b"0 cat\n2 dog", "1 is missing"),
        ("a.json", b'{"1": "cat", "2": "dog"}', "0 is missing"),
        ("a.json", b'["cat", null]', "class 1 has no name"),
        ("a.json", b'["cat", "dog"', "line 1"),
        pytest.param("a.json", b"[" * 100_000, "recursion|nested", id="deep"),
        ("a.yaml", b"names:\n  0: cat\n  0: dog", "given twice"),
        ("a.yaml", b"train: images", "no list under"),
        ("a.yaml", b"names: [cat", "line 1"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_names(tmp_path / name)
