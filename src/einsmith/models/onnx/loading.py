"""Loads a model with its own functions inlined and, unless asked, without its large weights."""

import os
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from einsmith.models.onnx.calls import nested_nodes

MAX_NODES = 1_000_000
MAX_BYTES_WITH_WEIGHTS = 1 << 28
MAX_KEPT_BYTES = 1 << 16
MAX_DEPTH = 100  # This is protobuf's own limit.

# These field numbers, from onnx.proto, lead to a tensor's elements.
_FIELDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": dict.fromkeys((4, 5, 7, 9, 10, 11), "elements"),
}
_RAW_DATA = 9
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def load_model(path: Path, with_weights: bool = False) -> onnx.ModelProto:
    try:
        length = path.stat().st_size
        is_too_long = with_weights and length > MAX_BYTES_WITH_WEIGHTS
        with path.open("rb") as file:
            is_whole = with_weights and not is_too_long
            kept = file.read(length) if is_whole else bytes(_stripped(file, length))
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


def _stripped(file: BinaryIO, end: int, message: str = "model", depth: int = 0) -> bytearray:
    """Returns the message between the file's position and `end`, without its weights.

    Protobuf's parser would hold two copies of them. Large raw tensors become external data in the
    file itself, so that a mask can still be read.
    """
    kept, elsewhere = bytearray(), b""
    while file.tell() < end:
        tag = _read_varint(file)
        field, wire_type = divmod(tag, 8)
        if not field or wire_type not in (_VARINT, _DELIMITED, *_FIXED_BYTES) or depth > MAX_DEPTH:
            raise ValueError("not a protobuf message")
        if wire_type == _VARINT:
            kept += _varint(tag) + _varint(_read_varint(file))
            continue
        length = _FIXED_BYTES.get(wire_type) or _read_varint(file)
        stop = file.tell() + length
        if stop > end:
            raise ValueError("a field runs past the end")
        inner = _FIELDS[message].get(field) if length > MAX_KEPT_BYTES else None
        if inner == "elements":
            if field == _RAW_DATA:
                name = os.fsencode(os.path.basename(file.name)).decode(errors="replace")
                place = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
                place.external_data.add(key="location", value=name)
                place.external_data.add(key="offset", value=str(file.tell()))
                elsewhere = place.SerializeToString()
            file.seek(stop)
            continue
        body = _stripped(file, stop, inner, depth + 1) if inner else file.read(length)
        kept += _varint(tag) + (_varint(len(body)) if wire_type == _DELIMITED else b"") + body
    return kept + elsewhere  # A later field overrides an earlier one.


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("a number does not end")


def _varint(number: int) -> bytes:
    digits = []
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])
