"""Leaves the weights out of a model's bytes. Protobuf's parser would hold two copies of them."""

import os
from typing import BinaryIO

from onnx import TensorProto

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


def without_weights(file: BinaryIO, end: int, message: str = "model", depth: int = 0) -> bytearray:
    """Returns the message that lies between the file's position and `end`.

    Large raw tensors become external data in the file itself, so that a mask can still be read.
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
                place = TensorProto(data_location=TensorProto.EXTERNAL)
                place.external_data.add(key="location", value=name)
                place.external_data.add(key="offset", value=str(file.tell()))
                elsewhere = place.SerializeToString()
            file.seek(stop)
            continue
        body = without_weights(file, stop, inner, depth + 1) if inner else file.read(length)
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
