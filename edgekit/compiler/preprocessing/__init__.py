"""Settling how a model is fed and what its classes are called: given, read, measured or assumed."""

from edgekit.compiler.preprocessing.overrides import Overrides

__all__ = ["Overrides"]
