"""How a layer's PyTorch module becomes a single node while `export` traces it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from edgekit.layers.functions import Layer

_seen: ContextVar[set[Layer]] = ContextVar("layers")


@contextmanager
def recording() -> Iterator[set[Layer]]:
    """Trace layers as single nodes, and gather them in the yielded set. Any other exporter sees plain PyTorch."""
    token = _seen.set(set())
    try:
        yield _seen.get()
    finally:
        _seen.reset(token)


def is_recording() -> bool:
    """Tell whether `edgekit.export` is tracing, so that a module must call `node` in place of its own arithmetic."""
    return torch.compiler.is_exporting() and _seen.get(None) is not None


def node(layer: Layer, inputs: Sequence[Tensor], shape: Sequence[int], **attributes: Any) -> Tensor:
    """Trace a layer's node and return its output, which has `shape`. Call it only while `is_recording()`."""
    _seen.get().add(layer)
    return torch.onnx.ops.symbolic(
        f"{layer.namespace}::{layer.name}",
        inputs,
        attributes | layer.plugin_attributes,
        dtype=inputs[0].dtype,
        shape=shape,
        version=1,
    )
