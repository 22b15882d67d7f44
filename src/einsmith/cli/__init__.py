"""Implements the `einsmith` command."""
