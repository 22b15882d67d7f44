"""Reads the rows of data on which a model is calibrated and tested."""
