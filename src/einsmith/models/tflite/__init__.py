"""Reads an int8 `.tflite` file as a graph of integer operators."""
