"""Turns a real loop program into an integer one, given each tensor's width."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.loops.arithmetic import PRECISIONS, ROOM, Fixed, at_least, clamp
from einsmith.micro.loops.calibration import Ranges
from einsmith.micro.loops.constants import Constants, known
from einsmith.micro.loops.precision import Needs
from einsmith.micro.loops.scaling import Scaler
from einsmith.micro.loops.steps import (
    Assign,
    Choose,
    Program,
    Repeat,
    Step,
    Store,
    buffers_of,
    leaves,
    without_dead_steps,
)
from einsmith.micro.loops.values import (
    Apply,
    Buffer,
    Expression,
    Greatest,
    Load,
    Number,
    Variable,
    bits_for,
    is_decision,
    signed_range,
)

_Range: TypeAlias = tuple[float, float]


def to_integers(values: Array, buffer: Buffer) -> Array:
    levels = np.rint(np.nan_to_num(values) / buffer.scale) + buffer.zero_point
    return np.asarray(np.clip(levels, *buffer.bounds).clip(-(2**62), 2**62), np.int64)


def to_reals(integers: Array, buffer: Buffer) -> Array:
    return np.asarray((integers.astype(np.int64) - buffer.zero_point) * buffer.scale)


def adjustable(program: Program) -> list[Buffer]:
    """The real tensors whose width can be chosen. A lone number has 16 bits or more, all that the
    user's C sees has 16, and the total of a sum has 32."""
    return [x for x in _unsettled(program) if x.size > 1 or x.role != "arena"]


def _unsettled(program: Program) -> list[Buffer]:
    stores = [x for x in leaves(program.steps) if isinstance(x, Store)]
    settled = {x.result for x in program.calls} | {x.buffer for x in stores if x.terms}
    heads = dict.fromkeys(buffer.head for buffer in program.buffers)
    return [x for x in heads if x not in settled and not x.is_whole]


def _set_format(buffer: Buffer, low: float, high: float) -> None:
    """8 bits spend every level on the range. Others are centred on zero, at a power of two."""
    least, most = signed_range(min(buffer.bits, PRECISIONS[64].word))
    buffer.bounds = signed_range(buffer.bits) if buffer.role == "input" else (least, most)
    if low == high:
        low, high = -1.0, 1.0
    if buffer.bits > 8:
        buffer.scale = at_least(max(-low, high) / most, 1.0)
    else:
        buffer.scale = (high - low) / (most - least)
        buffer.zero_point = least - round(low / buffer.scale)


class Probe(NamedTuple):
    """A step's real values, and the integers that stand for them."""

    real: Expression
    integer: Expression
    over: tuple[Variable, ...]
    kept_in: Buffer  # gives their format


