"""Runs plans on the host: on our kernels, or through NumPy where there are none."""
