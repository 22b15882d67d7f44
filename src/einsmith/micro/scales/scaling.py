"""Turns one real expression into an integer one.

A `unit` is a wish that travels down the expression: a scale that only a shift separates from it
needs no multiplier. Weights and other constants can have any scale, so they grant it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from einsmith.micro.program.arithmetic import (
    PRECISIONS,
    FixedPoint,
    Precision,
    at_least,
    clamp,
    doublings,
    multiply,
    negate,
    plus,
)
from einsmith.micro.program.values import (
    ArrayLoad,
    Dot,
    FlatArray,
    Immediate,
    Indices,
    MaxReduction,
    ScalarExpr,
    ScalarOp,
    bits_for,
    points_in,
    signed_range,
)
from einsmith.micro.scales import functions
from einsmith.micro.scales.constants import AffineChain, Constants, KnownValues, known
from einsmith.micro.scales.precision import PrecisionNeeds
from einsmith.micro.scales.products import (
    LinearLayer,
    QuantizedLayer,
    joined,
    layer_in,
    noise_of,
    sum_of_products,
)
from einsmith.micro.scales.standardising import standardiser_in

_LEAST_SCALE = 1e-120  # A value with a finer one is zero, so that no product of scales underflows.
# A convolution this large is rounded to a byte before anything else is done with it.
_LARGE_PRODUCTS, _LARGE_PIXELS = 1 << 16, 4
# These are ever finer formats for weights: their bits, and whether their sum must have 64.
_WEIGHT_FORMATS = ((8, False), (16, False), (16, True), (32, True))


def _passes_the_unit_on(x: ScalarExpr) -> bool:
    is_straight = isinstance(x, ScalarOp) and x.function in ("+", "-", "*", "negate", "min", "max")
    return is_straight or isinstance(x, MaxReduction)


def _is_adaptable(expression: ScalarExpr) -> bool:
    """Tells whether weights in an expression could give it any scale."""
    parts = expression.parts(_passes_the_unit_on)
    return any(isinstance(x, Dot) and (x.left.is_constant or x.right.is_constant) for x in parts)


def _down_to_the_sum(x: ScalarExpr) -> list[ScalarExpr]:
    """Returns an expression, and then what lies inside each of its clips and pools in turn."""
    match x:
        case ScalarOp("min" | "max", (inner, Immediate())) | MaxReduction(body=inner):
            return [x, *_down_to_the_sum(inner)]
    return [x, *(link.operands[link.operands[0].is_constant] for link in AffineChain.of(x).links)]


def _rigid_first(operands: tuple[ScalarExpr, ...]) -> list[int]:
    return sorted(range(2), key=lambda at: (operands[at].is_constant, _is_adaptable(operands[at])))


@dataclass
class Scaler:
    needs: PrecisionNeeds
    usual: Precision  # It is for the values that need no more.
    constants: Constants
    buffers: Mapping[FlatArray, FlatArray]  # Each real buffer has a quantised one.
    order: Indices  # These are the loops that are open.
    shared: Set[ScalarExpr]  # These parts are used more than once.
    _done: dict[ScalarExpr, FixedPoint] = field(default_factory=dict)
    _narrow: dict[ScalarExpr, FixedPoint] = field(default_factory=dict)
    _unrounded: set[ScalarExpr] = field(default_factory=set)  # What holds them is rounded instead.

    def precision(self, *expressions: ScalarExpr) -> Precision:
        """Returns the finest that any of them needs. What is stored needs no more than it has."""
        found = [self.usual]
        for x in expressions:
            if isinstance(x, ArrayLoad) and not x.is_constant:
                bits = self.buffers[x.buffer].bits
                found.append(min(self.needs.precision(x), PRECISIONS[max(16, bits)]))
            elif not isinstance(x, Immediate):
                found.append(self.needs.precision(x))
        return max(found)

    def whole_value(self, expression: ScalarExpr, unit: float | None) -> FixedPoint:
        """Returns the value of a step, which the caller rounds."""
        self._unrounded.update(_down_to_the_sum(expression))
        return self.fixed(expression, unit)

    def fixed(self, expression: ScalarExpr, unit: float | None) -> FixedPoint:
        if expression not in self._done:
            integer, scale, peak = self._in_a_byte(expression) or self._converted(expression, unit)
            if scale < _LEAST_SCALE:
                integer, scale, peak = Immediate(0), 1.0, 0.0
            integer.name = integer.name or expression.name
            # Nothing more is known of a value that was only ever zero.
            possible = max(1, integer.magnitude) * scale
            self._done[expression] = FixedPoint(integer, scale, min(peak or possible, possible))
        return self._done[expression]

    def factor(self, expression: ScalarExpr, unit: float | None = None) -> FixedPoint:
        """Returns an expression's value in one word, ready to be multiplied."""
        if expression not in self._narrow:
            own = self.precision(expression)
            self._narrow[expression] = x = own.narrowed(self.fixed(expression, unit), own.word)
            x.integer.name = x.integer.name or expression.name
        return self._narrow[expression]

    @contextmanager
    def _inside(self, over: Indices) -> Iterator[None]:
        outer, self.order = self.order, self.order + over
        yield
        self.order = outer

    def _in_a_byte(self, expression: ScalarExpr) -> FixedPoint | None:
        """Rounds a large convolution inside a step, so that a kernel can run it."""
        chain = [] if expression in self._unrounded else _down_to_the_sum(expression)
        if not (dot := next((x for x in chain if isinstance(x, Dot)), None)):
            return None
        (data, weights), (low, high) = dot.sides, self.needs.ranges.of_pixels(expression)
        pixels = points_in(tuple({*self.order} & {*dot.variables} - {*weights.variables}))
        products, scale = pixels * points_in(weights.variables), (high - low) / 255
        if not (isinstance(data, ArrayLoad) and pixels >= _LARGE_PIXELS and scale):
            return None
        layers = (layer_in(x, self.order, self.shared) for x in chain)
        layer = next(filter(None, layers), None) if products >= _LARGE_PRODUCTS else None
        if not layer or (self.buffers[data.buffer].bits, self._width_of(layer)) != (8, 8):
            return None
        if not self.needs.allows_a_byte(expression, scale):
            return None
        self._unrounded.update(chain)
        x, least = self._converted(expression, scale), round(low / scale)
        bounds = least, least + 255
        return FixedPoint(clamp(self.usual.rescaled(x, scale, bounds), bounds), scale, x.peak)

    def _width_of(self, layer: LinearLayer) -> int:
        return min(32, self.constants.width_of(layer.source))

    def _converted(self, expression: ScalarExpr, unit: float | None) -> FixedPoint:
        peak = self.needs.ranges.peak(expression)
        if isinstance(expression, Immediate):
            size, is_wide = abs(expression.value), self.needs.precision(expression).is_wide
            scale = at_least(size / 2 ** (30 if is_wide else 14), unit) if size else unit or 1.0
            return FixedPoint(Immediate(round(expression.value / scale)), scale, size)
        if values := known(expression, self.order):
            return self._table(expression, values, unit, 0.0)
        found = standardiser_in(expression)
        if found and found.needs_care(given := self.buffers[found.load.buffer]):
            bits = self.precision(expression).bits
            if standardised := found.on(given, bits, peak, unit, self.constants):
                return standardised
        if layer := layer_in(expression, self.order, self.shared):
            return self._layer(expression, layer, peak, unit)
        match expression:
            case ArrayLoad(buffer, address):
                stored = self.buffers[buffer]
                # The caller may put anything in an input of 64 bits.
                loaded = clamp(ArrayLoad(stored, address), signed_range(PRECISIONS[64].word))
                return FixedPoint(plus(loaded, -stored.zero_point), stored.scale, peak)
            case MaxReduction(over, body, _, guards):
                with self._inside(over):
                    x = self.fixed(body, unit)
                return FixedPoint(MaxReduction(over, x.integer, guards=guards), x.scale, peak)
            case Dot():
                return self._plain_dot(expression, peak)
        assert isinstance(expression, ScalarOp)
        return self._function(expression, peak, unit)

    def _function(self, applied: ScalarOp, peak: float, unit: float | None) -> FixedPoint:
        name, operands = applied.function, applied.operands
        precision = self.precision(applied, *operands)
        tables = functions.FunctionTables(precision, self.constants)
        is_fine = self.usual.is_wide or self.needs.is_beyond_a_table(applied)
        fine = max(precision, PRECISIONS[32])

        def finely(make: Callable[[Precision], FixedPoint]) -> FixedPoint:
            """Takes 64 bits if 32 leave the result too coarse."""
            result = make(precision)
            is_coarse = result.scale > self.needs.step(applied)
            return make(fine) if is_coarse else result

        match name, operands:
            case "min" | "max", (_, Immediate(limit)):
                return self._clip(applied, limit, peak, unit)
            case "+" | "-" | "min" | "max", _:
                return self._combination(applied, precision, peak, unit)
            case ("*", (Immediate(value), other)) | ("*", (other, Immediate(value))):
                wish = unit / abs(value) if unit and abs(value) > _LEAST_SCALE else None
                x = self.fixed(other, wish)
                integer = x.integer if value > 0 else negate(x.integer) if value else Immediate(0)
                return FixedPoint(integer, x.scale * (abs(value) or 1), peak)
            case "*", _:
                return self._product(operands, peak, unit)
            case "negate", (operand,):
                x = self.fixed(operand, unit)
                return FixedPoint(negate(x.integer), x.scale, peak)
            case "exp", (operand,):
                x = self.fixed(operand, 1.0)
                return functions.wide_exp(x, peak, fine) if is_fine else tables.exp(x, peak)
            case "tanh", (operand,):
                x = self.fixed(operand, 1.0)
                return functions.wide_tanh(x, fine) if is_fine else tables.tanh(x)
            case "sigmoid", (operand,):
                x = self.fixed(operand, 1.0)
                return functions.wide_sigmoid(x, peak, fine) if is_fine else tables.sigmoid(x)
            case "erf", (operand,):
                x = self.fixed(operand, 1.0)
                return functions.wide_erf(x, peak, fine) if is_fine else tables.erf(x)
            case "log_from_1", (operand,) if not (is_fine or precision.is_wide):
                return tables.log_from_1(self.factor(operand))
            case "log" | "log_from_1", (operand,):
                x = self.fixed(operand, None)
                return functions.logarithm(x, peak, fine if is_fine else precision)
            case "sqrt", (operand,):
                return finely(partial(functions.square_root, self.fixed(operand, None)))
            case "positive", (operand,):
                x = self.fixed(operand, None)
                return FixedPoint(ScalarOp("positive", (x.integer,)), 1.0, 1.0)
            case "divide" | "share", (operand, divisor):
                divided = functions.quotient if name == "divide" else functions.share
                return finely(partial(divided, self.factor(operand), self.factor(divisor), peak))
            case "normalise", (operand, Dot(over, element) as squares):
                with self._inside(over):
                    each = self.factor(element)
                total = sum_of_products(squares, each, each, 0.0, PRECISIONS[32])
                total.integer.name = squares.name
                return finely(partial(functions.over_root, self.factor(operand), total))
        raise ValueError(f"{name} cannot be quantised")

    def _product(
        self, operands: tuple[ScalarExpr, ...], peak: float, unit: float | None
    ) -> FixedPoint:
        first, second = (operands[at] for at in _rigid_first(operands))
        a = self.factor(first, unit and 1.0)
        wish = unit and unit / a.scale
        if self.precision(first, second).word > 32 and (values := known(second, self.order)):
            name = values.source.name
            integer, scale = self.constants.times(
                a.integer, name, values.values, values.address, wish, 1
            )
            return FixedPoint(integer, a.scale * scale, peak)
        b = self.factor(second, wish)
        if a.integer.magnitude * b.integer.magnitude > 2**62:
            narrow = PRECISIONS[32].narrowed(a, 32)
            a, b = narrow, narrow if b is a else PRECISIONS[32].narrowed(b, 32)
        return FixedPoint(multiply(a.integer, b.integer), a.scale * b.scale, peak)

    def _clip(self, clip: ScalarOp, limit: float, peak: float, unit: float | None) -> FixedPoint:
        name, precision = clip.function, self.precision(clip, *clip.operands)
        x = self.fixed(clip.operands[0], unit)
        low, high = (end * x.scale for end in x.integer.bounds)
        if limit >= high if name == "max" else limit <= low:
            return self.fixed(Immediate(limit), unit)
        if limit <= low if name == "max" else limit >= high:
            return x._replace(peak=peak)

        def cut(integer: ScalarExpr, level: int) -> ScalarExpr:
            return clamp(integer, (level, 2**62) if name == "max" else (-(2**62), level))

        level, finer = limit / x.scale, 1
        integer = cut(x.integer, math.floor(level) if name == "max" else math.ceil(level))
        if level != round(level) and abs(level) < 2**precision.bits:
            # The limit falls between two coarse levels, so each level is divided.
            wanted = doublings(2**precision.bits / abs(level))
            spare = (precision.room // max(1, integer.magnitude)).bit_length() - 1
            finer <<= max(0, min(wanted, spare))
            integer = multiply(integer, finer)
        else:
            integer = x.integer
        return FixedPoint(cut(integer, round(level * finer)), x.scale / finer, peak)

    def _width(self, values: KnownValues) -> int:
        """Returns a constant's width. Biases and factors for each channel are few, and keep 16."""
        is_vector = values.variables is not None and len(values.variables) < 2
        return 16 if is_vector else self.constants.width_of(values.source)

    def _table(
        self, constant: ScalarExpr, values: KnownValues, unit: float | None, finest: float
    ) -> FixedPoint:
        peak, asked = float(abs(values.values).max()), self._width(values)
        tolerated = self.needs.tolerances.as_asked if asked == 8 else self.needs.tolerances.values
        for bits in (x for x in (8, 16, 32, PRECISIONS[64].word) if x >= min(asked, 32)):
            scale = at_least(max(finest, peak / (2 ** (bits - 1) - 1)) or 1.0, unit)
            levels = values.values / scale
            step = min(scale, 4 * scale * float(abs(levels - levels.round()).max()))
            if (noise := self.needs.noise(constant, step)) <= tolerated:
                break
            finest = min(finest, self.needs.step(constant) / 4)
            tolerated = self.needs.tolerances.values
        table = self.constants.load(f"{values.source.name}_values", levels, values.address)
        if values.source in self.constants.sized:
            self.constants.widen(values.source, bits_for(table.bounds), noise)
        return FixedPoint(table, scale, peak)

    def _combination(
        self, applied: ScalarOp, precision: Precision, peak: float, unit: float | None
    ) -> FixedPoint:
        order = _rigid_first(applied.operands)
        first, second = (applied.operands[at] for at in order)
        a = self.fixed(first, unit)
        # A constant needs no finer scale than what it is added to, unless that is coarse.
        wanted = min(max(a.peak, peak) / 2 ** (precision.bits + 1), self.needs.step(second) / 4)
        finest = min(a.scale, at_least(wanted, a.scale))
        if isinstance(second, Immediate):
            size = abs(second.value)
            scale = max(finest, at_least(size / (precision.room // 2) or finest, finest))
            b = FixedPoint(Immediate(round(second.value / scale)), scale, size)
        elif values := known(second, self.order):
            b = self._table(second, values, a.scale, finest if self._width(values) > 8 else a.scale)
        else:
            b = self.fixed(second, a.scale)
        if applied.function == "-" and order == [0, 1]:
            b = b._replace(integer=negate(b.integer))
        elif applied.function == "-":
            a = a._replace(integer=negate(a.integer))
        function = "+" if applied.function == "-" else applied.function
        return precision.combined(function, a, b, peak or a.peak + b.peak, unit)

    def _layer(
        self, result: ScalarExpr, layer: LinearLayer, peak: float, unit: float | None
    ) -> FixedPoint:
        """Takes the first format for the weights whose rounding the model can bear."""
        with self._inside(layer.dot.over):
            x = self.factor(layer.data)
        asked, ranges = self._width_of(layer), self.needs.ranges
        moments, tolerated = ranges.moments.get(layer.dot), self.needs.tolerances.as_asked
        must_be_wide = bits_for(x.integer.bounds) > 16 or asked > 16
        for bits, is_wide in (x for x in _WEIGHT_FORMATS if x[0] >= asked):
            is_wide |= must_be_wide
            parts: list[QuantizedLayer] = []
            for part in layer.parts(bits, moments):
                wish = parts[0].scale if parts else unit
                parts.append(part.on(x, bits, is_wide, moments, wish, self.constants))
            noise = noise_of(parts, moments, ranges.gains.squared_by(result, layer.channels))
            if noise <= tolerated:
                total = joined(parts, peak, unit, self.precision(result))
                if total.scale > self.needs.step(result):
                    total = joined(parts, peak, unit, PRECISIONS[64])
                break
            tolerated = self.needs.tolerances.weights
        else:
            total, noise = layer.with_shifts(x, peak, unit, self.constants), 0.0
        self.constants.widen(layer.source, bits, noise)
        return total

    def _plain_dot(self, dot: Dot, peak: float) -> FixedPoint:
        with self._inside(dot.over):
            if isinstance(dot.right, Immediate) and dot.right.value > 0:  # A mean has this form.
                room = 62 - points_in(dot.over).bit_length()
                x = PRECISIONS[32].narrowed(self.factor(dot.left), room)
                total = Dot(dot.over, x.integer, Immediate(1), dot.guards)
                return FixedPoint(total, x.scale * dot.right.value, peak)
            a, b = self.fixed(dot.left, None), self.fixed(dot.right, None)
        return sum_of_products(dot, a, b, peak, self.precision(dot.left, dot.right))
