"""The CUDA pipeline: from frames to results in one graph launch."""
