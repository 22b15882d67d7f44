"""Turns one real expression into an integer one.

A `unit` is a wish that travels down the expression: a scale that only a shift separates from it
needs no multiplier. Weights and other constants can have any scale, so they grant it.
"""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from einsmith.targets.micro.arithmetic import (
    ROOM,
    Fixed,
    Precision,
    at_least,
    clamp,
    doublings,
    multiply,
    negate,
    plus,
)
from einsmith.targets.micro.calibration import Ranges
from einsmith.targets.micro.constants import Constants, Known, known
from einsmith.targets.micro.functions import Tables, quotient, share, square_root
from einsmith.targets.micro.products import Layer, layer_in, sum_of_products
from einsmith.targets.micro.standardising import standardiser_in
from einsmith.targets.micro.values import (
    Apply,
    Buffer,
    Dot,
    Expression,
    Greatest,
    Load,
    Number,
    Variable,
)

_LEAST_SCALE = 1e-120  # a value with a finer one is zero, so that no product of scales underflows
_PASSES_THE_UNIT_ON = ("+", "-", "*", "negate", "min", "max")


def _is_adaptable(expression: Expression) -> bool:
    """Whether weights in it could give it any scale."""
    parts = expression.parts(
        lambda x: (
            isinstance(x, Greatest) or (isinstance(x, Apply) and x.function in _PASSES_THE_UNIT_ON)
        )
    )
    return any(isinstance(x, Dot) and (x.left.is_constant or x.right.is_constant) for x in parts)


def _rigid_first(operands: tuple[Expression, ...]) -> list[int]:
    return sorted(range(2), key=lambda at: (operands[at].is_constant, _is_adaptable(operands[at])))


