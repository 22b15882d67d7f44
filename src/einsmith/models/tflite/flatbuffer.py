"""Reads a `.tflite` file's tensors and operators as plain records."""

import inspect
import math
import struct
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from einsmith.extras import how_to_install
from einsmith.ir.dtypes import Array
from einsmith.models.graph.graphs import MAX_RANK

MOST_BYTES = 1 << 26
MOST_TENSORS = 10_000
_MOST_INITIALISERS = 16
_BUILTIN_CODE_FIELD = 10  # This is its offset in the vtable of an OperatorCode.
_TYPES = {"INT8": "i1", "UINT8": "u1", "INT16": "<i2", "INT32": "<i4", "INT64": "<i8"}
_TYPES |= {"FLOAT16": "<f2", "FLOAT32": "<f4"}


class TfliteTensor(NamedTuple):
    name: str
    type: str  # It is the schema's name for it.
    shape: tuple[int, ...]
    scales: Array
    zero_points: Array
    values: "Array | None"
    is_sparse: bool
    is_variable: bool  # An LSTM or an SVDF keeps its state in such a tensor.
    quantized_axis: int
    open_axes: tuple[int, ...]  # Their extents depend on the inputs', and `shape` has a stand-in.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Operation(NamedTuple):
    kind: str
    inputs: tuple[int, ...]  # One that is left out is -1.
    outputs: tuple[int, ...]
    options: dict[str, Any]


class TfliteFile(NamedTuple):
    """The main graph of a file, or one that it calls."""

    tensors: list[TfliteTensor]
    operations: list[Operation]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    initialisers: "tuple[TfliteFile, ...]" = ()  # CALL_ONCE runs these before the first inference.


@cache
def _names_in(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if isinstance(value, int)}


def _vector(table: Any, field: str, dtype: type, most: int = MOST_BYTES) -> Array:
    length = getattr(table, f"{field}Length")() if table else 0
    if length > most:
        raise IndexError(field)
    return np.asarray(getattr(table, f"{field}AsNumpy")() if length else [], dtype)


def _content(buffer: Any) -> Array:
    """Returns a buffer's bytes, which may lie at an offset beyond the flatbuffer."""
    if buffer.Offset() <= 1:
        return _vector(buffer, "Data", np.uint8)
    if buffer.Offset() + buffer.Size() > len(buffer._tab.Bytes):
        raise IndexError("offset")
    return np.frombuffer(buffer._tab.Bytes, np.uint8, buffer.Size(), buffer.Offset())


def _tensor(model: Any, tensor: Any, types: dict[int, str]) -> TfliteTensor:
    kind, numbers = types.get(tensor.Type(), "UNKNOWN"), tensor.Quantization()
    shape, values = tuple(_vector(tensor, "Shape", int, MAX_RANK).tolist()), None
    if tensor.Buffer() >= model.BuffersLength():
        raise IndexError("buffer")
    content = _content(model.Buffers(tensor.Buffer()))
    is_sparse, is_variable = bool(tensor.Sparsity()), bool(tensor.IsVariable())
    if content.size and not (is_sparse or is_variable):
        if kind == "INT4":
            halves = np.column_stack([content << 4, content]).view(np.int8) >> 4
            values = halves.ravel()[: math.prod(shape)].reshape(shape)
        elif kind in _TYPES:
            values = content.view(_TYPES[kind]).reshape(shape)
    scales, zeros = _vector(numbers, "Scale", np.float32), _vector(numbers, "ZeroPoint", np.int64)
    name = (tensor.Name() or b"")[-200:].decode(errors="replace")
    axis = numbers.QuantizedDimension() if numbers else 0
    signature = _vector(tensor, "ShapeSignature", int, MAX_RANK)[: len(shape)]
    open_axes = tuple(np.flatnonzero(signature < 0).tolist())
    return TfliteTensor(
        name, kind, shape, scales, zeros, values, is_sparse, is_variable, axis, open_axes
    )


@cache
def _single_fields(table: type) -> list[str]:
    """Names the options that are one number or one text."""
    methods = {x: y for x, y in vars(table).items() if inspect.isfunction(y)}
    plain = [x for x, method in methods.items() if method.__code__.co_argcount == 1]
    return [x for x in plain if not x.endswith(("AsNumpy", "Length", "IsNone"))]


def _builtin_code(code: Any) -> int:
    """Returns the greater of the two fields, as TFLite does: a writer may set only one.

    The library's `BuiltinCode` gives the deprecated field for any code under 127.
    """
    table = code._tab
    at = table.Offset(_BUILTIN_CODE_FIELD)
    (newer,) = struct.unpack_from("<i", table.Bytes, table.Pos + at) if at else (0,)
    return int(max(newer, code.DeprecatedBuiltinCode()))


def _subgraph(schema: Any, model: Any, number: int) -> TfliteFile:
    if not 0 <= number < model.SubgraphsLength():
        raise IndexError("subgraph")
    graph = model.Subgraphs(number)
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
            options = {x: getattr(typed, x)() for x in _single_fields(typed.__class__)}
        ends = indices(operator, "Inputs", least=-1), indices(operator, "Outputs")
        operations.append(Operation(kind, *ends, options))
    return TfliteFile(tensors, operations, indices(graph, "Inputs"), indices(graph, "Outputs"))


def _parsed(schema: Any, content: bytes) -> TfliteFile:
    model = schema.Model.GetRootAs(content)
    main = _subgraph(schema, model, 0)
    calls = (x.options.get("InitSubgraphIndex") for x in main.operations if x.kind == "CALL_ONCE")
    called = list(dict.fromkeys(calls))
    if len(called) > _MOST_INITIALISERS:
        raise IndexError("subgraph")
    return main._replace(initialisers=tuple(_subgraph(schema, model, x or -1) for x in called))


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
