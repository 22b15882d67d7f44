"""Reads a `.tflite` file's tensors and operators as plain records."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from einsmith.extras import how_to_install
from einsmith.ir.dtypes import Array
from einsmith.models.graph.graphs import MAX_RANK

MOST_BYTES = 1 << 26
MOST_TENSORS = 10_000
_BUILTIN_CODE_FIELD = 10  # This is its offset in the vtable of an OperatorCode.
_TYPES = {"INT8": "i1", "UINT8": "u1", "INT32": "<i4", "INT64": "<i8"}
_OPTIONS = (
    "Padding StrideH StrideW DilationHFactor DilationWFactor FilterHeight FilterWidth Axis Alpha "
    "Beta FusedActivationFunction WeightsFormat BeginMask EndMask EllipsisMask NewAxisMask "
    "ShrinkAxisMask Offset"
)


class TfliteTensor(NamedTuple):
    name: str
    type: str  # It is the schema's name for it.
    shape: tuple[int, ...]
    scales: Array
    zero_points: Array
    values: "Array | None"
    is_plain: bool  # A plain tensor is neither sparse nor a variable.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Operation(NamedTuple):
    kind: str
    inputs: tuple[int, ...]  # One that is left out is -1.
    outputs: tuple[int, ...]
    options: dict[str, Any]


class TfliteFile(NamedTuple):
    tensors: list[TfliteTensor]
    operations: list[Operation]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def _names_in(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if isinstance(value, int)}


def _vector(table: Any, field: str, dtype: type, most: int = MOST_BYTES) -> Array:
    length = getattr(table, f"{field}Length")() if table else 0
    if length > most:
        raise IndexError(field)
    return np.asarray(getattr(table, f"{field}AsNumpy")() if length else [], dtype)


def _tensor(model: Any, tensor: Any, types: dict[int, str]) -> TfliteTensor:
    kind, numbers = types.get(tensor.Type(), "UNKNOWN"), tensor.Quantization()
    shape, values = tuple(_vector(tensor, "Shape", int, MAX_RANK).tolist()), None
    if tensor.Buffer() >= model.BuffersLength():
        raise IndexError("buffer")
    content = _vector(model.Buffers(tensor.Buffer()), "Data", np.uint8)
    is_plain = not (tensor.Sparsity() or tensor.IsVariable())
    if content.size and kind in _TYPES and is_plain:
        values = content.view(_TYPES[kind]).reshape(shape)
    scales, zeros = _vector(numbers, "Scale", np.float32), _vector(numbers, "ZeroPoint", np.int64)
    name = (tensor.Name() or b"")[-200:].decode(errors="replace")
    return TfliteTensor(name, kind, shape, scales, zeros, values, is_plain)


def _builtin_code(code: Any) -> int:
    """Returns the greater of the two fields, as TFLite does: a writer may set only one.

    The library's `BuiltinCode` gives the deprecated field for any code under 127.
    """
    table = code._tab
    at = table.Offset(_BUILTIN_CODE_FIELD)
    (newer,) = struct.unpack_from("<i", table.Bytes, table.Pos + at) if at else (0,)
    return int(max(newer, code.DeprecatedBuiltinCode()))


def _parsed(schema: Any, content: bytes) -> TfliteFile:
    model = schema.Model.GetRootAs(content)
    graph = model.Subgraphs(0)
    if max(graph.TensorsLength(), graph.OperatorsLength()) > MOST_TENSORS:
        raise OverflowError
    types, kinds = _names_in(schema.TensorType), _names_in(schema.BuiltinOperator)
    option_tables = _names_in(schema.BuiltinOptions)
    tensors = [_tensor(model, graph.Tensors(at), types) for at in range(graph.TensorsLength())]

    def indices(table: Any, field: str, least: int = 0) -> tuple[int, ...]:
        found = tuple(_vector(table, field, int, MOST_TENSORS).tolist())
        if not all(least <= x < len(tensors) for x in found):
            raise IndexError(field)
        return found

    operations = []
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        if operator.OpcodeIndex() >= model.OperatorCodesLength():
            raise IndexError("operator")
        code, options = model.OperatorCodes(operator.OpcodeIndex()), {}
        kind = kinds.get(number := _builtin_code(code), f"operator {number}")
        if kind == "CUSTOM":
            name = (code.CustomCode() or b"").decode(errors="replace")
            kind = f"the custom operator {name!r:.60}"
        table_name = option_tables.get(operator.BuiltinOptionsType(), "NONE")
        if (table := operator.BuiltinOptions()) and table_name != "NONE":
            typed = getattr(schema, table_name)()
            typed.Init(table.Bytes, table.Pos)
            options = {x: getattr(typed, x)() for x in _OPTIONS.split() if hasattr(typed, x)}
        ends = indices(operator, "Inputs", least=-1), indices(operator, "Outputs")
        operations.append(Operation(kind, *ends, options))
    return TfliteFile(tensors, operations, indices(graph, "Inputs"), indices(graph, "Outputs"))


def read_file(path: Path) -> TfliteFile:
    try:
        import tflite
    except ImportError:
        raise ValueError(f"to read {path}, {how_to_install('tflite')}") from None
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise ValueError(f"{path} has over {MOST_BYTES:,} bytes, which is the limit")
    if content[4:8] != b"TFL3":
        raise ValueError(f"{path} is not a TFLite model: it lacks the mark TFL3")
    try:
        return _parsed(tflite, content)
    except OverflowError:
        limit = f"{MOST_TENSORS:,} tensors or operators, which is the limit"
        raise ValueError(f"{path} has over {limit}") from None
    except (struct.error, AttributeError, IndexError, TypeError, ValueError):
        # The library follows the file's offsets unchecked, and fails in whichever way they lead.
        raise ValueError(f"{path} is truncated or damaged, at {len(content):,} bytes") from None
