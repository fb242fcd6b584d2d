"""The rules of docs/architecture.md that the import contracts in pyproject.toml cannot state."""

import ast
import re
from collections import Counter
from dataclasses import fields

import pytest

import edgekit
from edgekit.bundle.spec import OUTPUTS
from edgekit.compiler.analysers import ANALYSERS
from edgekit.compiler.options import ConvertOptions
from edgekit.errors import flag
from edgekit.tasks.registry import TASKS
from tests.conftest import ROOT

PACKAGE = ROOT / "edgekit"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
HELP = {one.name: one.metadata["help"] for one in fields(ConvertOptions)}
TAGS, CLASSES = "|".join(OUTPUTS), "|".join(one.__name__ for one in OUTPUTS.values())

# What no module may hold, an example of it, and the modules that are exempt.
RULES = {
    "a test of the task": (
        rf"\.task (==|!=|in|not in) \(?\"({TAGS})\"|isinstance\(.*, ({CLASSES})\)",
        'if spec.output.task == "detect":',
        ("bundle/spec.py",),
    ),
    "a protobuf model": (
        r"\b(ModelProto|GraphProto|NodeProto|ir\.to_proto)\b",
        "def edit(model: onnx.ModelProto):",
        ("graphs.py", "compiler/importer/onnx_file.py"),
    ),
    "a flag of convert": (
        rf"(?<!edgekit build )(?<![`\w-])({'|'.join(map(flag, HELP))}|--no-build)(?![\w=-])",
        '"Convert with --precision fp32."',
        ("cli/",),
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_no_module_holds(rule):
    pattern, example, exempt = RULES[rule]
    assert re.search(pattern, example)
    assert [name for name, text in SOURCES.items() if not name.startswith(exempt) and re.search(pattern, text)] == []


def test_no_two_files_or_classes_share_a_name():
    files = Counter(name.rpartition("/")[2] for name in SOURCES if not name.endswith("__init__.py"))
    nodes = (node for text in SOURCES.values() for node in ast.parse(text).body)
    classes = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert {count for names in (files, classes) for count in names.values()} == {1}, (files + classes).most_common(3)


def test_each_task_is_in_every_table():
    assert set(OUTPUTS) == set(TASKS) == set(ANALYSERS)
    assert set(HELP["task"].metavar.split("|")) == set(OUTPUTS)
    assert {task.runner for task in TASKS.values()} <= {name for name in edgekit.__all__ if getattr(edgekit, name)}


def test_the_tests_mirror_the_package():
    packages, tested = ({path.parent.name for path in top.glob("*/__init__.py")} for top in (PACKAGE, ROOT / "tests"))
    assert packages ^ tested == {"aarch64", "engines", "install", "released", "support"}
    for folder in (path.parent for name in packages for path in (ROOT / "tests" / name).rglob("test_*.py")):
        assert (PACKAGE / folder.relative_to(ROOT / "tests")).is_dir()


def test_the_page_names_real_files_and_every_subpackage():
    page = (ROOT / "docs" / "architecture.md").read_text()
    files = [path.as_posix() + "/" * path.is_dir() for top in (PACKAGE, ROOT / "cpp_ext") for path in top.rglob("*")]
    named = {name.removeprefix("../") for name in re.findall(r"`([a-z0-9_./]+(?:\.py|\.cu|/))`", page)}
    assert len(named) > 30
    assert {name for name in named if not any(file.endswith(f"/{name}") for file in files)} == {
        "tests/",
        "tests/test_architecture.py",
    }
    top_level = {name.partition("/")[0].removesuffix(".py") for name in SOURCES} - {"__init__", "__main__"}
    assert [name for name in top_level if f"`{name}`" not in page] == []
