"""Limits one tensor of a model to quantise, whichever format it comes from."""

MAX_ELEMENTS = 1 << 24
MAX_RANK = 8

# An infinite constant is read as this, which is beyond any float32 but which zero still cancels.
INFINITY = 1e45
