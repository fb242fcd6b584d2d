"""Classic TensorRT cannot run in CI, so every name that the back end uses is looked up in both versions' lists."""

import ast
import json

import pytest

from tests.conftest import ROOT

# What each variable in the back end holds.
CLASSES = {
    "builder": "Builder",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "engine": "ICudaEngine",
    "_engine": "ICudaEngine",
    "inspector": "EngineInspector",
    "layer": "ILayer",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "runtime": "Runtime",
    "timings": "ITimingCache",
    "get_plugin_registry()": "IPluginRegistry",
    "trt": "",
    "api": "",
}
DEFINED_IN_PYTHON = {("", "nptype"), ("", "__name__"), ("", "__version__"), ("ILogger", "Severity")}
MISSING_FROM_THE_LIST = {("", "ILogger")}  # both versions bind it, in pyCore.cpp
BEHIND_A_VERSION_CHECK = {
    "v10.3.0": {("OnnxParserFlag", "ADJUST_FOR_DLA")},
    "v11.1": {
        ("BuilderFlag", "INT8"),
        ("BuilderFlag", "FP16"),
        ("BuilderFlag", "OBEY_PRECISION_CONSTRAINTS"),
        ("ILayer", "precision"),
        ("ILayer", "set_output_type"),
        ("IBuilderConfig", "int8_calibrator"),
        ("", "IInt8EntropyCalibrator2"),
    },
}


def used_names():
    for path in (ROOT / "edgekit/backends/tensorrt").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                *before, owner = ast.unparse(node.value).split(".")
                if owner in CLASSES:
                    yield CLASSES[owner], node.attr
                elif {"trt", "api"} & set(before) and owner[0].isupper():
                    yield owner, node.attr


@pytest.fixture
def listing(data):
    path = data.parent / "reference" / "tensorrt-api-names.json"
    if not path.exists():
        pytest.skip(f"no list of TensorRT's names at {path}")
    return {
        version: {(owner, name) for owner, names in classes.items() for name in names}
        for version, classes in json.loads(path.read_text()).items()
    }


@pytest.mark.parametrize("version", ["v10.3.0", "v11.1"])
def test_every_name_exists(listing, version):
    used = set(used_names()) - DEFINED_IN_PYTHON - MISSING_FROM_THE_LIST
    assert len(used) > 45
    assert used - listing[version] == BEHIND_A_VERSION_CHECK[version]


def test_the_stand_in_has_no_name_that_10_3_lacks(listing, orin):
    import tensorrt

    offered = {("", name) for name in tensorrt.__all__}
    for kind in tensorrt._common.Bound.__subclasses__():
        offered |= {(kind.__name__, name) for name in vars(kind) if not name.startswith("_")}
    for name in tensorrt.__all__:
        offered |= {(name, member) for member in getattr(getattr(tensorrt, name), "__members__", ())}
    assert len(offered) > 100
    assert offered - DEFINED_IN_PYTHON - MISSING_FROM_THE_LIST - listing["v10.3.0"] == set()
