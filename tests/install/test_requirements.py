"""What pyproject.toml asks for on each kind of machine. test_install.py resolves it against the package index."""

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.conftest import ROOT

try:
    import tomllib
except ModuleNotFoundError:
    import tomli as tomllib

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OPENCV = "opencv-python-headless"


def requirements(processor, kernel, python, *extras):
    """The allowed versions of each package."""
    machine = {"platform_machine": processor, "platform_release": kernel, "python_version": python}
    lines = PROJECT["dependencies"] + [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    needed = {}
    for one in map(Requirement, lines):
        if not one.marker or one.marker.evaluate(machine):
            needed[one.name] = needed.get(one.name, SpecifierSet()) & one.specifier
    return needed


@pytest.mark.parametrize(
    ("kernel", "python", "extras", "cupy"),
    [
        ("5.15.148-tegra", "3.10", [], "cupy-cuda12x"),
        ("5.15.148-tegra", "3.10", ["jetpack6"], "cupy-cuda12x"),
        ("6.8.12-tegra", "3.12", [], "cupy-cuda13x"),
        ("5.15.148-l4t-r36.4-1012.12", "3.10", [], "cupy-cuda12x"),
        ("5.15.148-l4t-r36.4-1012.12", "3.12", [], "cupy-cuda12x"),
        ("6.8.12-l4t-r39.2.1", "3.13", ["jetpack7"], "cupy-cuda13x"),
        ("6.10.14-linuxkit", "3.10", ["jetpack6"], "cupy-cuda12x"),
        ("6.8.0-1021-aws", "3.12", ["jetpack7"], "cupy-cuda13x"),
    ],
)
def test_a_jetson_or_its_image_gets_numpy_1_one_cupy_and_no_opencv(kernel, python, extras, cupy):
    needed = requirements("aarch64", kernel, python, "convert", *extras)
    assert list(needed["numpy"].filter(["1.25.2", "1.26.4", "2.0.0"])) == ["1.26.4"]
    assert [name for name in needed if name.startswith(("cupy", "opencv"))] == [cupy]


def test_the_onnx_runtime_that_works_with_cores_off_is_allowed_on_jetpack_6_and_required_on_7():
    assert "1.18.1" in requirements("aarch64", "5.15.148-tegra", "3.10", "jetpack6")["onnxruntime"]
    assert "1.26.0" not in requirements("aarch64", "6.8.12-tegra", "3.12", "jetpack7")["onnxruntime"]


@pytest.mark.parametrize(
    "machine",
    [
        ("x86_64", "6.8.0-51-generic", "3.10"),
        ("AMD64", "11", "3.12"),
        ("arm64", "24.1.0", "3.12"),
        ("aarch64", "6.6.51+rpt-rpi-2712", "3.11"),
        ("aarch64", "6.11.0-1016-nvidia", "3.12", "opencv"),
    ],
)
def test_other_machines_get_opencv_any_numpy_and_no_cupy(machine):
    needed = requirements(*machine)
    assert "2.3.0" in needed["numpy"]
    assert [name for name in needed if name.startswith(("cupy", "opencv"))] == [OPENCV]
