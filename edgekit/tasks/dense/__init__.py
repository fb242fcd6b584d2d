"""Segmentation and enhancement: outputs that cover the whole frame."""
