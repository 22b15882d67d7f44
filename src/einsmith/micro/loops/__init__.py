"""Lowers a graph to loops over real numbers, and those to loops over integers."""
