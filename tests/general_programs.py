"""Random programs with reductions, conditions, gathers and periodic subscripts.

The text and its value are built together, so the reference shares no code with einsmith. A value
is an array with one axis for each of `INDICES`, of extent 1 where it does not depend on the index.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from einsmith.frontends.formula import make_formula
from einsmith.ir.evaluate import evaluate

INDICES = "ijklmn"
_erf = np.vectorize(math.erf, otypes=[float])

# These are well conditioned for any argument, so they may be nested.
TAME = {
    "abs({})": np.abs,
    "tanh({})": np.tanh,
    "relu({})": lambda x: np.maximum(x, 0),
    "sigmoid({})": lambda x: 1 / (1 + np.exp(-x)),
    "silu({})": lambda x: x / (1 + np.exp(-x)),
    "gelu({})": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "sin(3 * tanh({}))": lambda x: np.sin(3 * np.tanh(x)),
    "exp(-abs({}))": lambda x: np.exp(-np.abs(x)),
    "log(1 + abs({}))": lambda x: np.log(1 + np.abs(x)),
    "sqrt(1 + ({}) ** 2)": lambda x: np.sqrt(1 + x * x),
    "(1 + abs({})) ** -1.5": lambda x: (1 + np.abs(x)) ** -1.5,
    "-({})": np.negative,
}
# These take only an element of an input, which holds no rounding error.
SHARP = {
    "log({})": np.log,
    "sqrt({})": np.sqrt,
    "sin({})": np.sin,
    "cos({})": np.cos,
    "exp({})": np.exp,
    "{} ** 3": lambda x: x**3,
    "{} ** -1": lambda x: 1 / x,
    "{} ** 1.25": lambda x: x**1.25,
    "2 ** {}": lambda x: 2**x,
}
COMPLEX = {
    "conj({})": np.conj,
    "abs({})": np.abs,
    "({}) ** 2": np.square,
    "exp(1j * tanh(abs({})))": lambda x: np.exp(1j * np.tanh(np.abs(x))),
    "sqrt(1 + abs({}))": lambda x: np.sqrt(1 + np.abs(x)),
}
COMPARISONS = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}


def _logsumexp(x, axis, keepdims):
    top = np.max(x, axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    return top + np.log(np.sum(np.exp(x - top), axis, keepdims=keepdims))


REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min, "logsumexp": _logsumexp}


class Value(NamedTuple):
    text: str
    array: np.ndarray


class GeneralProgram:
    """It has `text`, `sizes`, `arrays`, `shapes`, and the `expected` value of its last tensor, `y`.

    Half of the real programs have infinities and NaNs in their inputs and masks.
    """

    def __init__(self, rng, dtype="float64", largest=6, depth=3):
        self._rng, self.dtype = rng, np.dtype(dtype)
        self._is_complex = self.dtype.kind == "c"
        self._has_specials = not self._is_complex and rng.random() < 0.5
        self._extents = {x: int(rng.integers(1, largest + 1)) for x in INDICES}
        for index in INDICES[3:]:
            self._extents[index] = min(self._extents[index], 5)
        self.arrays, self._defined, self._lines, self._used = {}, [], [], set()
        self._absent = []
        with np.errstate(all="ignore"):
            for number in range(rng.integers(0, 3)):
                self._define(f"t{number}", depth)
            if rng.random() < 0.3:
                self._scatter(depth - 1)
            else:
                self._define("y", depth)
        self.text = "\n".join(self._lines)
        self.sizes = {x: self._extents[x] for x in INDICES if x in self._used}
        self.shapes = {name: array.shape for name, array in self.arrays.items()}

    def inputs(self):
        """Returns copies, since a call may add to one."""
        return {name: None if name in self._absent else x.copy() for name, x in self.arrays.items()}

    def leave_out_inputs(self):
        """Some inputs become None, if all is finite. The evaluator then gives what is expected."""
        if self._has_specials:
            return
        self._absent = [x for x in self.arrays if x[0] == "x" and self._rng.random() < 0.3]
        arrays = {name: x * (name not in self._absent) for name, x in self.arrays.items()}
        workload = make_formula(self.text, self.sizes, self.shapes).workload(self.dtype)
        (self.expected,) = evaluate(workload.program, workload.sizes, arrays)

    def check(self, result):
        """NaNs and infinities must be in the same places."""
        result, finite = np.asarray(result), np.abs(self.expected[np.isfinite(self.expected)])
        tolerance = min(3000 * float(np.finfo(self.dtype).eps), 0.004)
        assert (result.shape, result.dtype) == (self.expected.shape, self.dtype), self.text
        assert_allclose(
            result, self.expected, tolerance, tolerance * finite.max(initial=1), err_msg=self.text
        )

    def _pick(self, options):
        return list(options)[self._rng.integers(len(options))]

    def _some(self, indices, least=0, most=3):
        count = self._rng.integers(min(least, len(indices)), min(most, len(indices)) + 1)
        return [str(x) for x in self._rng.permutation(list(indices))[:count]]

    def _values_of(self, index):
        self._used.add(index)
        return np.arange(self._extents[index]).reshape([-1 if x == index else 1 for x in INDICES])

    def _input(self, shape, name=None):
        """Multiples of 1/8 often tie, and every type holds them."""
        parts = self._rng.integers(-16, 17, (2, *shape)) / 8
        array = np.array(parts[0] + 1j * parts[1] if self._is_complex else parts[0])
        if self._has_specials and self._rng.random() < 0.3:
            array.flat[self._rng.integers(array.size)] = self._pick([np.nan, np.inf, -np.inf])
        self.arrays[name := name or f"x{len(self.arrays)}"] = array.astype(self.dtype)
        return name, array

    def _table(self, indices, extent):
        array = self._rng.integers(0, extent, [self._extents[x] for x in indices])
        self.arrays[name := f"index{len(self.arrays)}"] = array = np.array(array)
        return Value(f"{name}[{','.join(indices)}]", array[*map(self._values_of, indices)])

    def _subscript(self, index, known):
        """Returns a subscript that depends on the index, and the extent of its axis."""
        values, extent, kind = self._values_of(index), self._extents[index], self._rng.random()
        shift, other = int(self._rng.integers(-3, 4)), self._pick(known)
        if kind < 0.6:
            return Value(index, values), extent
        if kind < 0.68:
            return Value(f"{index}{shift or 1:+}", values + (shift or 1)), extent
        if kind < 0.76:
            return Value(f"({index}{shift:+}) % {extent}", (values + shift) % extent), extent
        if kind < 0.82:
            wrapped = (2 * values - self._values_of(other)) % 4
            return Value(f"(2*{index} - {other}) % 4", wrapped), 4
        table = self._table(list(dict.fromkeys([index, *self._some(known, most=1)])), 5)
        if kind < 0.94:
            return table, 5
        if kind < 0.97:
            return Value(f"2*{table.text} + 1", 2 * table.array + 1), 10
        return Value(f"({table.text} - {other}) % 3", (table.array - self._values_of(other)) % 3), 3

    def _element(self, known, needed, may_be_defined=True):
        fitting = [x for x in self._defined if set(needed) <= set(x[1]) <= set(known)]
        if may_be_defined and fitting and self._rng.random() < 0.6:
            name, indices, array = self._pick(fitting)
            return Value(f"{name}[{','.join(indices)}]", array[*map(self._values_of, indices)])
        indices = list(dict.fromkeys([*needed, *self._some(known, 1, 2)]))
        axes = [self._subscript(x, known) for x in self._some(indices, 9, 9)]
        name, array = self._input([extent for _, extent in axes])
        places = [np.where((x.array >= 0) & (x.array < n), x.array, n) for x, n in axes]
        padded = np.pad(array, (0, 1)) if axes else array
        return Value(f"{name}[{', '.join(x.text for x, _ in axes)}]", padded[*places])

    def _condition(self, known, may_join=True):
        sign, kind = self._pick(COMPARISONS), self._rng.random()
        if may_join and kind < 0.2:
            (a, x), (b, y) = self._condition(known, False), self._condition(known, False)
            return Value(f"{a} and {b}", x & y) if kind < 0.1 else Value(f"{a} or {b}", x | y)
        if known and kind < 0.7:
            first, second, shift = self._pick(known), self._pick(known), self._rng.integers(-2, 3)
            if shift == -2:
                rest = (self._values_of(first) - 2 * self._values_of(second)) % 3
                return Value(f"({first} - 2*{second}) % 3 {sign} 1", COMPARISONS[sign](rest, 1))
            holds = COMPARISONS[sign](self._values_of(first), self._values_of(second) + shift)
            return Value(f"{first} {sign} {second} + {shift}", holds)
        if self._is_complex:
            text, array = self._element(known, (), False)
            return Value(f"abs({text}) {sign} 1.3", COMPARISONS[sign](np.abs(array), 1.3))
        (a, x), (b, y) = self._element(known, (), False), self._element(known, (), False)
        return Value(f"{a} {sign} {b}", COMPARISONS[sign](x, y))

    def _expression(self, known, needed, depth):
        """Every factor has the `needed` indices, so that no factor can be taken out of a sum."""
        kind, rng = self._rng.random(), self._rng

        def inner():
            return self._expression(known, needed, depth - 1)

        if depth <= 0 or kind < 0.1:
            if self._is_complex or rng.random() < 0.8:
                return self._element(known, needed)
            form, (text, array) = self._pick(SHARP), self._element(known, needed, False)
            if not self._has_specials:
                text, array = f"(abs({text}) + 0.5)", np.abs(array) + 0.5
            return Value(form.format(text), SHARP[form](array))
        if kind < 0.38 and len(known) < len(INDICES):
            return self._reduction(known, needed, depth)
        if kind < 0.5:
            functions = COMPLEX if self._is_complex else TAME
            form, (text, array) = self._pick(functions), inner()
            return Value(form.format(text), functions[form](array))
        if kind < 0.62:
            (test, holds), (text, array) = self._condition(known), inner()
            other = self._pick([0.0, 1.5, *[-np.inf] * 2 * self._has_specials])
            return Value(f"where({test}, {text}, {other})", np.where(holds, array, other))
        if kind < 0.66 and known:
            index, (text, array) = self._pick(known), inner()
            return Value(f"({text} + {index} / 4)", array + self._values_of(index) / 4)
        (a, x), (b, y) = inner(), inner()
        if kind < 0.72 and not self._is_complex:
            name, function = self._pick([("max", np.maximum), ("min", np.minimum)])
            return Value(f"{name}({a}, {b})", function(x, y))
        if kind < 0.76:
            return Value(f"({a} / (1 + abs({b})))", x / (1 + np.abs(y)))
        sign, function = self._pick([("+", np.add), ("-", np.subtract), *[("*", np.multiply)] * 2])
        return Value(f"({a} {sign} {b})", function(x, y))

    def _reduction(self, known, needed, depth):
        name = "sum" if self._rng.random() < 0.4 else self._pick(REDUCTIONS)
        over = self._some([x for x in INDICES if x not in known], 1, 2)
        text, array = self._expression([*known, *over], [*needed, *over], depth - 1)
        if self._is_complex and name != "sum":
            text, array = f"abs({text})", np.abs(array)
        is_nested = any(f"{x}(" in text or f"{x}[" in text for x in REDUCTIONS)
        named = f"[{','.join(over)}]" * (is_nested or self._rng.random() < 0.2)
        axes = tuple(map(INDICES.index, over))
        return Value(f"{name}{named}({text})", REDUCTIONS[name](array, axes, keepdims=True))

    def _on_points(self, array, indices):
        """Returns the array with an axis for each of these indices, in their order."""
        shape = [self._extents[x] if x in indices else 1 for x in INDICES]
        own = np.broadcast_to(array, shape).reshape([self._extents[x] for x in sorted(indices)])
        return own.transpose([sorted(indices).index(x) for x in indices])

    def _define(self, name, depth):
        indices = self._some(INDICES[:3], int(self._rng.random() < 0.9))
        self._used.update(indices)
        text, array = self._expression(indices, (), depth)
        self._lines.append(f"{name}[{','.join(indices)}] = {text}")
        if self._rng.random() < 0.15:
            text, less = self._expression(indices, (), depth - 1)
            self._lines.append(f"{name}[{','.join(indices)}] -= {text}")
            array = array - less
        self.expected = self._on_points(array, indices)
        self._defined.append((name, indices, self.expected))

    def _scatter(self, depth):
        indices, sign = self._some(INDICES[:3], 1), self._pick("+-")
        axes = [self._subscript(x, indices) for x in indices]
        _, before = self._input([extent for _, extent in axes], "y")
        text, array = self._expression(indices, (), depth)
        self._lines.append(f"y[{', '.join(x.text for x, _ in axes)}] {sign}= {text}")
        places = [np.where((x.array >= 0) & (x.array < n), x.array, n) for x, n in axes]
        padded, addends = np.pad(before, (0, 1)), self._on_points(array, indices)
        places = tuple(self._on_points(x, indices) for x in places)
        np.add.at(padded, places, addends if sign == "+" else -addends)
        self.expected = padded[*[slice(-1)] * len(axes)]


def _hard_numbers(rng, dtype):
    """Every magnitude and sign, numbers near 1 and near multiples of pi / 2, and the specials."""
    info = np.finfo(dtype)
    anywhere = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, 1000))
    usual = [
        rng.uniform(0, 30, 1500),
        1 + rng.normal(size=300) / 99,
        np.arange(200) ** 2 * np.pi / 2,
    ]
    sizes = np.concatenate([anywhere, *usual, [0, 1, 2, 0.5, np.inf, np.nan]])
    return np.concatenate([sizes, -sizes]).astype(dtype)


FUNCTIONS = {
    "sqrt(x[i])": lambda x, y: np.sqrt(x),
    "log(x[i])": lambda x, y: np.log(x),
    "sin(x[i])": lambda x, y: np.sin(x),
    "cos(x[i])": lambda x, y: np.cos(x),
    "abs(x[i])": lambda x, y: np.abs(x),
    "x[i] ** y[i]": np.power,
    "x[i] ** -3": lambda x, y: x**-3,
}


def check_functions(dtype, call):
    """`call` takes a program with one line for each function, its outputs and its inputs."""
    rng = np.random.default_rng(0)
    x = _hard_numbers(rng, dtype)
    y = np.where(rng.random(len(x)) < 0.2, rng.permutation(x), rng.normal(size=len(x)) * 3)
    y = np.where(rng.random(len(x)) < 0.2, np.round(y), y).astype(dtype)
    specials = np.array([0, -0.0, 1, -1, 2, -3, 0.5, -0.5, np.inf, -np.inf, np.nan], dtype)
    x, y = np.r_[x, np.repeat(specials, 11)], np.r_[y, np.tile(specials, 11)]
    lines = {f"f{at}": f"f{at}[i] = {text}" for at, text in enumerate(FUNCTIONS)}
    results, info = call("\n".join(lines.values()), list(lines), x=x, y=y), np.finfo(dtype)
    for (text, function), result in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.longdouble), y.astype(np.longdouble)).astype(dtype)
        rtol = info.eps * (6 if "**" in text else 2)
        assert_allclose(result, expected, rtol, 2 * info.smallest_subnormal, err_msg=text)
        is_zero = (expected == 0) & (result == 0)
        assert_array_equal(np.signbit(result[is_zero]), np.signbit(expected[is_zero]), text)
