"""Choices that hold for every target. Pure functions of the IR, sizes and strides."""
