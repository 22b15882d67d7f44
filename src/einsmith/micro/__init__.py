"""Implements `quantize`, from a model and some rows of data to integer C and a report."""
