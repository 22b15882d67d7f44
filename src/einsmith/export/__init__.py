"""Standalone source that builds without einsmith."""
