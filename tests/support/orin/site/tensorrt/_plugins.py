"""Plugin libraries are those of tests/layers/builds.py: the real layers and kernels, compiled for the CPU."""

import ctypes
import itertools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from onnx import helper

from tensorrt._common import Bound, Refusal, fails_with, require, typed, use_logger
from tests.layers.driver import PluginError, run_on_cpu
from tests.support.orin import state

stock_plugins = set()  # the operators that the parser hands to TensorRT's own plugins, once those are registered


def init_libnvinfer_plugins(logger, namespace):
    use_logger(logger)
    stock_plugins.update(("DeformConv", "RoiAlign", "ScatterElements"))
    return True


def attributes_of(node):
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


class IPluginRegistry(Bound):
    """A builder's or a runtime's own."""

    def __init__(self):
        self._libraries = {}  # by a plugin's name, version and namespace

    @fails_with(None)
    def load_library(self, plugin_path):
        try:
            library = ctypes.CDLL(typed(plugin_path, str))
            library.plugin_name.restype = library.plugin_namespace.restype = ctypes.c_char_p
        except (OSError, AttributeError) as error:
            raise Refusal(f"Cannot load the plugin library: {error}") from None
        names = itertools.takewhile(bool, map(library.plugin_name, itertools.count()))
        keys = {(name.decode(), "1", library.plugin_namespace().decode()) for name in names}
        require(keys.isdisjoint(self._libraries), "A plugin of this library is registered already")
        self._libraries |= dict.fromkeys(keys, plugin_path)
        return library

    def _load_serialized(self, content):
        with tempfile.NamedTemporaryFile(suffix=".so", dir=state.folder(), delete=False) as file:
            Path(file.name).write_bytes(content)
        self.load_library(file.name)

    def _library_for(self, node):
        """A node's domain plays no part."""
        given = attributes_of(node)
        return self._libraries.get((node.op_type, given.get("plugin_version", "1"), given.get("plugin_namespace", "")))

    def _run(self, node, inputs):
        attributes = {name: value for name, value in attributes_of(node).items() if not name.startswith("plugin_")}
        case = SimpleNamespace(name=node.op_type, inputs=list(map(np.ascontiguousarray, inputs)), attributes=attributes)
        state.note("plugin", name=node.op_type, dtype=inputs[0].dtype.name)
        try:
            return run_on_cpu(case, self._library_for(node))
        except PluginError as error:
            raise Refusal(f"The plugin of {node.name} failed: {error}") from None
