"""Bundles that the first release makes, from its own source in this repository's history, still open and verify."""

import os
import subprocess
import sys

import numpy as np
import pytest

import edgekit
from edgekit.bundle import Bundle
from tests.conftest import ROOT
from tests.selftest.engines import right_engine, verdict_on, verdict_with
from tests.support.cli import run_cli

RELEASE = "e385386"
MAKE = """
import numpy as np, edgekit
from edgekit import sample
from pathlib import Path
from tests.dense import toys

assert Path(edgekit.__file__).is_relative_to(Path.cwd())
edgekit.convert(sample.MODEL, "int8", "int8", sample.save_scenes(Path("scenes"), count=12), max_drop=5, build=False)
edgekit.convert(sample.MODEL, "fp32", "fp32", batch=2, build=False)
for task, network in (("segment", toys.colours()), ("enhance", toys.brightener()), ("tensor", toys.policy())):
    toys.bundle_of(network, task)
frame = sample.scene(0).image
boxes = {name: edgekit.Detector(name, device="cpu")(frame).xyxy for name in ("int8", "fp32")}
np.savez("found.npz", frame=frame, **boxes)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE, "edgekit", "tests"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-c", MAKE], cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, check=True)
    return folder


@pytest.mark.parametrize("name", ["int8", "fp32", "segment", "enhance", "tensor"])
def test_it_opens_whole_and_passes_its_self_test(released, name):
    assert Bundle.open(released / name).manifest.format_version == 1
    code, out, _ = run_cli("verify", released / name, "--device", "cpu")
    assert (code, out[:5]) == (0, "PASS:")
    assert ("Not checked: detections" in out) == (name in ("int8", "fp32"))


@pytest.mark.parametrize("name", ["int8", "fp32"])
def test_it_finds_what_it_found(released, name):
    with np.load(released / "found.npz") as found, edgekit.Detector(released / name, device="cpu") as detector:
        assert len(found[name])
        np.testing.assert_array_equal(detector(found["frame"]).xyxy, found[name])
        detector.reload(released / name)


@pytest.mark.parametrize("name", ["int8", "fp32"])
def test_tf32_passes_and_a_fault_fails(released, name):
    bundle = Bundle.open(released / name)
    assert verdict_on(bundle, *right_engine(bundle, "TF32"))["passed"]
    assert not verdict_with(bundle, "input shifted right", "fp32")["passed"]
