"""Reads ONNX models. Only a call imports `onnx`, which is optional."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from einsmith.extras import how_to_install
from einsmith.models.graph import Graph
from einsmith.models.onnx.ends import USUAL_ENDS, WantedEnds
from einsmith.models.tflite.flatbuffer import TfliteFile, read_file
from einsmith.models.tflite.reader import is_tflite

if TYPE_CHECKING:
    from einsmith.models.onnx.runnable import Runnable
    from einsmith.models.onnx.trees.reader import TreeModel

__all__ = ["read_onnx", "read_quantized_onnx", "read_runnable_onnx", "read_tree_onnx"]


def read_onnx(path: Path, sizes: Mapping[str, int] = {}, notes: list[str] | None = None) -> Graph:
    """Returns the model's graph, with its inputs' open dimensions bound by `sizes`.

    An extent that cannot be worked out is -1, and a shape of unknown rank is (-1,). No product has
    one. Only small constants have their values.
    """
    _require_onnx(path)
    from einsmith.models.onnx.loading import load_model
    from einsmith.models.onnx.reader import Reader

    model = load_model(path)
    try:
        reader = Reader(model, path.parent, sizes)
        return reader.with_redundancy(reader.read(), [] if notes is None else notes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_runnable_onnx(
    path: Path, wants_scores: bool, notes: list[str], ends: WantedEnds = USUAL_ENDS
) -> "Runnable":
    """Returns the graph for one example, with its weights and no opaque node.

    A float `.tflite` file is translated to ONNX first. If it `wants_scores`, a label is the plain
    argmax of the model's own scores, and the classes say how the model itself chooses.
    """
    _require_onnx(path)
    from einsmith.models.onnx.loading import load_model
    from einsmith.models.onnx.runnable import RunnableReader
    from einsmith.models.tflite.floats import as_onnx

    given = read_file(path) if is_tflite(path) else load_model(path, with_weights=True)
    try:
        model, state = as_onnx(given) if isinstance(given, TfliteFile) else (given, {})
        ends = ends._replace(state={**(ends.state or {}), **state}) if state else ends
        ends = ends._replace(all_outputs=ends.all_outputs or (is_tflite(path) and not wants_scores))
        return RunnableReader(model, path.parent).read_runnable(wants_scores, notes, ends)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_quantized_onnx(path: Path, notes: list[str], ends: WantedEnds) -> Graph | None:
    """Returns the graph of integer operators, or None if the model's activations are floats."""
    _require_onnx(path)
    from einsmith.models.onnx.loading import load_model
    from einsmith.models.onnx.quantized.qdq import is_quantized, to_qdq
    from einsmith.models.onnx.quantized.reader import QuantizedReader

    if not is_quantized(model := load_model(path, with_weights=True)):
        return None
    try:
        to_qdq(model, notes)
        return QuantizedReader(model, path.parent).read_quantized(notes, ends)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_tree_onnx(path: Path, wants_scores: bool, notes: list[str]) -> "TreeModel | None":
    """Returns the model as one forest, or None if it has no decision trees."""
    _require_onnx(path)
    from einsmith.models.onnx.loading import load_model
    from einsmith.models.onnx.trees.reader import ENSEMBLES, TreeReader

    model = load_model(path, with_weights=True)
    if not any(x.op_type in ENSEMBLES for x in model.graph.node):
        return None
    try:
        return TreeReader(model, path.parent).read_trees(wants_scores, notes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _require_onnx(path: Path) -> None:
    if find_spec("onnx") is None:
        raise ValueError(f"to read {path}, {how_to_install('onnx')}")
