"""The Winograd kernel, which multiplies less than the formula does."""
