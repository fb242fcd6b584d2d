"""Deciding whether two networks give the same results."""
