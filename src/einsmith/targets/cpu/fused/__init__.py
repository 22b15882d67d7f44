"""The fused kernel, which computes sums of contractions and their results a tile at a time."""
