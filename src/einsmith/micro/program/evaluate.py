"""Runs a loop program in NumPy, as the float model or as the reference for the integer C.

Whole loop nests run at once, on many rows. The last axis of every array counts the rows, and each
loop that is entered adds an axis in front, so that broadcasting does the rest.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einsmith.ir.dtypes import Array
from einsmith.micro.layers.nests import nests_of
from einsmith.micro.program.steps import (
    ArrayStore,
    Assign,
    Conditional,
    ExternalCall,
    KernelCall,
    Leaf,
    LoopProgram,
    LoopStep,
    Repeat,
    leaves,
    parts_of,
)
from einsmith.micro.program.values import (
    EXP_FRACTION_BITS,
    LOG_MANTISSA_BITS,
    ArrayLoad,
    Dot,
    FlatArray,
    Immediate,
    IndexedLoad,
    Indices,
    Linear,
    MaxReduction,
    Reduction,
    ScalarExpr,
    ScalarOp,
    TableLoad,
    Variable,
    points_in,
    split_rows,
)
from einsmith.models.graph.forests import Forest
from einsmith.models.graph.graphs import long_axes
from einsmith.models.graph.integer import QuantizedMultiplier

# Each takes int16 arrays of (rows, size), and the shape of one row.
Functions: TypeAlias = Mapping[str, Callable[[Sequence[Array], tuple[int, ...]], Array]]
# It holds the state that the last run left. An empty one stands for the initial state.
Memory: TypeAlias = dict[FlatArray, Array]

MAX_ELEMENTS = 1 << 25
_ELEMENTS_AT_ONCE = 1 << 18
_EXACT_IN_FLOAT64 = 1 << 53
_MEANINGS: WeakKeyDictionary[KernelCall, list[LoopStep]] = WeakKeyDictionary()


def _root(x: Array) -> Array:
    root = np.sqrt(x).astype(np.int64)
    return np.asarray(root - (root * root > x) + ((root + 1) ** 2 <= x))


def _log2(x: Array, fraction_bits: int) -> Array:
    """Takes an integer logarithm as the C does: each squaring of the mantissa gives a bit."""
    point = LOG_MANTISSA_BITS[int(np.max(fraction_bits))]
    result = np.frexp(x)[1].astype(np.int64) - 1
    result -= x >> result == 0  # A float64 may have rounded it up to a power of two.
    mantissa = x << np.maximum(point - result, 0) >> np.maximum(result - point, 0)
    for _ in range(np.max(fraction_bits)):
        mantissa = mantissa * mantissa >> point
        carry = mantissa >> point + 1
        result, mantissa = 2 * result + carry, mantissa >> carry
    return np.asarray(result)


def _exp2(x: Array) -> Array:
    """Takes an integer exponential as the C does, by eight terms of the Taylor series."""
    whole, rest = x >> EXP_FRACTION_BITS, x & (1 << EXP_FRACTION_BITS) - 1
    power = rest * round(math.log(2) * 2**30) >> EXP_FRACTION_BITS
    mantissa = np.full_like(power, 1 << 30)
    for term in range(8, 0, -1):
        mantissa = (1 << 30) + (mantissa * power >> 30) // term
    return np.asarray(mantissa << np.maximum(whole - 30, 0) >> np.maximum(30 - whole, 0))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "negate": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "positive": lambda x: (x > 0).astype(np.int64),
    "exp": np.exp,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "normalise": lambda x, squares: x / np.sqrt(np.where(squares > 0, squares, 1)),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "log": np.log,
    "log_from_1": np.log,
    "sqrt": np.sqrt,
    "divide": lambda x, y: x / np.where(x == 0, 1, y),
    "share": lambda x, total: x / np.where(total > 0, total, 1),
    ">>": np.right_shift,
    "/": lambda x, y: np.sign(x) * (abs(x) // y),
    "*high": lambda x, y: (x >> 31) * y + ((x & 2**31 - 1) * y >> 31),
    "&": np.bitwise_and,
    "rescale": lambda x, *factor: QuantizedMultiplier(*factor).times(x),
    "root": _root,
    "log2": _log2,
    "exp2": _exp2,
}


def _meaning(call: KernelCall) -> list[LoopStep]:
    """Returns the loop nests whose results a kernel must give."""
    if call not in _MEANINGS:
        is_forest = isinstance(call.node.operator, Forest)
        _MEANINGS[call] = [] if is_forest else nests_of(call.node, call.inputs, call.output)
    return _MEANINGS[call]


def _windowed(memory: Array, address: Linear, scope: Indices) -> Array:
    """Reads what `locate` would pick, by strides, which are far faster than positions."""
    low, high = address.bounds
    before, after = max(0, -low), max(0, high + 1 - len(memory))
    if before or after:
        first, last = memory[:1].repeat(before, 0), memory[-1:].repeat(after, 0)
        memory = np.concatenate([first, memory, last])
    start = before + address.offset + sum(step * x.low for x, step in address.terms.items())
    shape = [x.count if address.step(x) else 1 for x in scope[::-1]]
    strides = [address.step(x) * memory.strides[0] for x in scope[::-1]]
    view = as_strided(memory[start:], (*shape, memory.shape[1]), (*strides, memory.strides[1]))
    return view.copy(order="K")


class Interpreter:
    """Runs loop programs. Subclasses observe or change a run by overriding its public methods."""

    def __init__(self, dtype: type, rows: int = 1, functions: Functions | None = None) -> None:
        self.dtype, self.rows, self.functions = dtype, rows, functions or {}
        self.memory: dict[FlatArray, Array] = {}  # Each has the shape (size, rows).
        self.scalars: dict[Variable, Any] = {}
        self.active: Array = np.ones(rows, bool)  # It marks the rows that take the current branch.
        self.known: dict[ScalarExpr, Array] = {}
        self.step: Leaf | None = None  # This one is being performed.

    def start(self, program: LoopProgram, inputs: Array) -> None:
        """Loads rows that each hold the inputs and then the state, end to end."""
        parts = split_rows(inputs, program.given).items()
        self.memory = {buffer: np.array(x.T, self.dtype, order="C") for buffer, x in parts}
        self.rows, self.active, self.scalars = len(inputs), np.ones(len(inputs), bool), {}

    def run(self, program: LoopProgram, inputs: Array) -> Array:
        self.start(program, inputs)
        with np.errstate(all="ignore"):
            self._run(program.steps)
        return np.hstack([self.memory[x].T for x in program.outputs])

    def _run(self, steps: Sequence[LoopStep]) -> None:
        for step in steps:
            if isinstance(step, Repeat):
                for count in range(step.counter.low, step.counter.high + 1):
                    self.scalars[step.counter] = count
                    self._run(step.steps)
            elif isinstance(step, Conditional):
                active, holds = self.active, self.scalars[step.condition] > 0
                for takes, arm in ((holds, step.then), (~holds, step.otherwise)):
                    self.active = active & takes
                    self._run(arm)
                self.active = active
            else:
                self.perform(step)

    def perform(self, step: Leaf) -> None:
        self.step = step
        if isinstance(step, Assign):
            self.assign(step)
        elif isinstance(step, ArrayStore):
            self.store(step)
        elif isinstance(step, KernelCall) and isinstance(forest := step.node.operator, Forest):
            self.memory[step.output] = forest(self.memory[step.inputs[0]].T).T
        elif isinstance(step, KernelCall):
            self._run(_meaning(step))
        else:
            self.call(step)

    def assign(self, step: Assign) -> None:
        values = np.broadcast_to(self.tabulate(step.value, ()), self.rows).astype(np.int64)
        before = self.scalars.get(step.variable, values)
        self.scalars[step.variable] = np.where(self.active, values, before)

    def call(self, step: ExternalCall) -> None:
        """Calls the user's function. One that is not supplied returns its first argument."""
        arguments = [self.memory[x].T for x in step.arguments]
        result = arguments[0].copy()
        if (function := self.functions.get(step.function)) and self.active.any():
            is_scaled = self.dtype is np.float64 and not step.result.is_whole
            peak = max(abs(x[self.active]).max() for x in arguments) or 1.0
            scale = 2.0 ** math.ceil(math.log2(peak) - 13) if is_scaled else 1
            integers = [np.rint(x[self.active] / scale).astype(np.int16) for x in arguments]
            result[self.active] = function(integers, step.shape) * scale
        self.memory[step.result] = result.T

    def store(self, step: ArrayStore) -> None:
        if step.buffer not in self.memory:
            self.memory[step.buffer] = np.zeros((step.buffer.size, self.rows), self.dtype)
        memory, shape = self.memory[step.buffer], (*(x.count for x in step.over[::-1]), self.rows)
        values = np.broadcast_to(self.tabulate(step.value, step.over), shape)
        at = self.locate(step.address, step.over)
        total = values + memory[at] if step.terms else values
        memory[at] = total if self.active.all() else np.where(self.active, total, memory[at])

    def locate(self, address: Linear, scope: Indices, size: int | None = None) -> Any:
        at = self.linear(address, scope)
        if size is not None:
            at = np.clip(at, 0, size - 1)  # Outside the buffer, a guard discards what is read.
        return at[..., 0] if at.shape[-1] == 1 else (at, np.arange(self.rows))

    def linear(self, linear: Linear, scope: Indices) -> Array:
        total = np.full((1,) * (len(scope) + 1), linear.offset)
        for variable, step in linear.terms.items():
            if variable in scope:
                trailing = (1,) * (scope.index(variable) + 1)
                values = np.arange(variable.low, variable.high + 1).reshape(-1, *trailing)
            else:
                values = self.scalars[variable]
            total = total + step * values
        return total

    def tabulate(self, expression: ScalarExpr, scope: Indices) -> Array:
        """Evaluates with an axis for each variable, the last first, and one for the rows."""
        self.known = {}
        return self._value(expression, scope)

    def _value(self, expression: ScalarExpr, scope: Indices) -> Array:
        if expression not in self.known:
            values = np.atleast_1d(self.compute(expression, scope))
            while values.ndim > 1 and len(values) == 1:  # Outer loops can then use it too.
                values = values[0]
            self.known[expression] = values
        return self.known[expression]

    def compute(self, expression: ScalarExpr, scope: Indices) -> Any:
        match expression:
            case Immediate(value):
                return self.dtype(value)
            case Linear():
                return self.linear(expression, scope)
            case ArrayLoad(buffer, address) if expression.is_constant:
                assert buffer.values is not None
                return buffer.values.take(self.linear(address, scope), mode="clip")
            case ArrayLoad(buffer, address) if all(x in scope for x in address.terms):
                return _windowed(self.memory[buffer], address, scope)
            case ArrayLoad(buffer, address):
                return self.memory[buffer][self.locate(address, scope, buffer.size)]
            case IndexedLoad(buffer, position):
                at = self._value(position, scope)
                if buffer.role == "constant":
                    return np.take(np.asarray(buffer.values), at)
                return self.memory[buffer][at, np.arange(self.rows)]
            case ScalarOp(function, operands):
                return _FUNCTIONS[function](*(self._value(x, scope) for x in operands))
            case TableLoad(table, origin, position):
                assert table.values is not None
                at = self._value(position, scope)
                below, above = (table.values[(at >> 8) + origin + x] for x in (0, 1))
                return below + ((above - below) * (at & 255) + 128 >> 8)
            case MaxReduction(over, body, locates, guards):
                values = self.inside(body, scope, over)
                if guards:
                    values = np.where(self.unpadded(expression, scope), values, values.min())
                outer = values.shape[len(over) :]
                values = np.broadcast_to(values, (*(x.count for x in over), *outer))
                values = values.reshape(-1, *outer)
                return values.argmax(axis=0) if locates else values.max(axis=0)
            case Dot():
                return self._value(expression.start, scope) + self._sum(expression, scope)

    def inside(self, expression: ScalarExpr, scope: Indices, over: Indices) -> Array:
        """Evaluates a reduction's operand at full rank, with the reduction's axes first."""
        values = self._value(expression, scope + over[::-1])
        return values.reshape((1,) * (len(scope + over) + 1 - values.ndim) + values.shape)

    def _sum(self, dot: Dot, scope: Indices) -> Array:
        left, right = (self.inside(x, scope, dot.over) for x in dot.sides)
        return self.contract(dot, left * self.unpadded(dot, scope) if dot.guards else left, right)

    def unpadded(self, reduction: Reduction, scope: Indices) -> Any:
        """Returns 1 for each term that lies clear of the padding, and 0 for the others."""
        places = [(self.inside(x, scope, reduction.over), n) for x, n in reduction.guards]
        return math.prod((at >= 0) & (at < extent) for at, extent in places)

    def contract(self, dot: Dot, left: Array, right: Array) -> Array:
        shape = np.broadcast_shapes(left.shape, right.shape)
        repeats = points_in(dot.over) // math.prod(shape[: len(dot.over)])
        is_fast = self.dtype is np.float64 or dot.magnitude < _EXACT_IN_FLOAT64 // 2
        arguments: list[Any] = []
        for operand in (left, right):
            values = operand.squeeze().astype(float if is_fast else np.int64, copy=False)
            arguments += [values, long_axes(operand.shape)]
        kept = [axis for axis in range(len(dot.over), len(shape)) if shape[axis] > 1]
        total = np.einsum(*arguments, kept, optimize=math.prod(shape) > 1 << 16)
        return np.asarray(total, self.dtype).reshape(shape[len(dot.over) :]) * repeats


