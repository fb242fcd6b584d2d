"""TRANSITIONAL."""

from edgekit.api.runners import Segmenter as Segmenter
