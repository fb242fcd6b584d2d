"""Fixtures that the tests and the benchmarks share."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def data():
    """Real models and images, which are not part of the repository."""
    folder = Path(os.environ.get("EDGEKIT_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no test data in $EDGEKIT_TEST_DATA or ../shared/data")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def strict_passes():
    """A bug in a pass raises, in child processes too. A test that plants one deletes the variable."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEKIT_STRICT", "1")
        yield
