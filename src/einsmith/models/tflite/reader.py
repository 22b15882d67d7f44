"""Reads an int8 `.tflite` file as a graph, or raises one error that lists every obstacle."""

from pathlib import Path

import numpy as np

from einsmith.models.graph import Graph, Node, Tensor
from einsmith.models.tflite.flatbuffer import Operation, TfliteFile, read_file
from einsmith.models.tflite.operators import READERS
from einsmith.models.tflite.uses import OperatorUse, UnsupportedError, as_levels, require

# Keras works out a reshape's target with these. The file also holds the answer.
_SHAPE_ONLY = ("RESHAPE", "EXPAND_DIMS")


def is_tflite(path: Path) -> bool:
    return path.suffix.lower() in (".tflite", ".lite")


def _integer_ends(file: TfliteFile, notes: list[str]) -> tuple[int, int]:
    """Returns the input and the output, inside any conversion from and to floating point."""
    (first,), (last,) = file.inputs, file.outputs
    readers = [x for x in file.operations if first in x.inputs and x.kind != "SHAPE"]
    writers = [x for x in file.operations if last in x.outputs]
    match readers:
        case [Operation("QUANTIZE", _, (inner,))] if file.tensors[first].type == "FLOAT32":
            first = inner
            notes.append("the file's input is float32; the C takes it after its QUANTIZE")
    match writers:
        case [Operation("DEQUANTIZE", (inner,))] if inner >= 0:
            last = inner
            notes.append("the file's output is float32; the C gives it before its DEQUANTIZE")
    for role, index in (("input", first), ("output", last)):
        if file.tensors[index].type == "UINT8":
            notes.append(f"the file's {role} is uint8; the C's is int8, each element 128 less")
    return first, last


def _needed(file: TfliteFile, first: int, last: int) -> list[tuple[int, Operation]]:
    wanted, kept = {last} - {first}, []
    for at, operation in reversed(list(enumerate(file.operations))):
        if wanted.intersection(operation.outputs):
            kept.append((at, operation))
            wanted |= {*operation.inputs[: 1 if operation.kind in _SHAPE_ONLY else None]} - {first}
    return kept[::-1]


def read_tflite(path: Path, notes: list[str]) -> Graph:
    file = read_file(path)
    if (len(file.inputs), len(file.outputs)) != (1, 1):
        counts = f"{len(file.inputs)} and {len(file.outputs)}"
        raise ValueError(f"{path}: a model needs one input and one output, not {counts}")
    first, last = _integer_ends(file, notes)
    tensors: dict[int, Tensor] = {}
    nodes, problems, written = [], [], {first}
    for at, operation in _needed(file, first, last):
        use = OperatorUse(file, operation, tensors)
        try:
            require(operation.kind in READERS, "this operator is not supported")
            with np.errstate(over="ignore"):
                operator = READERS[operation.kind](use)
            ready = [tensors.get(x) for x in operation.inputs if x in written]
            require(all(x in ready or x.values is not None for x in use.read), "it runs too early")
            is_fresh = written.isdisjoint(operation.outputs) and use.output.values is None
            require(is_fresh, "its output already has a value")
            place = f"node {at}"
            nodes.append(Node(operation.kind, operator, tuple(use.read), (use.output,), place))
        except UnsupportedError as error:
            problems.append(f"\n  node {at}, {operation.kind}: {error}")
        written.update(operation.outputs)
    if problems:
        is_float = file.tensors[first].type == "FLOAT32"
        advice = "\nconvert it with full integer quantisation, to int8" * is_float
        count = f"{len(problems)} node{'s' * (len(problems) > 1)}"
        raise ValueError(f"{path} has {count} that cannot be compiled:{''.join(problems)}{advice}")
    try:
        ends = [tensors.setdefault(x, as_levels(file.tensors[x], True)) for x in (first, last)]
        require(last in written and ends[0].values is None, "its input does not reach its output")
    except UnsupportedError as error:
        raise ValueError(f"{path}: {error}") from None
    return Graph((ends[0],), tuple(nodes), (ends[1],))
