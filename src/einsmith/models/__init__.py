"""Whole models as one graph, and the readers of their files and their data."""
