"""Timing a runner, for `edgekit bench`."""
