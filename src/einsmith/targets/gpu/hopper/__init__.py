"""Hopper's kernel, on TMA and wgmma: its chooser and its CUDA."""
