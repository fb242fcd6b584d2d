"""TRANSITIONAL: import these from `edgekit.runtime.engine_build`."""

from edgekit.runtime.engine_build import build_engine, build_if_possible, refuse_fallback

__all__ = ["build_engine", "build_if_possible", "refuse_fallback"]
