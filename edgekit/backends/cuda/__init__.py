"""GPU memory, streams, graphs and kernels, through CuPy."""
