"""TensorRT-RTX's real parser, builder and plugin registry."""

import json
import sys

import numpy as np
import pytest

from edgekit import graphs
from edgekit.backends.tensorrt.builder import build_plan
from edgekit.layers import LAYERS, variants
from tests.layers import builds, cases
from tests.layers.calls import onnx_model

pytest.importorskip("tensorrt_rtx")

ONE_OF_EACH = list({case.name: case for case in reversed(cases.EVERY_KERNEL)}.values())

# In a process of its own, because the registry is global. TensorRT-RTX aborts once a creator returns a plugin, so these
# creators only note what they are given.
_PARSE = """
import json, sys, tensorrt_rtx as trt
seen = {}

def value_of(field):
    is_text = field.type == trt.PluginFieldType.CHAR
    return field.data.tobytes().rstrip(b"\\0").decode() if is_text else field.data.tolist()

class Recorder(trt.IPluginCreatorV3One):
    def __init__(self, name, fields):
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = name, "1", "edgekit"
        self.fields = [trt.PluginField(field) for field in fields]
        self.field_names = trt.PluginFieldCollection(self.fields)

    def create_plugin(self, name, fields, phase):
        seen[self.name] = {field.name: value_of(field) for field in fields}

logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
creators = [Recorder(*entry) for entry in json.loads(sys.argv[1]).items()]
for creator in creators:
    trt.get_plugin_registry().register_creator(creator, "edgekit")
builder = trt.Builder(logger)
for path in sys.argv[2:]:
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    trt.OnnxParser(network, logger).parse_from_file(path)
print(json.dumps(seen))
"""

_LOAD = """
import json, sys, tensorrt_rtx as trt
registry = trt.get_plugin_registry()
assert registry.load_library(sys.argv[1])
creators = [registry.get_creator(name, "1", "edgekit") for name in sys.argv[2:]]
print(json.dumps({creator.name: [field.name for field in creator.field_names] for creator in creators}))
"""

DECLARED = {name: list(layer.attributes) for name, layer in LAYERS.items()}


def printed_by(script, *arguments):
    lines = builds.run(sys.executable, "-c", script, *arguments).splitlines()
    return json.loads(next(line for line in lines if line.startswith("{")))


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=repr)
def test_standard_op_body_builds_in_both_types_and_with_a_free_batch(case):
    assert build_plan(graphs.serialize(variants.without_plugins(onnx_model(case)[0])))
    model, _ = onnx_model(case.typed(np.float16), opset=19)
    for shape in (value.shape for value in model.graph.inputs):
        if len(shape) > 2:
            shape[0] = "batch"
    assert build_plan(graphs.serialize(variants.without_plugins(model)), batch=3)


def test_parser_hands_each_node_and_its_attributes_to_the_plugin_of_its_name(tmp_path):
    for case in ONE_OF_EACH:
        (tmp_path / case.name).write_bytes(graphs.serialize(variants.with_plugins(onnx_model(case)[0])))
    assert printed_by(_PARSE, json.dumps(DECLARED), *tmp_path.iterdir()) == {
        case.name: {key: value if isinstance(value, str | list) else [value] for key, value in case.attributes.items()}
        for case in ONE_OF_EACH
    }


def test_registry_loads_the_library_and_finds_the_attributes_that_the_nodes_have():
    builds.first_headers()
    for headers in builds.tensorrt_headers():
        assert printed_by(_LOAD, builds.plugins_on_cpu(headers), *LAYERS) == DECLARED
