import pytest
from hypothesis import HealthCheck, settings

from edgekit.backends.tensorrt.library import installed_module
from edgekit.device import find_gpu
from tests.support.fixtures import ROOT, data, private_cache  # noqa: F401
from tests.support.orin import orin  # noqa: F401

settings.register_profile(
    "edgekit", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("edgekit")


def pytest_runtest_setup(item):
    needs = {marker.name for marker in item.iter_markers()} & {"gpu", "tensorrt"}
    if needs and not find_gpu():
        pytest.skip("no NVIDIA GPU")
    if "tensorrt" in needs and not installed_module():
        pytest.skip("no TensorRT")
