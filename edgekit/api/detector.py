"""TRANSITIONAL."""

from edgekit.api.runners import Detector as Detector
