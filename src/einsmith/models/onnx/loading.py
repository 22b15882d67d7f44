"""Loads a model with its own functions inlined and, unless asked, without its large weights."""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from einsmith.models.onnx.structure import nested_nodes
from einsmith.models.onnx.wire import without_weights

MAX_NODES = 1_000_000
MAX_BYTES_WITH_WEIGHTS = 1 << 28


def load_model(path: Path, with_weights: bool = False) -> onnx.ModelProto:
    try:
        length = path.stat().st_size
        is_too_long = with_weights and length > MAX_BYTES_WITH_WEIGHTS
        with path.open("rb") as file:
            is_whole = with_weights and not is_too_long
            kept = file.read(length) if is_whole else bytes(without_weights(file, length))
            model = onnx.ModelProto.FromString(kept)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, ValueError):
        model = onnx.ModelProto()
    if not length:
        raise ValueError(f"{path} is empty")
    if is_too_long:
        raise ValueError(f"{path} has over {MAX_BYTES_WITH_WEIGHTS:,} bytes, which is the limit")
    if not (model.graph.output and model.opset_import):
        raise ValueError(f"{path} is not an ONNX model, or is cut short")
    try:
        if _count_inlined(model) > MAX_NODES:
            raise ValueError(f"{path} has over {MAX_NODES:,} nodes, which is the limit")
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except CycleError as error:
        raise ValueError(f"{path}: the function {error.args[1][0][1]!r} calls itself") from None
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{path}: its functions cannot be inlined: {error}") from None


def _count_inlined(model: onnx.ModelProto) -> int:
    """Counts the nodes after inlining, since a few functions can stand for billions of them."""
    calls: dict[tuple[str, str, str], list[tuple[str, str, str]]] = {
        (function.domain, function.name, function.overload): [
            (node.domain, node.op_type, node.overload) for node in nested_nodes(function.node)
        ]
        for function in model.functions
    }
    counts: dict[tuple[str, str, str], int] = {}
    for key in TopologicalSorter(calls).static_order():
        counts[key] = min(1 + sum(counts[x] for x in calls.get(key, ())), MAX_NODES + 1)
    nodes = nested_nodes(model.graph.node)
    return sum(counts.get((node.domain, node.op_type, node.overload), 1) for node in nodes)
