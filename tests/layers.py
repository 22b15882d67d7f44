"""Random convolutions and programs, and references for them that share no code with einsmith."""

import itertools
import math

import numpy as np
from support import small_integers

import einsmith as es
from einsmith.frontends.convolution import Pass, convolution_of
from einsmith.runtime.convolutions import run_pass


def random_layer(rng, most_work=300_000):
    """The shapes of x and w, and `conv`'s options."""
    while True:
        rank, groups = int(rng.choice([1, 2, 2, 2, 3])), int(rng.choice([1, 1, 1, 2, 5]))
        window, stride = rng.choice([1, 2, 3, 3, 5], rank), rng.choice([1, 1, 1, 2, 3, 4], rank)
        dilation, padding = (
            rng.choice([1, 1, 1, 2, 3], rank),
            rng.choice([0, 0, 1, 1, 2, 6], (rank, 2)),
        )
        image = rng.choice([1, 4, 7, 12, 19, 40], rank)
        batch, c, m = (int(x) for x in (rng.choice([1, 1, 3]), *rng.choice([1, 3, 8, 16, 40], 2)))
        x, w = (batch, c * groups, *image.tolist()), (m * groups, c, *window.tolist())
        fits = (image + padding.sum(1) > (window - 1) * dilation).all()
        if fits and batch * math.prod(w) * np.prod(image + padding.sum(1)) <= most_work:
            lists = {"stride": stride, "padding": padding, "dilation": dilation}
            return (
                x,
                w,
                {k: v.tolist() for k, v in lists.items()}
                | {"groups": groups, "flip": rng.random() < 0.3},
            )


def all_passes(x, w, y, stride, padding, dilation, groups, flip):
    """The output, and the gradients of x and w given y, by a loop over the window."""
    x, w, y = (v.astype(complex if v.dtype.kind == "c" else float) for v in (x, w, y))
    padded = np.pad(x, [(0, 0), (0, 0), *padding])
    output, dx, dw = np.zeros_like(y), np.zeros_like(padded), np.zeros_like(w)
    by_group = [v.reshape(len(v), groups, -1, *v.shape[2:]) for v in (padded, dx, y, output)]
    filters, d_filters = (v.reshape(groups, -1, *v.shape[1:]) for v in (w, dw))
    for tap in itertools.product(*map(range, w.shape[2:])):
        places = [size - 1 - at if flip else at for at, size in zip(tap, w.shape[2:], strict=True)]
        axes = zip(places, stride, dilation, y.shape[2:], strict=True)
        window = (
            ...,
            *(slice(at * gap, at * gap + step * (n - 1) + 1, step) for at, step, gap, n in axes),
        )
        image, d_image, given, result = by_group
        result += np.einsum("ngc...,gmc->ngm...", image[window], filters[(..., *tap)])
        d_image[window] += np.einsum("ngm...,gmc->ngc...", given, filters[(..., *tap)])
        flat = [v.reshape(*v.shape[:3], -1) for v in (given, image[window])]
        d_filters[(..., *tap)] = np.einsum("ngmp,ngcp->gmc", *flat)
    inner = (slice(before, before + n) for (before, _), n in zip(padding, x.shape[2:], strict=True))
    return output, dx[(..., *inner)], dw


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def check_all_passes(
    rng, x_shape, w_shape, options, dtype, arrange, fetch=np.asarray, is_spoilt=False
):
    """`arrange` makes an operand of a host array, and `fetch` a host array of a result.

    If `is_spoilt`, some operands have an element that is infinite or NaN.
    """
    convolution = convolution_of(x_shape, w_shape, **options)
    shapes = (x_shape, w_shape, convolution.shape("y"), w_shape[:1])
    kind = "complex128" if "complex" in dtype else "float64"
    x, w, y, bias = (small_integers(rng, shape, kind).astype(dtype) for shape in shapes)
    for spoilt in (x, w, y) if is_spoilt else ():
        if rng.random() < 0.5:
            spoilt.flat[rng.choice([0, -1, rng.integers(spoilt.size)])] = rng.choice(
                [np.nan, np.inf]
            )
    with np.errstate(invalid="ignore"):
        output, dx, dw = all_passes(x, w, y, **options)
    has_bias = rng.random() < 0.5
    output += has_bias * bias.astype(kind).reshape(-1, *[1] * (x.ndim - 2))
    x, w, y, bias = (arrange(v) for v in (x, w, y, bias))
    results = [
        es.conv(x, w, bias if has_bias else None, **options),
        run_pass(Pass.INPUT_GRAD, convolution, y, w),
        run_pass(Pass.FILTER_GRAD, convolution, y, x),
    ]
    for which, result, expected in zip(Pass, results, (output, dx, dw), strict=True):
        got, wanted = fetch(result).astype(kind), expected.astype(dtype).astype(kind)
        assert np.array_equal(got, wanted, equal_nan=True), (which, x_shape, w_shape, options)


FUNCTIONS = {
    "relu": lambda x: max(x, 0),
    "gelu": lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "tanh": math.tanh,
    "exp": math.exp,
    "min": min,
    "max": max,
}


