"""TRANSITIONAL."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgekit.api.runners import Detector as Detector
else:
    Detector = object
