"""Reads a quantised `.tflite` file as a graph, or raises one error that lists every obstacle."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from einsmith.models.graph import Graph, Node, Tensor
from einsmith.models.graph import operators as op
from einsmith.models.tflite.dequantized import read_float_operator
from einsmith.models.tflite.flatbuffer import Operation, TfliteFile, read_file
from einsmith.models.tflite.moves import fold_negative_indices
from einsmith.models.tflite.operators import READERS
from einsmith.models.tflite.shapes import resolve_shapes
from einsmith.models.tflite.uses import (
    Dequantized,
    FileReading,
    OperatorUse,
    UnsupportedError,
    require,
)

# Keras works out these inputs, which only give a shape. The file also holds the answer.
_SHAPE_INPUTS = {"RESHAPE": 1, "EXPAND_DIMS": 1, "BROADCAST_TO": 1}
_SHAPE_INPUTS |= {"TRANSPOSE_CONV": 0, "FILL": 0, "ZEROS_LIKE": 0}
_TAKE_FLOATS = ("DEQUANTIZE", "READ_VARIABLE")
# Each of these only moves the elements of one input, whose position it has here.
_MOVED_INPUTS = dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "REVERSE_V2"), 0)
_MOVED_INPUTS |= {"SLICE": 0, "STRIDED_SLICE": 0, "SPLIT": 1, "SPLIT_V": 0, "UNPACK": 0}
_PLACES_SHOWN = 6


def is_tflite(path: Path) -> bool:
    return path.suffix.lower() in (".tflite", ".lite")


def _as_signed(file: TfliteFile) -> set[int]:
    """Makes each uint8 tensor int8, with its values 128 lower, and returns their numbers."""
    unsigned = {at for at, x in enumerate(file.tensors) if x.type == "UINT8"}
    for at in unsigned:
        stored = file.tensors[at]
        values = None if stored.values is None else (stored.values ^ 128).view(np.int8)
        zero_points = stored.zero_points - 128
        file.tensors[at] = stored._replace(type="INT8", values=values, zero_points=zero_points)
    return unsigned


def _role(stem: str, at: int, ends: tuple[int, ...]) -> str:
    return f"{stem} {at}" if ends[1:] else stem


def _note_if_unsigned(reading: FileReading, index: int, role: str) -> None:
    if index in reading.unsigned:
        reading.notes.append(f"the file's {role} is uint8; the C's is int8, each element 128 less")


def _integer_input(reading: FileReading, index: int, role: str) -> int:
    """Returns the tensor that the C takes, which comes after any conversion from floating point."""
    file = reading.file
    readers = [x for x in file.operations if index in x.inputs and x.kind != "SHAPE"]
    match file.tensors[index].type, readers:
        case "FLOAT32", [Operation("QUANTIZE" | "CAST" as kind, _, (inner,))]:
            reading.notes.append(f"the file's {role} is float32; the C takes it after its {kind}")
            file.tensors[inner] = file.tensors[inner]._replace(name=file.tensors[index].name)
            index = inner
    _note_if_unsigned(reading, index, role)
    return index


def _integer_output(reading: FileReading, index: int, role: str) -> Tensor:
    stored = reading.file.tensors[index]
    require(index in reading.written or stored.values is not None, "nothing writes it")
    if not (view := reading.floats.get(index)):
        _note_if_unsigned(reading, index, role)
        return reading.levels(index)
    require(view.reals is None, "a float32 function comes after its DEQUANTIZE")
    reading.notes.append(f"the file's {role} is float32; the C gives it before its DEQUANTIZE")
    named = replace(view.source, name=stored.name, values=None)
    reading.writers[named] = Node("RESHAPE", op.Reshape(), (view.source,), (named,), role)
    return named


def _needed(file: TfliteFile, given: set[int]) -> list[tuple[int, Operation]]:
    wanted, kept = {*file.outputs} - given, []
    for at, operation in reversed(list(enumerate(file.operations))):
        if wanted.intersection(operation.outputs) or not operation.outputs:
            kept.append((at, operation))
            ignored = _SHAPE_INPUTS.get(operation.kind)
            wanted |= {x for place, x in enumerate(operation.inputs) if place != ignored} - given
    return kept[::-1]


def _read_float_move(use: OperatorUse, at: int) -> None:
    """Moves the integers that a float tensor came from, and leaves the results dequantised."""
    reading, tensors = use.reading, use.reading.file.tensors
    source, reals = reading.floats[use.inputs[at]]
    kind, numbers = source.dtype.name.upper(), np.array([[source.scale], [source.zero_point]])
    given, *made = range(len(tensors), len(tensors) + 1 + len(use.outputs))
    for index in (use.inputs[at], *use.outputs):
        tensors.append(
            tensors[index]._replace(type=kind, scales=numbers[0], zero_points=numbers[1])
        )
    use.add(op.Reshape(), [source], reading.levels(given))
    reading.written.add(given)
    inputs = (*use.inputs[:at], given, *use.inputs[at + 1 :])
    _read(OperatorUse(reading, Operation(use.kind, inputs, (*made,), use.options), use.place))
    for index, levels in zip(use.outputs, made, strict=True):
        reading.floats[index] = Dequantized(reading.levels(levels), reals)


def _read(use: OperatorUse) -> None:
    stored = [use.reading.file.tensors[x] for x in use.outputs]
    is_fresh = use.reading.written.isdisjoint(use.outputs) and len({*use.outputs}) == len(stored)
    require(is_fresh and all(x.values is None for x in stored), "its output already has a value")
    is_float = any(x.type == "FLOAT32" for x in stored) and use.kind not in _TAKE_FLOATS
    views = [at for at, x in enumerate(use.inputs) if x in use.reading.floats]
    if is_float and views == [_MOVED_INPUTS.get(use.kind)]:
        _read_float_move(use, *views)
    elif is_float and (use.kind in READERS or views):
        read_float_operator(use)
    else:
        require(use.kind in READERS, "this operator is not supported")
        if operator := READERS[use.kind](use):
            use.add(operator, use.read, use.output)


def _live(reading: FileReading, graph: Graph) -> tuple[Node, ...]:
    wanted, kept = set(graph.results), []
    for node in reversed(dict.fromkeys(reading.writers.values())):
        if wanted.intersection(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return tuple(kept[::-1])


def _refusal(path: Path, obstacles: dict[tuple[str, str], list[str]]) -> ValueError:
    lines = []
    for (kind, problem), places in obstacles.items():
        more = f" and {len(places) - _PLACES_SHOWN:,} more" * (len(places) > _PLACES_SHOWN)
        listed = f"{', '.join(places[:_PLACES_SHOWN])}{more}"
        where = f"node{'s' * (len(places) > 1)} {listed}, {kind}" if kind else listed
        lines.append(f"\n  {where}: {problem}")
    is_float = any("float32" in problem for _, problem in obstacles)
    advice = "\nconvert it with full integer quantisation, to int8" * is_float
    return ValueError(f"{path} cannot be compiled:{''.join(lines)}{advice}")


def read_tflite(path: Path, notes: list[str]) -> Graph:
    file = read_file(path)
    if not (file.inputs and file.outputs):
        raise ValueError(f"{path} has no {'output' if file.inputs else 'input'}")
    if resolve_shapes(file):
        notes.append("the file leaves shapes open; the C follows LiteRT, and TFLite Micro does not")
    fold_negative_indices(file)
    reading, inputs, outputs = FileReading(file, notes, _as_signed(file)), [], []
    obstacles: dict[tuple[str, str], list[str]] = defaultdict(list)

    failed: set[int] = set()  # The nodes that write these are among the obstacles.

    @contextmanager
    def noting(place: str, kind: str = "") -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except UnsupportedError as error:
            obstacles[kind, str(error)].append(place)

    for at, index in enumerate(file.inputs):
        with noting(role := _role("input", at, file.inputs)):
            index = _integer_input(reading, index, role)
            is_free = index not in reading.written and file.tensors[index].values is None
            reading.written.add(index)
            require(is_free, "it already has a value")
            inputs.append(reading.levels(index))
    for at, operation in _needed(file, reading.written):
        failed.update(operation.outputs)
        # The QUANTIZE after a float operator is no obstacle of its own.
        if operation.kind != "QUANTIZE" or failed.isdisjoint(operation.inputs):
            with noting(str(at), operation.kind):
                _read(OperatorUse(reading, operation, f"node {at}"))
                failed.difference_update(operation.outputs)
        reading.written.update(operation.outputs)
    for at, index in (x for x in enumerate(file.outputs) if x[1] not in failed):
        with noting(role := _role("output", at, file.outputs)):
            outputs.append(_integer_output(reading, index, role))
    if obstacles:
        raise _refusal(path, obstacles)
    graph = Graph(tuple(inputs), (), tuple(outputs), tuple(reading.state.values()))
    return replace(graph, nodes=_live(reading, graph))
