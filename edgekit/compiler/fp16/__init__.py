"""FP16: a strongly typed graph in which whatever half precision would harm stays in FP32."""

from edgekit.compiler.fp16.mixed_precision import half_risks, to_half, with_half_rounding

__all__ = ["half_risks", "to_half", "with_half_rounding"]
