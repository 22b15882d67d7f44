"""Fuses a network's layers, so that tensors between them stay on chip. See docs/fusion.md."""
