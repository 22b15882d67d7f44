"""The streaming kernel, for products with little reuse: its chooser and its CUDA."""