def table_of(expression: ScalarExpr, variables: Indices) -> Array:
    """Returns a constant real expression's values, with an axis for each variable."""
    with np.errstate(all="ignore"):
        values = Interpreter(np.float64).tabulate(expression, variables[::-1])
    return np.broadcast_to(values, (*(x.count for x in variables), 1))[..., 0]


def _array_sizes(step: Leaf) -> Iterator[int]:
    """Yields the size of each array that the step works out for one row."""
    parts = parts_of(step)
    looped = {x for part in parts if isinstance(part, Reduction) for x in part.over}
    looped.update(step.over if isinstance(step, ArrayStore) else ())
    for part in parts:
        if not (part.is_constant and looped.issuperset(part.variables)):
            yield math.prod(x.count for x in part.variables if x in looped)


def elements_per_row(steps: Sequence[LoopStep]) -> int:
    """Returns the size of all the arrays that the steps work out, in all their rounds."""
    total = 0
    for step in steps:
        if isinstance(step, Repeat):
            total += step.counter.count * elements_per_row(step.steps)
        elif isinstance(step, Conditional):
            total += elements_per_row(step.then + step.otherwise)
        else:
            total += sum(_array_sizes(step))
    return total


def batches(program: LoopProgram, inputs: Array) -> Iterator[Array]:
    """Yields as many rows at a time as keep every intermediate array small."""
    sizes = [program.elements // 4]
    sizes += [size for step in leaves(program.steps) for size in _array_sizes(step)]
    if max(sizes) > MAX_ELEMENTS:
        raise ValueError(
            f"a step of the model reads over {MAX_ELEMENTS:,} elements, which is the limit"
        )
    meanings = [step for call in program.kernel_calls for step in _meaning(call)]
    sizes += [size for step in leaves(meanings) for size in _array_sizes(step)]
    count = max(1, _ELEMENTS_AT_ONCE // max(1, *sizes))
    return (inputs[first : first + count] for first in range(0, len(inputs), count))


def run(machine: Interpreter, program: LoopProgram, inputs: Array) -> Array:
    """Runs rows that are independent, since each holds any state that it starts from."""
    return np.concatenate([machine.run(program, rows) for rows in batches(program, inputs)])


def _calls(
    machine: Interpreter, program: LoopProgram, inputs: Array, memory: Memory
) -> Iterator[tuple[Array, Array]]:
    """Yields each row with the state that it met, and its outputs."""
    for given in inputs:
        row = np.hstack(
            [given, *(np.asarray(memory.get(x, x.values)).ravel() for x in program.state)]
        )
        yield row, machine.run(program, row[None])
        memory |= {x: machine.memory[x] for x in program.state}


def run_in_turn(
    machine: Interpreter, program: LoopProgram, inputs: Array, memory: Memory | None = None
) -> Array:
    """Runs rows of inputs as consecutive calls, from the state in `memory` or the initial one."""
    if not program.state:
        return run(machine, program, inputs)
    calls = _calls(machine, program, inputs, {} if memory is None else memory)
    return np.vstack([outputs for _, outputs in calls])


def with_state(program: LoopProgram, inputs: Array) -> Array:
    """Adds to each row the state that the float model has after the rows before it."""
    if not program.state:
        return inputs
    return np.array([row for row, _ in _calls(Interpreter(np.float64), program, inputs, {})])


def in_floats(program: LoopProgram, inputs: Array, functions: Functions | None = None) -> Array:
    return run(Interpreter(np.float64, functions=functions), program, inputs)
