"""Running a bundle, on a GPU or on the CPU."""
