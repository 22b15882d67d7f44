"""Tells which reader a model's file needs."""

from pathlib import Path

from einsmith.models.graph import Graph
from einsmith.models.onnx import read_quantized_onnx
from einsmith.models.onnx.ends import WantedEnds
from einsmith.models.tflite.flatbuffer import read_file
from einsmith.models.tflite.reader import is_tflite, read_tflite


def read_prequantized(path: Path, notes: list[str], ends: WantedEnds) -> Graph | None:
    """Returns a model's integer graph, or None if it is a float model and needs calibration."""
    if not is_tflite(path):
        return read_quantized_onnx(path, notes, ends) if path.suffix.lower() == ".onnx" else None
    computed = [x for x in read_file(path).tensors if x.values is None and not x.is_sparse]
    is_float = any(x.type == "FLOAT32" for x in computed) and not any(
        x.scales.size and x.type != "FLOAT32" for x in computed
    )
    if ends.state and not is_float:
        raise ValueError(f"{path} declares any state itself, so it takes no --state")
    return None if is_float else read_tflite(path, notes)
