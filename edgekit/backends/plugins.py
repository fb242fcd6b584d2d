"""Finding edgekit's own TensorRT plugin library."""

from pathlib import Path

BUILT_IN = "edgekit"  # its name among a graph's plugin libraries


def builtin_library() -> Path | None:
    """The library that installing built, or None where nvcc or TensorRT's headers were missing."""
    path = Path(__file__).with_name("libedgekit_plugins.so")
    return path if path.is_file() else None
