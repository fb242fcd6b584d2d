"""TRANSITIONAL."""

from edgekit.arguments import cast_input

typed_for = cast_input
