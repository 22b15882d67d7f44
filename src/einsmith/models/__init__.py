"""Represents whole models as one graph, and reads their files and their data."""