class Fixing:
    """`program` is the result; `twins` and `probes` lead to its parts from the real ones.

    A tensor gets more bits than were asked for if the data needs them. `widths` has the outcome.
    """

    def __init__(
        self,
        real: Program,
        ranges: Ranges,
        widths: Mapping[Buffer, int],
        declared: _Range | None,
        leeway: float = 1.0,
    ) -> None:
        self.needs = Needs(ranges, min(widths.values()), real.output.is_whole, leeway)
        self.constants = Constants(widths)
        self._asked_wide = {x for x, bits in widths.items() if bits > 16}
        stored = self._stored_widths(real, widths)
        self.precision = PRECISIONS[min(16, max(widths.values()))]
        self.probes: dict[Store | Assign, Probe] = {}
        stores = [x for x in leaves(real.steps) if isinstance(x, Store)]
        self._writes = Counter([x.buffer.head for x in stores] + [x.result for x in real.calls])
        self._totals = {x.buffer for x in stores if x.terms}
        self.twins = {
            x: replace(x, bits=stored.get(x.head, 16), bounds=signed_range(16), kin=None)
            for x in real.buffers
            if x.role != "constant"
        }
        for buffer, twin in self.twins.items():
            if not buffer.head.is_whole:
                _set_format(twin, *self._range(buffer, declared if buffer is real.input else None))
        if ranges.grid and not declared and self.twins[real.input].bits == 8:
            ranges.grid.align(self.twins[real.input])
        steps = without_dead_steps(self._steps(real.steps))
        self.program = Program(self.twins[real.input], self.twins[real.output], steps)
        # Biases take whatever width they need, so their own is no choice.
        self.sized = [x for x in widths if x.role != "constant" or x in self.constants.sized]
        self.widths = {x: stored.get(x, bits) for x, bits in self.constants.widths.items()}
        # The error that each tensor's rounding is expected to bring to the result.
        self.noise = {x: self.constants.noise.get(x, 0.0) for x in widths}
        self.noise |= {
            x: self.needs.noise(x, y.scale) for x, y in self.twins.items() if x in widths
        }

    def _stored_widths(self, real: Program, asked: Mapping[Buffer, int]) -> dict[Buffer, int]:
        lone = 32 if self._asked_wide else 16
        least = {x: asked.get(x, lone) for x in _unsettled(real) if x.role != "constant"}
        if real.output in least and real.output.size == 1 and self.needs.can_grow:
            least[real.output] = max(16, least[real.output])
        return {x: self.needs.width(x, bits) for x, bits in least.items()}

    def _range(self, buffer: Buffer, possible: _Range | None) -> _Range:
        """What calibration saw, with headroom if there are bits for it, within what is possible."""
        headroom = self.precision.headroom if self.twins[buffer].bits > 8 else 1
        low, high = (end * headroom for end in self.needs.ranges.of(buffer))
        if not possible:
            return low, high
        least, most = min(possible[0], 0), max(possible[1], 0)
        return (least, most) if low == high else (max(low, least), min(high, most))

    def _steps(self, steps: Sequence[Step]) -> list[Step]:
        return [self._step(step) for step in steps]

    def _step(self, step: Step) -> Step:
        if isinstance(step, Repeat):
            return Repeat(step.counter, self._steps(step.steps))
        if isinstance(step, Choose):
            return Choose(step.condition, self._steps(step.then), self._steps(step.otherwise))
        if isinstance(step, Assign):
            return replace(step, value=self._whole(step), checked=None)
        if isinstance(step, Store):
            twin, value = self.twins[step.buffer], self._stored(step)
            if not step.buffer.head.is_whole:
                self.probes[step] = Probe(step.value, value, step.over, twin)
            return replace(step, buffer=twin, value=value)
        arguments = tuple(self.twins[x] for x in step.arguments)
        return replace(step, arguments=arguments, result=self.twins[step.result])

    def _scaled(
        self,
        step: Store | Assign,
        value: Expression,
        over: tuple[Variable, ...],
        unit: float | None,
    ) -> Fixed:
        is_wide = any(x.head in self._asked_wide for x in buffers_of(step))
        usual = PRECISIONS[32] if is_wide else self.precision
        uses = Counter(x for part in value.parts() for x in part.operands)
        shared = {x for x, count in uses.items() if count > 1}
        scaler = Scaler(self.needs, usual, self.constants, self.twins, over, shared)
        return scaler.fixed(value, unit)

    def _whole(self, step: Assign) -> Expression:
        value = step.value
        if table := known(value, ()):
            return self.constants.load(f"{table.source.name}_choices", table.values, table.address)
        if isinstance(value, Load):
            return Load(self.twins[value.buffer], value.address)
        if not is_decision(value):
            return value  # arithmetic on ints is already exact
        (real,), over = value.operands, value.over if isinstance(value, Greatest) else ()
        # These keep the order of their arguments, but their tables flatten into ties.
        while over and isinstance(real, Apply) and real.function in ("exp", "sigmoid", "tanh"):
            (real,) = real.operands
        x = self._scaled(step, real, over, None)
        bits = bits_for(x.integer.bounds)
        held = Buffer(real.name or step.variable.name, 1, bits=bits, scale=x.scale)
        self.probes[step] = Probe(real, x.integer, over, held)
        return Greatest(over, x.integer, locates=True) if over else Apply("positive", (x.integer,))

    def _stored(self, step: Store) -> Expression:
        buffer, twin = step.buffer, self.twins[step.buffer]
        if buffer.role == "output" and buffer.is_whole:
            twin.bits, twin.bounds = max(16, bits_for(step.value.bounds)), step.value.bounds
        if buffer.head.is_whole:
            return clamp(step.value, twin.bounds)
        if buffer in self._totals:
            return self._term(step) if step.terms else Number(0)
        is_only_write = self._writes[buffer.head] == 1
        precision = PRECISIONS[twin.bits]
        if not precision.is_wide:
            precision = max(self.precision, min(precision, self.needs.precision(buffer.head)))
        if is_only_write and twin.bits > 8:
            x = self._scaled(step, step.value, step.over, 1.0)
            x = precision.narrowed(x, precision.word)
            twin.scale, twin.bounds = x.scale, x.integer.bounds
            return x.integer
        if is_only_write:
            x = self._scaled(step, step.value, step.over, None)
            low, high = (end * x.scale for end in x.integer.bounds)
            _set_format(twin, *self._range(buffer, (low, high)))
        x = self._scaled(step, step.value, step.over, twin.scale)
        value = clamp(precision.rescaled(x, twin.scale, twin.bounds, twin.zero_point), twin.bounds)
        if is_only_write:
            twin.bounds = value.bounds
        return value

    def _term(self, step: Store) -> Expression:
        """Narrow enough that all the terms of its sum fit in 32 bits."""
        bits = (ROOM // step.terms).bit_length()
        precision = self.precision._replace(bits=self.precision.bits + 6)
        x = precision.narrowed(self._scaled(step, step.value, step.over, 1.0), bits)
        twin, (low, high) = self.twins[step.buffer], x.integer.bounds
        twin.bits, twin.scale, twin.zero_point = 32, x.scale, 0
        twin.bounds = step.terms * min(low, 0), step.terms * max(high, 0)
        return x.integer
