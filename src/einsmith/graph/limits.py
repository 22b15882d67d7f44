"""What one tensor of a model to quantise may be, whichever format it comes from."""

MAX_ELEMENTS = 1 << 24
MAX_RANK = 8
