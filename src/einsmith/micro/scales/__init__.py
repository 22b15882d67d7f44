"""Calibrates a loop program over reals, and rewrites it on integers."""
