"""The emulated Orin that `make test-aarch64` sets up. These fixtures and their tests run on this machine."""

import os
import resource
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from tests.support.fixtures import ROOT
from tests.support.jetson_trees import jetson_tree, switch_cores_off

WORKS_WITH_CORES_OFF = "onnxruntime==1.18.1"


@dataclass(frozen=True)
class Orin:
    python: Path
    folder: Path  # holds the tests but not the package, so that the installed wheel is what runs
    environment: dict = field(repr=False)

    def run(self, *arguments, code=0):
        command = [self.python, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def edgekit(self, *arguments, code=0):
        return self.run("-m", "edgekit", *arguments, code=code)

    def having(self, **variables):
        return replace(self, environment=self.environment | {name: str(value) for name, value in variables.items()})


@pytest.fixture(scope="session")
def orin(tmp_path_factory):
    """With all cores on, and under this machine's kernel name."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    folder = tmp_path_factory.mktemp("orin")
    shutil.copytree(ROOT / "tests", folder / "tests")
    shutil.copy(ROOT / "pyproject.toml", folder)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))}
    return Orin(Path(os.environ["EDGEKIT_ORIN"], "python").absolute(), folder, environment)


def with_cores_off(orin, root):
    """QEMU reports this machine's cores as the online ones, so four more are added."""
    switch_cores_off(root, os.cpu_count(), os.cpu_count() + 4)
    (root / "lib").symlink_to(orin.python.with_name("root") / "lib")
    return orin.having(ORIN_ROOT=root)


@pytest.fixture(scope="session")
def at_30_watts(orin, tmp_path_factory):
    """An AGX Orin with cores off, a Yocto kernel, and the ONNX Runtime that the install chose."""
    board = jetson_tree(tmp_path_factory.mktemp("board"), mode=2)
    return with_cores_off(orin, board).having(QEMU_UNAME="5.15.148-l4t-r36.4-1012.12")


@pytest.fixture(scope="session")
def cores_off(orin, tmp_path_factory):
    """With the ONNX Runtime that the refusal names. It is no Jetson, whose missing GPU would be an error."""
    packages = tmp_path_factory.mktemp("packages")
    install = ["pip", "install", "--quiet", "--python", orin.python, "--no-deps", "--target", packages]
    subprocess.run([sys.executable, "-m", "uv", *install, WORKS_WITH_CORES_OFF], check=True)
    return with_cores_off(orin, tmp_path_factory.mktemp("root")).having(PYTHONPATH=packages)
