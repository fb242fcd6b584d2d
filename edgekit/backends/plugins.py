"""Finding edgekit's own TensorRT plugin library."""

from pathlib import Path

BUILT_IN = "edgekit"  # its name among a graph's plugin libraries


def builtin_library() -> Path | None:
    """Return the path of edgekit's plugin library, or None if installing found no nvcc or TensorRT headers."""
    path = Path(__file__).with_name("libedgekit_plugins.so")
    return path if path.is_file() else None
