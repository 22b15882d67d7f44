"""Turns a real loop program into an integer one, given each tensor's width."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from einsmith.micro.program.arithmetic import PRECISIONS, ROOM, FixedPoint, at_least, clamp
from einsmith.micro.program.steps import (
    ArrayStore,
    Assign,
    Conditional,
    ExternalCall,
    Leaf,
    LoopProgram,
    LoopStep,
    Repeat,
    buffers_of,
    without_dead_steps,
)
from einsmith.micro.program.values import (
    ArrayLoad,
    FlatArray,
    Immediate,
    Indices,
    MaxReduction,
    ScalarExpr,
    ScalarOp,
    Widths,
    bits_for,
    is_decision,
    signed_range,
    to_integers,
)
from einsmith.micro.scales.calibration import Ranges
from einsmith.micro.scales.constants import Constants, known
from einsmith.micro.scales.precision import PrecisionNeeds, Thrift
from einsmith.micro.scales.scaling import Scaler

_Range: TypeAlias = tuple[float, float]


def adjustable(program: LoopProgram) -> list[FlatArray]:
    """Returns the real tensors whose width can be chosen.

    A lone number has 16 bits or more, all that the user's C sees has 16, and the total of a sum has
    32.
    """
    return [x for x in _unsettled(program) if x.size > 1 or x.role not in ("arena", "state")]


def _unsettled(program: LoopProgram) -> list[FlatArray]:
    settled = {x.result for x in program.calls} | {x.buffer for x in program.stores if x.terms}
    heads = dict.fromkeys(buffer.head for buffer in program.buffers)
    return [x for x in heads if x not in settled and not x.is_whole]


def _set_format(buffer: FlatArray, low: float, high: float) -> None:
    """Sets a scale and a zero point: affine for 8 bits, and else symmetric at a power of two."""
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

    real: ScalarExpr
    integer: ScalarExpr
    over: Indices
    kept_in: FlatArray  # It gives their format.


class Quantization:
    """Quantises a real program into `program`. `quantized` and `probes` map its parts to that.

    A tensor gets more bits than were asked for if the data needs them. `widths` has the outcome.
    """

    def __init__(
        self,
        real: LoopProgram,
        ranges: Ranges,
        widths: Widths,
        declared: _Range | None,
        thrift: Thrift,
    ) -> None:
        self.needs = PrecisionNeeds(ranges, min(widths.values()), real.gives_labels, thrift)
        self.constants = Constants(widths)
        self._asked_wide = {x for x, bits in widths.items() if bits > 16}
        stored = self._stored_widths(real, widths)
        self.precision = PRECISIONS[min(16, max(widths.values()))]
        self.probes: dict[Leaf, Probe] = {}
        written = [x.buffer.head for x in real.stores] + [x.result for x in real.calls]
        written += real.state  # An earlier run wrote it, in a format that cannot change.
        self._writes, self._totals = Counter(written), {x.buffer for x in real.stores if x.terms}
        self.quantized = {
            x: replace(x, bits=stored.get(x.head, 16), bounds=signed_range(16), kin=None)
            for x in real.buffers
            if x.role != "constant"
        }
        for buffer, array in self.quantized.items():
            if not buffer.head.is_whole:
                _set_format(
                    array, *self._range(buffer, declared if buffer in real.inputs else None)
                )
            if buffer in ranges.grids and not declared and array.bits == 8:
                ranges.grids[buffer].align(array)
            if buffer.values is not None:
                array.values = to_integers(buffer.values, array)
        steps = without_dead_steps([*map(self._step, real.steps)])
        inputs, outputs, state = (
            [self.quantized[x] for x in each] for each in (real.inputs, real.outputs, real.state)
        )
        self.program = LoopProgram(inputs, outputs, state, steps)
        # Biases take whatever width they need, so their own is no choice.
        self.sized = [x for x in widths if x.role != "constant" or x in self.constants.sized]
        self.widths = {x: stored.get(x, bits) for x, bits in self.constants.widths.items()}
        # Each tensor's rounding is expected to bring this error to the result.
        self.noise = {x: self.constants.noise.get(x, 0.0) for x in widths}
        self.noise |= {
            x: self.needs.noise(x, y.scale) for x, y in self.quantized.items() if x in widths
        }

    def _stored_widths(self, real: LoopProgram, asked: Widths) -> dict[FlatArray, int]:
        lone = 32 if self._asked_wide else 16
        least = {x: asked.get(x, lone) for x in _unsettled(real) if x.role != "constant"}
        for output in real.outputs:
            if output in least and output.size == 1 and self.needs.can_grow:
                least[output] = max(16, least[output])
        return {x: self.needs.width(x, bits) for x, bits in least.items()}

    def _range(self, buffer: FlatArray, possible: _Range | None) -> _Range:
        """Returns the calibrated range, with any headroom, cut down to what is possible."""
        headroom = self.precision.headroom if self.quantized[buffer].bits > 8 else 1
        low, high = (end * headroom for end in self.needs.ranges.of(buffer))
        if not possible:
            return low, high
        least, most = min(possible[0], 0), max(possible[1], 0)
        return (least, most) if low == high else (max(low, least), min(high, most))

    def _step(self, step: LoopStep) -> LoopStep:
        if isinstance(step, Repeat):
            return Repeat(step.counter, [*map(self._step, step.steps)])
        if isinstance(step, Conditional):
            arms = ([*map(self._step, arm)] for arm in (step.then, step.otherwise))
            return Conditional(step.condition, *arms)
        if isinstance(step, Assign):
            return replace(step, value=self._whole(step), checked=None)
        if isinstance(step, ArrayStore):
            array, value = self.quantized[step.buffer], self._stored(step)
            if not step.buffer.head.is_whole:
                self.probes[step] = Probe(step.value, value, step.over, array)
            return replace(step, buffer=array, value=value)
        assert isinstance(step, ExternalCall)
        arguments = tuple(self.quantized[x] for x in step.arguments)
        return replace(step, arguments=arguments, result=self.quantized[step.result])

    def _scaled(
        self, step: ArrayStore | Assign, value: ScalarExpr, over: Indices, unit: float | None
    ) -> FixedPoint:
        is_wide = any(x.head in self._asked_wide for x in buffers_of(step))
        usual = PRECISIONS[32] if is_wide else self.precision
        shared = {x for x, count in value.uses().items() if count > 1}
        scaler = Scaler(self.needs, usual, self.constants, self.quantized, over, shared)
        return scaler.whole_value(value, unit)

    def _whole(self, step: Assign) -> ScalarExpr:
        value = step.value
        if table := known(value, ()):
            return self.constants.load(f"{table.source.name}_choices", table.values, table.address)
        if isinstance(value, ArrayLoad):
            return ArrayLoad(self.quantized[value.buffer], value.address)
        if not is_decision(value):
            return value  # Arithmetic on ints is already exact.
        (real,), over = value.operands, value.over if isinstance(value, MaxReduction) else ()
        # These keep the order of their arguments, but their tables flatten into ties.
        while over and isinstance(real, ScalarOp) and real.function in ("exp", "sigmoid", "tanh"):
            (real,) = real.operands
        x = self._scaled(step, real, over, None)
        bits = bits_for(x.integer.bounds)
        held = FlatArray(real.name or step.variable.name, 1, bits=bits, scale=x.scale)
        self.probes[step] = Probe(real, x.integer, over, held)
        if over:
            return MaxReduction(over, x.integer, locates=True)
        return ScalarOp("positive", (x.integer,))

    def _stored(self, step: ArrayStore) -> ScalarExpr:
        buffer, array = step.buffer, self.quantized[step.buffer]
        if buffer.role == "output" and buffer.is_whole:
            array.bits, array.bounds = max(16, bits_for(step.value.bounds)), step.value.bounds
        if buffer.head.is_whole:
            return clamp(step.value, array.bounds)
        if buffer in self._totals:
            return self._term(step) if step.terms else Immediate(0)
        is_only_write = self._writes[buffer.head] == 1
        precision = PRECISIONS[array.bits]
        if not precision.is_wide:
            precision = max(self.precision, min(precision, self.needs.precision(buffer.head)))
        if is_only_write and array.bits > 8:
            x = self._scaled(step, step.value, step.over, 1.0)
            x = precision.narrowed(x, precision.word)
            array.scale, array.bounds = x.scale, x.integer.bounds
            return x.integer
        if is_only_write:
            x = self._scaled(step, step.value, step.over, None)
            low, high = (end * x.scale for end in x.integer.bounds)
            _set_format(array, *self._range(buffer, (low, high)))
        x = self._scaled(step, step.value, step.over, array.scale)
        rescaled = precision.rescaled(x, array.scale, array.bounds, array.zero_point)
        value = clamp(rescaled, array.bounds)
        if is_only_write:
            array.bounds = value.bounds
        return value

    def _term(self, step: ArrayStore) -> ScalarExpr:
        """Quantises one term of a sum, so narrowly that all the terms fit in 32 bits."""
        bits = (ROOM // step.terms).bit_length()
        precision = self.precision._replace(bits=self.precision.bits + 6)
        x = precision.narrowed(self._scaled(step, step.value, step.over, 1.0), bits)
        array, (low, high) = self.quantized[step.buffer], x.integer.bounds
        array.bits, array.scale, array.zero_point = 32, x.scale, 0
        array.bounds = step.terms * min(low, 0), step.terms * max(high, 0)
        return x.integer
