"""Suites whose calls sizes alone do not describe, and the runner that times them."""
