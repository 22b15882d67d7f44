"""Reads an ONNX model of decision trees, with any scalers before them, as one forest."""
