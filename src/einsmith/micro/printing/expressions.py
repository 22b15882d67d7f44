"""Prints integer expressions, in types that their bounds prove wide enough.

An `int` may have only 16 bits, so whatever might need more is widened by a cast.
"""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from einsmith.export.code import Code
from einsmith.export.names import Names
from einsmith.micro.printing.unit import TranslationUnit, int_type, spelled
from einsmith.micro.program.steps import read_by
from einsmith.micro.program.values import (
    ArrayLoad,
    Bounds,
    FlatArray,
    Immediate,
    IndexedLoad,
    Linear,
    Reduction,
    ScalarExpr,
    ScalarOp,
    TableLoad,
    Variable,
    bits_for,
)

COMPARISON, SUM, PRODUCT, ATOM = range(4)
_LONGEST_OPERAND = 40  # An operand of more characters gets a variable.


_NAMES_OF_PARTS = {"*": "product", "min": "clamped", "max": "clamped", ">>": "rounded"}


class CExpression(NamedTuple):
    code: str
    binding: int = ATOM
    bits: int = 16  # This is its C type's width, on a chip whose int has 16.

    def within(self, binding: int) -> str:
        return self.code if self.binding >= binding else f"({self.code})"

    def cast(self, bits: int) -> "CExpression":
        if bits == self.bits:
            return self
        return CExpression(f"({int_type(bits)}){self.within(ATOM)}", ATOM, bits)


def width(bounds: Bounds) -> int:
    return max(16, bits_for(bounds))


