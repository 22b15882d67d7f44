"""Writes an integer loop program as C for a microcontroller."""
