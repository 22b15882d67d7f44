"""Reads an ONNX model that is already quantised, as a graph of integer operators."""
