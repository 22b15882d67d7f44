"""The tiled kernel, for any product with reuse: its chooser and its CUDA."""
