"""Building, verifying and finding a bundle's engines."""

from edgekit.runtime.build.building import (
    build_engine,
    build_if_possible,
    load_executor,
    refuse_fallback,
    usable_engine,
)

__all__ = ["build_engine", "build_if_possible", "load_executor", "refuse_fallback", "usable_engine"]
