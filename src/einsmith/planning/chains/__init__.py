"""Keeps the intermediates of a chain of statements in cache, by running it a tile at a time."""