class RandomProgram:
    """Index notation, drawn together with Python functions that say what each part means."""

    def __init__(self, rng):
        self.rng, self.arrays, self.values, lines = rng, {}, {}, []
        self.sizes = {index: int(rng.choice([1, 2, 3, 5, 9, 18])) for index in "ijk"} | {
            "r": 3,
            "s": 2,
        }
        self.used = set()
        for name in ["t", "y"][-rng.integers(1, 3) :]:
            lines.append(self._statement(name, accumulates=rng.random() < 0.4))
            if rng.random() < 0.25:
                lines.append(self._statement(name, accumulates=True))
        self.text, self.expected = "\n".join(lines), self.values["y"]
        self.sizes = {index: size for index, size in self.sizes.items() if index in self.used}

    def _some(self, indices, most):
        return [
            str(x)
            for x in self.rng.permutation(indices)[: self.rng.integers(min(most, len(indices)) + 1)]
        ]

    def _subscript(self, indices, extent=None):
        """Its text, its function, and an extent that suits it."""
        plain = [x for x in indices if extent in (None, self.sizes[x])]
        if plain and self.rng.random() < 0.65:
            terms, offset = {str(self.rng.choice(plain)): 1}, 0
        else:
            terms = {x: int(self.rng.choice([1, 1, 2, 3, -1])) for x in self._some(indices, 2)}
            offset = int(self.rng.choice([-2, -1, 1, 4]))
        self.used |= terms.keys()
        text = "+".join([*(f"{step}*{x}" for x, step in terms.items()), str(offset)])
        fitting = int(self.rng.integers(1, 20)) if offset else self.sizes[next(iter(terms))]
        return text, lambda at: offset + sum(step * at[x] for x, step in terms.items()), fitting

    def _element(self, name, indices):
        """Makes the tensor up if it is new. Its function gives None outside it."""
        shape = self.values[name].shape if name in self.values else [None] * self.rng.integers(4)
        axes = [self._subscript(indices, extent) for extent in shape]
        if name not in self.values:
            self.arrays[name] = self.rng.uniform(-1, 1, [axis[2] for axis in axes])
            self.values[name] = self.arrays[name].copy()
        extents = self.values[name].shape

        def place(at):
            position = tuple(axis[1](at) for axis in axes)
            return (
                position
                if all(0 <= x < n for x, n in zip(position, extents, strict=True))
                else None
            )

        return f"{name}[{','.join(axis[0] for axis in axes)}]", place

    def _points(self, indices):
        ranges = [range(self.sizes[x]) for x in indices]
        return [dict(zip(indices, point, strict=True)) for point in itertools.product(*ranges)]

    def _expression(self, indices, depth, may_sum):
        choice = self.rng.random()
        if may_sum and choice < 0.45:
            text, inner = self._product(
                indices + self._some([x for x in "krs" if x not in indices], 2)
            )
            points = self._points([x for x in "krs" if x not in indices and f"*{x}" in text])
            return f"sum({text})", lambda at: sum(inner(at | point) for point in points)
        if depth and choice < 0.85:
            name = str(self.rng.choice([*"+-*+", *FUNCTIONS]))
            parts = [self._expression(indices, depth - 1, may_sum) for _ in range(2)]
            (a, f), (b, g) = parts
            if name in "+-*":
                operate = {"+": np.add, "-": np.subtract, "*": np.multiply}[name]
                return f"({a} {name} {b})", lambda at: operate(f(at), g(at))
            if name in ("min", "max"):
                return f"{name}({a}, {b})", lambda at: FUNCTIONS[name](f(at), g(at))
            return f"{name}({a} / 8) - {b}".join(
                "()"
            ), lambda at: FUNCTIONS[name](f(at) / 8) - g(at)
        if choice > 0.97:
            return "-1.5", lambda at: -1.5
        known = [*self.values] if self.rng.random() < 0.3 else []
        name = str(self.rng.choice(known or [f"x{len(self.values)}"]))
        text, place = self._element(name, indices)
        values = self.values[name]
        return text, lambda at: 0 if (position := place(at)) is None else values[position]

    def _product(self, indices):
        parts = [
            self._expression(indices, self.rng.random() < 0.15, False)
            for _ in range(self.rng.choice([1, 2, 2, 2, 3]))
        ]
        return " * ".join(text for text, _ in parts), lambda at: math.prod(f(at) for _, f in parts)

    def _statement(self, name, accumulates):
        if accumulates:
            left, place = self._element(name, ["i", "j", "r"])
            indices = [x for x in "ijr" if f"*{x}" in left]
            result = self.values[name].copy()
        else:
            indices = self._some(["i", "j", "k"], 2)
            left, result = (
                f"{name}[{','.join(indices)}]",
                np.zeros([self.sizes[x] for x in indices]),
            )
            self.used.update(indices)

            def place(at):
                return tuple(at[x] for x in indices)

        right, value = self._expression(indices, self.rng.integers(3), may_sum=True)
        for at in self._points(indices):
            if (position := place(at)) is not None:
                result[position] += value(at)
        self.values[name] = result
        return f"{left} {'+=' if accumulates else '='} {right}"
