"""Turns source into loaded code, with compilers and the disk cache."""
