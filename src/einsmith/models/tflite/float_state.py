"""Rewrites a float file so that its state is passed in and out, as an ONNX model's is."""

from collections.abc import Hashable

import numpy as np

from einsmith.models.tflite.flatbuffer import Operation, TfliteFile, TfliteTensor
from einsmith.models.tflite.state import initial_values, variable_of

_STATE_INPUTS = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {18: "hidden", 19: "cell"},
    "SVDF": {4: "history"},
}


def with_state_passed(file: TfliteFile) -> tuple[TfliteFile, dict[int, int]]:
    """Returns the new file, and its inputs that are state, each with the output that follows it.

    All state starts at zero. An LSTM or an SVDF gives its next state as further outputs.
    """
    tensors, operations = list(file.tensors), list[Operation]()
    initial, pairs = initial_values(file), dict[int, int]()
    handles = {x.outputs: variable_of(x) for x in file.operations if x.kind == "VAR_HANDLE"}
    first: dict[Hashable, tuple[int, int | None]] = {}  # Each has its input, and its start.
    latest: dict[Hashable, int] = {}

    def added(like: TfliteTensor, name: str) -> int:
        tensors.append(like._replace(name=name, is_variable=False))
        return len(tensors) - 1

    def moved(kind: str, source: int, start: int | None) -> tuple[str, tuple[int, ...]]:
        """Returns the operator that adds or subtracts a variable's first value, and its inputs."""
        return ("RESHAPE", (source,)) if start is None else (kind, (source, start))

    for at, (kind, inputs, outputs, options) in enumerate(file.operations):
        variable = handles.get(inputs[:1])
        if variable and kind == "ASSIGN_VARIABLE" and len(inputs) == 2:
            latest[variable] = inputs[1]
        elif variable and kind == "READ_VARIABLE" and outputs:
            if variable in latest:
                kind, inputs = "RESHAPE", (latest[variable],)
            else:
                stored = initial.get(variable)
                start = added(stored, "") if stored and np.any(stored.values) else None
                first[variable] = added(tensors[outputs[0]], f"variable_{at}"), start
                (kind, inputs), latest[variable] = moved("ADD", *first[variable]), outputs[0]
        for place, name in _STATE_INPUTS.get(kind, {}).items():
            if place < len(inputs) and (own := tensors[inputs[place]]).is_variable:
                tensors[inputs[place]] = own._replace(name=f"{name}_{at}", is_variable=False)
                pairs[inputs[place]] = added(own, f"next_{name}_{at}")
                outputs += (pairs[inputs[place]],)
        operations.append(Operation(kind, inputs, outputs, options))
    for variable, (given, start) in first.items():
        pairs[given] = added(tensors[given], f"next_{tensors[given].name}")
        operations.append(Operation(*moved("SUB", latest[variable], start), (pairs[given],), {}))
    ends = (*file.inputs, *pairs), (*file.outputs, *pairs.values())
    return TfliteFile(tensors, operations, *ends), pairs
