"""Lowers the TFLite operators that keep state: variables, LSTM and SVDF."""

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.graph import State, Tensor, integer
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import Operator
from einsmith.models.graph.integer import Int8Convolution, Requantize, WindowAxis
from einsmith.models.tflite.dequantized import quantized, quantizing, table_of
from einsmith.models.tflite.flatbuffer import Operation, TfliteFile, TfliteTensor
from einsmith.models.tflite.functions import LEVELS
from einsmith.models.tflite.moves import joined, viewed
from einsmith.models.tflite.products import bias_of, dense
from einsmith.models.tflite.uses import (
    BYTES,
    FUSED_TANH,
    INTEGERS,
    Dequantized,
    OperatorUse,
    as_levels,
    checked_factor,
    range_of,
    require,
    require_type,
    shaped,
)

_GATES = (0, 1, 3, 2)  # The file has them in the order input, forget, cell, output.


def variable_of(handle: Operation) -> Hashable:
    return handle.options.get("Container") or b"", handle.options.get("SharedName")


def read_handle(use: OperatorUse) -> None:
    require(len(use.outputs) == 1, "it has not exactly one output")
    use.reading.handles[use.outputs[0]] = variable_of(use.operation)


def initial_values(file: TfliteFile) -> dict[Hashable, TfliteTensor]:
    """Returns the constant that CALL_ONCE gives each variable."""
    initial = {}
    for graph in file.initialisers:
        handles = {x.outputs: variable_of(x) for x in graph.operations if x.kind == "VAR_HANDLE"}
        for kind, inputs, _, _ in (x for x in graph.operations if x.kind != "VAR_HANDLE"):
            is_assignment = kind == "ASSIGN_VARIABLE" and len(inputs) == 2 and inputs[:1] in handles
            is_constant = is_assignment and graph.tensors[inputs[1]].values is not None
            require(is_constant, f"CALL_ONCE runs a {kind}, and may only assign constants")
            initial[handles[inputs[:1]]] = graph.tensors[inputs[1]]
    return initial


def read_call_once(use: OperatorUse) -> None:
    use.reading.initial |= initial_values(use.reading.file)


def _variable(use: OperatorUse) -> Hashable:
    require(use.has(0) and use.inputs[0] in use.reading.handles, "it names no variable")
    return use.reading.handles[use.inputs[0]]


def _held_as(use: OperatorUse) -> Tensor:
    """Returns a variable's format. A float one is held as the QUANTIZE after it would give it."""
    if use.stored_output.type != "FLOAT32":
        return use.output
    file = use.reading.file
    readers = [x for x in file.operations if use.outputs[0] in x.inputs]
    is_quantized = [(x.kind, len(x.outputs)) for x in readers] == [("QUANTIZE", 1)]
    require(is_quantized, "it is float32, and more than a QUANTIZE reads it")
    return as_levels(file.tensors[readers[0].outputs[0]])


def _converted(use: OperatorUse, value: Tensor | Dequantized, like: Tensor) -> Tensor:
    source = value.source if isinstance(value, Dequantized) else value
    require(source.size == like.size, "its variable changes size")
    if isinstance(value, Dequantized):
        return use.add(quantizing(value, like), [source], shaped(like, like.shape))
    require(source.dtype == like.dtype, "its variable changes type")
    return use.add(op.Reshape(), [source], shaped(like, like.shape))


def read_variable(use: OperatorUse) -> Operator | None:
    reading, variable, like = use.reading, _variable(use), _held_as(use)
    is_float = use.stored_output.type == "FLOAT32"
    if variable not in reading.assigned:
        initial = np.full(like.shape, like.zero_point)
        if stored := reading.initial.get(variable):
            require_type(stored, (use.stored_output.type,))
            require(stored.size == like.size, "its variable changes size")
            initial = np.asarray(stored.values).reshape(like.shape)
            initial = quantized(initial, like) if is_float else initial
        before = replace(like, name="variable")
        reading.state[variable] = State(before, before, initial)
        reading.assigned[variable] = Dequantized(before) if is_float else before
    value = _converted(use, reading.assigned[variable], like)
    if is_float:
        reading.floats[use.outputs[0]] = Dequantized(value)
        return None
    use.read = [value]
    return op.Reshape()


def read_assignment(use: OperatorUse) -> None:
    reading, variable = use.reading, _variable(use)
    view = reading.floats.get(use.inputs[-1])
    value = reading.assigned[variable] = view or use.input(1, INTEGERS)
    if state := reading.state.get(variable):
        reading.state[variable] = state._replace(after=_converted(use, value, state.before))


def _own_state(use: OperatorUse, at: int, name: str, types: tuple[str, ...], size: int) -> Tensor:
    """Checks the variable tensor in which an operator keeps its state."""
    require_type(stored := use.stored(at), types)
    is_own = stored.is_variable and use.inputs[at] not in use.reading.state
    require(is_own and stored.size == size, f"input {at} is not its own variable of {size}")
    tensor = as_levels(stored)
    require(tensor.dtype == np.int8 or not tensor.zero_point, "its int16 state has a zero point")
    return replace(tensor, name=name)


def _keep(use: OperatorUse, at: int, before: Tensor, after: Tensor) -> None:
    initial = np.full(before.shape, before.zero_point)
    use.reading.state[use.inputs[at]] = State(before, after, initial)


def _matrix(use: OperatorUse, at: int, kind: str = "INT8") -> tuple[Array, float]:
    values, stored = use.constant(at, kind), use.stored(at)
    is_plain = values.ndim == 2 and len(stored.scales) == 1 and not stored.zero_points.any()
    require(is_plain and stored.scales[0] >= 0, f"input {at} is not a matrix with one scale")
    return values, float(stored.scales[0])


