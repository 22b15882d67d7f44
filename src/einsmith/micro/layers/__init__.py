"""Gives each layer of an int8 graph a kernel, and each of its tensors a place."""
