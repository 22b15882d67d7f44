"""The fused kernel, for sums of contractions: its chooser, its printer and its CUDA."""