def _gates(use: OperatorUse, first: int, source: Tensor, bias: Array) -> Int8Convolution:
    """Returns one dense layer for all four gates."""
    matrices, scales = zip(*(_matrix(use, first + x) for x in _GATES), strict=True)
    fits = {x.shape for x in matrices} == {(len(bias) // 4, source.shape[-1])}
    require(fits, "its weights do not fit its input and state")
    products = source.scale * np.repeat(scales, len(bias) // 4)
    is_wide = source.dtype != np.int8
    require(not is_wide or (products < 2**-5).all(), "its weights' scales are too coarse")
    requantize = Requantize(checked_factor(products * 4096), 0, -32_768, 32_767)
    return dense(1, np.vstack(matrices), bias, source, requantize, is_wide)


def check_lstm(operation: Operation) -> None:
    given = {at for at, x in enumerate(operation.inputs) if x >= 0}
    extras = {"a coupled input gate": 1 not in given, "peepholes": 10 in given}
    extras |= {"a projection": 16 in given, "layer normalisation": 21 in given}
    found = " and ".join(x for x, is_there in extras.items() if is_there)
    require(not found, f"it has {found}, which TFLite Micro does not run")
    activation = operation.options.get("FusedActivationFunction")
    require(activation == FUSED_TANH, "its activation is not tanh")


def read_lstm(use: OperatorUse) -> None:
    check_lstm(use.operation)
    source, output = use.input(), use.output
    fits = len(source.shape) == len(output.shape) == 3 and source.shape[:2] == output.shape[:2]
    require(fits, f"{source.shape} and {output.shape} are not alike sequences")
    is_time_major, units = bool(use.options.get("TimeMajor")), output.shape[2]
    shape = source.shape[is_time_major], units
    hidden = shaped(
        _own_state(use, 18, "hidden", (source.dtype.name.upper(),), math.prod(shape)), shape
    )
    cell = shaped(_own_state(use, 19, "cell", ("INT16",), math.prod(shape)), shape)
    power = round(math.log2(cell.scale)) + 12
    require(-15 < power < 12, f"its cell state has the scale {cell.scale:g}")
    bias = np.concatenate([bias_of(use, 12 + x, source, units) for x in _GATES])
    clip = max(0.0, use.options.get("CellClip", 0.0))
    layer = integer.Lstm(
        _gates(use, 1, source, bias),
        _gates(use, 5, hidden, 0 * bias),
        checked_factor(2**-30 / cell.scale),
        int(min(clip / cell.scale, 32_767)) if clip else None,
        integer.Sigmoid(True, 3 << max(0, power), max(0, -power)),
        Requantize(
            checked_factor(2**-30 / hidden.scale), hidden.zero_point, *range_of(hidden.dtype)
        ),
        is_time_major,
    )
    after = shaped(hidden, shape), shaped(cell, shape)
    use.add(layer, [source, hidden, cell], output, *after)
    _keep(use, 18, hidden, after[0])
    _keep(use, 19, cell, after[1])


def read_svdf(use: OperatorUse) -> Operator:
    """Lowers an SVDF to a dense layer, a history of its outputs, and a depthwise filter on that."""
    source, output, rank = use.input(0, BYTES), use.output, use.options.get("Rank", 0)
    (features, feature_scale), kind = _matrix(use, 1), use.stored(2).type
    weights, weight_scale = _matrix(use, 2, kind if kind == "INT16" else "INT8")
    (filters, length), batch = weights.shape, source.size // features.shape[1]
    fits = source.shape == (batch, features.shape[1]) and len(features) == filters
    require(fits and rank > 0 and not filters % rank, "its weights do not fit its input and rank")
    units = filters // rank
    use.gives((batch, units))
    memory = _own_state(use, 4, "history", (kind,), batch * filters * length)

    # The newest features have the units last, so that each unit's taps lie in one channel.
    features = features.reshape(units, rank, -1).swapaxes(0, 1).reshape(filters, -1)
    real = source.scale * feature_scale / memory.scale
    requantize = Requantize(checked_factor(np.full(filters, real)), 0, *range_of(memory.dtype))
    layer = dense(batch, features, np.zeros(filters, np.int64), source, requantize)
    newest = use.add(layer, [source], shaped(replace(memory, zero_point=0), (batch, 1, filters)))
    if memory.zero_point:  # TFLite Micro adds it after clamping, and lets the sum wrap.
        table = table_of((LEVELS + memory.zero_point + 128) % 256 - 128, memory)
        newest = use.add(table, [newest], shaped(memory, newest.shape))
    history = newest
    if length > 1:
        before = shaped(memory, (batch, length - 1, filters))
        history = shaped(memory, (batch, length, filters))
        use.add(joined([before.shape, newest.shape], 1, history.shape), [before, newest], history)
        _keep(use, 4, before, viewed(use, history, lambda x: x[:, 1:]))

    # TFLite Micro applies no activation to an integer SVDF.
    real = memory.scale * weight_scale / output.scale
    requantize = Requantize(checked_factor(np.full(units, real)), output.zero_point)
    taps = weights.reshape(units, rank, length).swapaxes(1, 2).reshape(units, 1, -1, 1)
    use.read, bias = [history], bias_of(use, 3, source, units)
    y, x = WindowAxis(batch, batch), WindowAxis(length * rank, 1, length * rank)
    return Int8Convolution(y, x, units, taps, bias, memory.zero_point, requantize)
