"""Finding out what a network's outputs mean, from its structure and its numbers. No name plays a part."""

from edgekit.compiler.heads.recognition import recognise
from edgekit.compiler.network import Analysis

__all__ = ["Analysis", "recognise"]