@dataclass
class Scaler:
    ranges: Ranges
    precision: Precision
    constants: Constants
    buffers: Mapping[Buffer, Buffer]  # the integer twin of each real one
    order: tuple[Variable, ...]  # of the loops that are open
    shared: Set[Expression]  # the parts that are used more than once
    _done: dict[Expression, Fixed] = field(default_factory=dict)
    _narrow: dict[Expression, Fixed] = field(default_factory=dict)

    def fixed(self, expression: Expression, unit: float | None) -> Fixed:
        if expression not in self._done:
            integer, scale, peak = self._converted(expression, unit)
            if scale < _LEAST_SCALE:
                integer, scale, peak = Number(0), 1.0, 0.0
            integer.name = integer.name or expression.name
            possible = max(1, integer.magnitude) * scale  # all that is known of what was only zero
            self._done[expression] = Fixed(integer, scale, min(peak or possible, possible))
        return self._done[expression]

    def factor(self, expression: Expression, unit: float | None = None) -> Fixed:
        """In 16 bits, ready to be multiplied."""
        if expression not in self._narrow:
            self._narrow[expression] = x = self.precision.narrowed(self.fixed(expression, unit), 16)
            x.integer.name = x.integer.name or expression.name
        return self._narrow[expression]

    def _converted(self, expression: Expression, unit: float | None) -> Fixed:
        peak = self.ranges.peak(expression)
        if isinstance(expression, Number):
            scale = (
                at_least(abs(expression.value) / 2**14, unit) if expression.value else unit or 1.0
            )
            return Fixed(Number(round(expression.value / scale)), scale, abs(expression.value))
        if values := known(expression, self.order):
            return self._table(values, unit, 0.0)
        found = standardiser_in(expression)
        if found and found.needs_care(given := self.buffers[found.load.buffer]):
            return found.on(given, self.precision.bits, peak, unit, self.constants)
        if layer := layer_in(expression, self.order, self.shared):
            return self._layer(layer, peak, unit)
        match expression:
            case Load(buffer, address):
                twin = self.buffers[buffer]
                return Fixed(plus(Load(twin, address), -twin.zero_point), twin.scale, peak)
            case Greatest(over, body):
                outer, self.order = self.order, self.order + over
                x, self.order = self.fixed(body, unit), outer
                return Fixed(Greatest(over, x.integer, guards=expression.guards), x.scale, peak)
            case Dot():
                return self._plain_dot(expression, peak)
        assert isinstance(expression, Apply)
        return self._function(expression.function, expression.operands, peak, unit)

    def _function(
        self, name: str, operands: tuple[Expression, ...], peak: float, unit: float | None
    ) -> Fixed:
        tables = Tables(self.precision, self.constants)
        match name, operands:
            case "+" | "-", _:
                return self._sum(operands, -1 if name == "-" else 1, peak, unit)
            case ("*", (Number(value), other)) | ("*", (other, Number(value))):
                x = self.fixed(
                    other, unit / abs(value) if unit and abs(value) > _LEAST_SCALE else None
                )
                integer = x.integer if value > 0 else negate(x.integer) if value else Number(0)
                return Fixed(integer, x.scale * (abs(value) or 1), peak)
            case "*", _:
                first, second = (operands[at] for at in _rigid_first(operands))
                a = self.factor(first, unit and 1.0)
                b = self.factor(second, unit and unit / a.scale)
                return Fixed(multiply(a.integer, b.integer), a.scale * b.scale, peak)
            case "negate", (operand,):
                x = self.fixed(operand, unit)
                return Fixed(negate(x.integer), x.scale, peak)
            case "min" | "max", (operand, Number(value)):
                return self._clip(name, self.fixed(operand, unit), value, peak, unit)
            case "exp", (operand,):
                return tables.exp(self.fixed(operand, 1.0), peak)
            case "tanh", (operand,):
                return tables.tanh(self.fixed(operand, 1.0))
            case "sigmoid", (operand,):
                return tables.sigmoid(self.fixed(operand, 1.0))
            case "erf", (operand,):
                return tables.erf(self.fixed(operand, 1.0))
            case "log", (operand,):
                return tables.log(self.factor(operand), peak)
            case "log_from_1", (operand,):
                return tables.log_from_1(self.factor(operand))
            case "sqrt", (operand,):
                return square_root(self.fixed(operand, None))
            case "positive", (operand,):
                return Fixed(Apply("positive", (self.fixed(operand, None).integer,)), 1.0, 1.0)
            case "divide", (operand, divisor):
                return quotient(self.factor(operand), self.factor(divisor), peak)
            case "share", (operand, whole):
                return share(self.factor(operand), self.factor(whole), peak)
            case "normalise", (operand, Dot(over, element) as squares):
                outer, self.order = self.order, self.order + over
                each, self.order = self.factor(element), outer
                total = Dot(over, each.integer, each.integer)
                total.name = squares.name
                length = square_root(Fixed(total, each.scale**2, 0.0))
                return share(self.factor(operand), length, 1.0)
        raise ValueError(f"{name} cannot be quantised")

    def _clip(self, name: str, x: Fixed, limit: float, peak: float, unit: float | None) -> Fixed:
        low, high = (end * x.scale for end in x.integer.bounds)
        if limit >= high if name == "max" else limit <= low:
            return self.fixed(Number(limit), unit)
        if limit <= low if name == "max" else limit >= high:
            return x._replace(peak=peak)

        def cut(integer: Expression, level: int) -> Expression:
            return clamp(integer, (level, 2**62) if name == "max" else (-(2**62), level))

        level, finer = limit / x.scale, 1
        integer = cut(x.integer, math.floor(level) if name == "max" else math.ceil(level))
        if level != round(level) and abs(level) < 2**self.precision.bits:
            # The limit falls between two coarse levels, so each level is divided.
            wanted = doublings(2**self.precision.bits / abs(level))
            finer <<= max(0, min(wanted, (ROOM // max(1, integer.magnitude)).bit_length() - 1))
            integer = multiply(integer, finer)
        else:
            integer = x.integer
        return Fixed(cut(integer, round(level * finer)), x.scale / finer, peak)

    def _width(self, values: Known) -> int:
        """Biases and factors for each channel are few, and keep 16 bits."""
        is_vector = values.variables is not None and len(values.variables) < 2
        return 16 if is_vector else self.constants.width_of(values.source)

    def _table(self, values: Known, unit: float | None, finest: float) -> Fixed:
        peak = float(abs(values.values).max())
        scale = at_least(max(finest, peak / (2 ** (self._width(values) - 1) - 1)) or 1.0, unit)
        table = self.constants.load(
            f"{values.source.name}_values", values.values / scale, values.address
        )
        return Fixed(table, scale, peak)

    def _sum(
        self, operands: tuple[Expression, ...], sign: int, peak: float, unit: float | None
    ) -> Fixed:
        order = _rigid_first(operands)
        first, second = (operands[at] for at in order)
        a = self.fixed(first, unit)
        # A constant needs no finer scale than what it is added to, unless that is coarse.
        finest = min(a.scale, at_least(max(a.peak, peak) / 2 ** (self.precision.bits + 1), a.scale))
        if isinstance(second, Number):
            scale = max(finest, at_least(abs(second.value) / (ROOM // 2) or finest, finest))
            b = Fixed(Number(round(second.value / scale)), scale, abs(second.value))
        elif values := known(second, self.order):
            b = self._table(values, a.scale, finest if self._width(values) > 8 else a.scale)
        else:
            b = self.fixed(second, a.scale)
        if sign < 0 and order == [0, 1]:
            b = b._replace(integer=negate(b.integer))
        elif sign < 0:
            a = a._replace(integer=negate(a.integer))
        return self.precision.added(a, b, peak or a.peak + b.peak, unit)

    def _layer(self, layer: Layer, peak: float, unit: float | None) -> Fixed:
        outer, self.order = self.order, self.order + layer.dot.over
        x, self.order = self.factor(layer.data), outer
        bits, moments = self.constants.width_of(layer.source), self.ranges.moments.get(layer.dot)
        rest, *outliers = layer.parts(bits, moments)
        total = Fixed(*rest.on(x, bits, moments, unit, self.constants), peak)
        for part in outliers:
            integer, scale = part.on(x, bits, moments, total.scale, self.constants)
            more = Fixed(integer, scale, integer.magnitude * scale)
            whole = total._replace(peak=total.integer.magnitude * total.scale)
            total = self.precision.added(whole, more, peak or whole.peak, unit)
        return total

    def _plain_dot(self, dot: Dot, peak: float) -> Fixed:
        outer, self.order = self.order, self.order + dot.over
        if isinstance(dot.right, Number) and dot.right.value > 0:  # as in a mean
            x, self.order = self.factor(dot.left), outer
            total = Dot(dot.over, x.integer, Number(1), dot.guards)
            return Fixed(total, x.scale * dot.right.value, peak)
        a, b = self.fixed(dot.left, None), self.fixed(dot.right, None)
        self.order = outer
        return sum_of_products(dot, a, b, peak, self.precision)
