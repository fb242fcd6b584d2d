"""Object detection: boxes, with masks, keypoints or angles where a model has them."""