class ExpressionPrinter:
    """Prints one expression. Statements that it needs first are added to `code`."""

    def __init__(
        self,
        unit: TranslationUnit,
        value: ScalarExpr,
        outer: list[FlatArray | Variable],
        own_name: str,
    ) -> None:
        self.unit, self.code = unit, Code()
        self.labels = {x: unit.name_of(x) for x in [*outer, *read_by(value)]}
        starts = [unit.name_of(x, "_starts") for x in read_by(value) if x in unit.sparse]
        self.names = Names([*unit.reserved, *self.labels.values(), *starts])
        self.held: ChainMap[ScalarExpr, CExpression] = ChainMap()
        self._named = {own_name, ""}
        self._uses = value.uses()

    def call(self, helper: str, *arguments: object, bits: int = 16) -> CExpression:
        self.unit.helpers.add(helper)
        listed = ", ".join(x.code if isinstance(x, CExpression) else str(x) for x in arguments)
        return CExpression(f"{helper}({listed})", ATOM, bits)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.held = self.held.new_child()
        with self.code.block(head):
            yield
        self.held = self.held.parents

    @contextmanager
    def loop(self, index: Variable, first: str = "0", end: str = "") -> Iterator[None]:
        if index not in self.labels:
            self.labels[index] = self.names.fresh(spelled(index.name))
        name, kind = self.labels[index], self.unit.index_type(index)
        with self.block(f"for ({kind} {name} = {first}; {name} < {end or index.count}; {name}++)"):
            yield

    def declare(
        self, wanted: str, text: CExpression, bits: int, is_const: bool = True
    ) -> CExpression:
        name = self.names.fresh(spelled(wanted))
        self.code.add_wrapped(f"{'const ' * is_const}{int_type(bits)} {name} = {text.code};")
        return CExpression(name, ATOM, max(16, bits))

    def hold(self, value: ScalarExpr, text: CExpression, name: str = "") -> CExpression:
        if not text.code.isidentifier():
            if isinstance(value, TableLoad):
                name = name or value.table.name.replace("_table", "_value")
            elif isinstance(value, ScalarOp):
                name = name or _NAMES_OF_PARTS.get(value.function, "")
            text = self.declare(name or "value", text, width(value.bounds))
        self.held[value] = text
        return text

    def text(self, value: ScalarExpr) -> CExpression:
        if value in self.held:
            return self.held[value]
        if isinstance(value, Immediate | Linear):
            return self._printed(value)
        # All the parts of a line have its name, which goes to the outermost.
        name = "" if value.name in self._named or isinstance(value, ArrayLoad) else value.name
        self._named.add(name)
        text, uses = self._printed(value), self._uses[value]
        if uses > 1 or (uses and (name or len(text.code) > _LONGEST_OPERAND)):
            return self.hold(value, text, name)
        return text

    def reduction(self, value: Reduction) -> CExpression:
        raise NotImplementedError

    def _printed(self, value: ScalarExpr) -> CExpression:
        match value:
            case Immediate():
                number = value.bounds[0]
                return CExpression(str(number), ATOM, width((0, abs(number))))
            case Linear():
                return self._linear(value)
            case ArrayLoad(buffer, address) | IndexedLoad(buffer, address):
                return self.element(buffer, address)
            case TableLoad(table, origin, position):
                entry = self.pointer(table, Linear({}, origin))
                return self.call("interpolate", entry, self.text(position))
            case Reduction():
                self.held[value] = text = self.reduction(value)
                return text
        assert isinstance(value, ScalarOp)
        return self._applied(value)

    def _linear(self, linear: Linear) -> CExpression:
        reaches = (abs(step) * max(-x.low, x.high) for x, step in linear.terms.items())
        bits = width((0, abs(linear.offset) + sum(reaches)))
        parts = []
        for variable, step in sorted(linear.terms.items(), key=lambda term: -term[1]):
            name = CExpression(self.labels[variable]).cast(bits).code
            parts.append((step < 0, name if abs(step) == 1 else f"{abs(step)} * {name}"))
        if linear.offset or not parts:
            at = 0 if parts and parts[0][0] else len(parts)
            parts.insert(at, (linear.offset < 0, str(abs(linear.offset))))
        (is_negative, first), *rest = parts
        code = "-" * is_negative + first + "".join(f" {'+-'[minus]} {x}" for minus, x in rest)
        return CExpression(code, ATOM if code.isidentifier() or code.isdigit() else SUM, bits)

    def pointer(self, buffer: FlatArray, address: Linear) -> str:
        name = self.labels[buffer]
        return f"&{name}[{self.text(address).code}]" if address.terms or address.offset else name

    def element(self, buffer: FlatArray, address: ScalarExpr) -> CExpression:
        code = f"{self.labels[buffer]}[{self.text(address).code}]"
        if buffer.role == "constant":
            return self.constant(code, buffer.bits)
        return CExpression(code, ATOM, max(16, buffer.bits))

    def constant(self, code: str, bits: int) -> CExpression:
        return CExpression(self.unit.read(bits, code), ATOM, max(16, bits))

    def narrow(self, value: ScalarExpr) -> CExpression:
        """Prints a value in the narrowest type that holds it, where a narrower one is faster."""
        text, least = self.text(value), 16 if self.unit.chip.may_be_avr else 32
        return text.cast(min(text.bits, max(least, width(value.bounds))))

    def _applied(self, value: ScalarOp) -> CExpression:
        function, (first, *others), bits = value.function, value.operands, width(value.bounds)
        if function in ("min", "max"):
            return self._clamped(value)
        a = self.narrow(first)
        if function == "positive":
            return CExpression(f"{a.within(SUM)} > 0", COMPARISON)
        if function == "root":
            return self.call(f"root{max(32, a.bits)}", a, bits=32)
        if function == "exp2":
            return self.call("binary_exp", a, bits=64)
        if function == "log2":
            return self.call(f"binary_log{others[0].bounds[0]}", a, bits=32)
        if function == "rescale":
            a, (multiplier, exponent) = a.cast(min(a.bits, 32)), map(self.text, others)
            if others[1].bounds == (0, 0):
                return self.call("high_product", a, multiplier, bits=32)
            return self.call("rescale", a, multiplier, exponent, bits=32)
        if function == "negate":
            return CExpression(f"-{a.cast(max(bits, a.bits)).within(ATOM)}", SUM, max(bits, a.bits))
        (second,) = others
        if function == ">>" and (not isinstance(second, Immediate) or second.value >= a.bits):
            return CExpression(
                f"{a.cast(64).within(ATOM)} >> {self.text(second).within(PRODUCT)}", COMPARISON, 64
            )
        if function == ">>":
            if self.unit.chip.is_avr and (a.bits, bits) == (32, 16) and second.bounds[0] % 8:
                return self.call("shift32", a, second.bounds[0])
            return CExpression(f"{a.within(ATOM)} >> {second.bounds[0]}", COMPARISON, a.bits)
        if function == "&":
            return CExpression(f"{a.within(ATOM)} & {second.bounds[0]}", COMPARISON, a.bits)
        if function == "*high":
            return self.call("multiply_high", a, self.text(second), bits=64)
        if function == "*":
            return self.product(a, second, bits)
        b = self.narrow(second)
        if function == "+" and isinstance(second, Immediate) and second.value < 0:
            function, b = "-", self.text(Immediate(-second.value))
        return _binary(a, function, b, bits)

    def product(self, a: CExpression, second: ScalarExpr, bits: int) -> CExpression:
        b = self.narrow(second)
        is_shift = isinstance(second, Immediate) and second.magnitude.bit_count() == 1
        if self.unit.chip.is_avr and bits == 32 and not is_shift:
            if a.bits == b.bits == 16:
                return self.call("mul16x16", a, b, bits=32)
            if 0 <= second.bounds[0] <= second.bounds[1] <= 255:
                return self.call("mul32x8", a, b, bits=32)
        return _binary(a, "*", b, bits)

    def _clamped(self, value: ScalarOp) -> CExpression:
        helper, operands = value.function, value.operands
        inner = operands[0]
        is_pair = isinstance(inner, ScalarOp) and (helper, inner.function) == ("min", "max")
        is_pair = is_pair and inner.operands[1].bounds[1] <= operands[1].bounds[0]
        if is_pair and self._uses[inner] == 1:
            helper, operands = "clamp", (*inner.operands, operands[1])
        bits = max(width(x.bounds) for x in operands)
        return self.call(f"{helper}{bits}", *map(self.text, operands), bits=bits)


def _binary(a: CExpression, mark: str, b: CExpression, bits: int) -> CExpression:
    if max(a.bits, b.bits) < bits:
        a = a.cast(bits)
    binding = SUM if mark in "+-" else PRODUCT
    code = f"{a.within(binding)} {mark} {b.within(binding + 1)}"
    return CExpression(code, binding, max(a.bits, b.bits))
