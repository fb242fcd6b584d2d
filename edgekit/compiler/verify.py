"""TRANSITIONAL: import `Results` from compiler.network."""

from edgekit.compiler.network import Results

__all__ = ["Results"]
