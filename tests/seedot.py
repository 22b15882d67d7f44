"""Random SeeDot programs, each with a meaning in plain NumPy that shares no code with einsmith."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Term(NamedTuple):
    text: str
    shape: tuple
    value: Callable  # It takes a dict of names.


def save(folder, text, **parameters):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "input.sd").write_text(text)
    for name, values in parameters.items():
        np.save(folder / f"{name}.npy", np.asarray(values, np.float32).ravel())
    return folder


def convolve(x, filters, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1)):
    groups, kh, kw, ci, _ = filters.shape
    x = np.pad(x, [(0, 0), padding[:2], padding[2:], (0, 0)])
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, (kh, kw), strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, axis=(1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    windows = windows.reshape(*windows.shape[:3], groups, ci, kh, kw)
    return np.einsum("npqgcrs,grscm->npqgm", windows, filters).reshape(*windows.shape[:3], -1)


def pool(x, window, stride):
    windows = np.lib.stride_tricks.sliding_window_view(x, window, axis=(1, 2))
    return windows[:, :: stride[0], :: stride[1]].max(axis=(-1, -2))


def normalise(x):
    lengths = np.linalg.norm(x, axis=-1, keepdims=True)
    return x / np.where(lengths > 0, lengths, 1)


def listed(numbers, separator=", "):
    return separator.join(map(str, numbers))


def mapped(text, shape, function, *terms):
    return Term(text, tuple(shape), lambda names: function(*(x.value(names) for x in terms)))


UNARY = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "-": np.negative,
}


class RandomProgram:
    """Built from the result backwards: each method gives a term of the shape asked for."""

    def __init__(self, seed, depth=4):
        self.rng = np.random.default_rng(seed)
        self.parameters, self.declarations = {}, []
        self.scope, self.counters, self.count = [], [], 0
        self.features = self.pick(6, 12, 30, 300)
        self.low, self.high = self.pick((-1.0, 1.0), (0.0, 1.0), (-0.5, 3.0))
        self.scope.append(Term("X", (self.features, 1), lambda names: names["X"]))
        self.result = self.term(self.pick((5, 1), (2, 3), (1, 3, 3, 2), (1, 1)), depth)
        declared = f"let X = ({self.features}, 1) in [{self.low}, {self.high}] in"
        self.text = "\n".join([declared, *self.declarations, self.result.text])

    def rows(self, count):
        return self.rng.uniform(self.low, self.high, (count, self.features))

    def __call__(self, rows):
        values = [self.result.value({"X": row[:, None]}) for row in rows]
        return np.reshape(values, (len(rows), -1))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def parameter(self, shape, spread=1.0, density=1.0):
        name = self.name("w")
        values = self.rng.normal(0, spread, shape) * (self.rng.random(shape) < density)
        self.parameters[name] = values = values.astype(np.float32).astype(float)
        self.declarations.append(f"let {name} = ({listed(shape)}) in [-9.0, 9.0] in")
        return Term(name, shape, lambda names: values)

    def term(self, shape, depth):
        if depth <= 0:
            return self.leaf(shape)
        makers = [self.unary, self.binary, self.binary, self.scalar, self.bias, self.shared]
        makers += [self.rearranged, self.sliced, self.indexed, self.assigned, self.exponential]
        makers += [self.summed, self.looped, self.conditional]
        if len(shape) == 2:
            makers += [self.product] * 4
        if len(shape) == 4:
            makers += [self.convolved, self.convolved, self.pooled, self.normalised] * 2
        return self.pick(*makers)(shape, depth - 1)

    def shaped(self, a, shape):
        text = f"reshape({a.text}, ({listed(shape)}), ({listed(range(1, len(a.shape) + 1))}))"
        return a if a.shape == shape else mapped(text, shape, lambda x: x.reshape(shape), a)

    def leaf(self, shape):
        size = math.prod(shape)
        source = self.pick(*self.scope, self.scope[-1])
        count = math.prod(source.shape)
        if count == size:
            return self.shaped(source, shape)
        source, density = self.shaped(source, (count, 1)), self.pick(1.0, 0.2)
        weights = self.parameter((size, count), 1.5 / math.sqrt(count * density), density)
        text = f"({weights.text} {'*' if density == 1 else '|*|'} {source.text})"
        return self.shaped(mapped(text, (size, 1), np.matmul, weights, source), shape)

    def operand(self, shape, depth):
        return self.parameter(shape) if self.rng.random() < 0.3 else self.term(shape, depth)

    def unary(self, shape, depth):
        a, word = self.term(shape, depth), self.pick(*UNARY)
        return mapped(f"({word}({a.text}))", shape, UNARY[word], a)

    def binary(self, shape, depth):
        a, b = (self.term(shape, depth), self.operand(shape, depth - 1))[:: self.pick(1, -1)]
        mark, function = self.pick(("+", np.add), ("-", np.subtract), ("<*>", np.multiply))
        return mapped(f"({a.text} {mark} {b.text})", shape, function, a, b)

    def scalar(self, shape, depth):
        value = self.pick(0.3, -1.7, 2.0, 0.5)
        number = Term(str(value), (), lambda names: value)
        a, b = (self.term(shape, depth), number)[:: self.pick(1, -1)]
        mark, function = self.pick(("+", np.add), ("-", np.subtract), ("*", np.multiply))
        return mapped(f"({a.text} {mark} {b.text})", shape, function, a, b)

    def bias(self, shape, depth):
        a, b = self.term(shape, depth), self.operand(shape[-1:], 0)
        mark, function = self.pick(("<+>", np.add), ("<->", np.subtract))
        return mapped(f"({a.text} {mark} {b.text})", shape, function, a, b)

    def exponential(self, shape, depth):
        a = self.term(shape, depth)
        text, function = self.pick(
            ("exp(-relu({}))", lambda x: np.exp(-np.maximum(x, 0))),
            ("exp(tanh({}))", lambda x: np.exp(np.tanh(x))),
        )
        return mapped(text.format(a.text), shape, function, a)

    def within(self, name, like, make):
        """Makes a term that may read that name."""
        self.scope.append(Term(name, like, lambda names: names[name]))
        term = make()
        self.scope.pop()
        return term

    def shared(self, shape, depth):
        name, a = self.name("v"), self.term(shape, depth)
        body = self.within(name, shape, lambda: self.binary(shape, depth))
        text = f"(let {name} = {a.text} in\n{body.text})"
        return Term(text, shape, lambda names: body.value(names | {name: a.value(names)}))

    def product(self, shape, depth):
        inner = self.pick(1, 2, 5, 9)
        a, b = self.operand((shape[0], inner), depth), self.operand((inner, shape[1]), depth)
        return mapped(f"(0.5 * ({a.text} * {b.text}))", shape, lambda x, y: x @ y / 2, a, b)

    def rearranged(self, shape, depth):
        if self.pick(True, False):
            a, axis = self.term(shape, depth), int(self.rng.integers(len(shape)))
            return mapped(f"reverse({a.text}, {axis})", shape, lambda x: np.flip(x, axis), a)
        a = self.term(shape[::-1], depth)
        if len(shape) == 2:
            return mapped(f"({a.text})^T", shape, np.transpose, a)
        order = self.rng.permutation(len(shape))
        text = f"reshape({a.text}, ({listed(shape)}), ({listed(order + 1)}))"
        return mapped(text, shape, lambda x: x.transpose(order).reshape(shape), a)

    def position(self, count):
        """Draws an int below `count`."""
        counters = [name for name, rounds in self.counters if rounds <= count]
        if count > 1 and counters and self.rng.random() < 0.7:
            name = self.pick(*counters)
            return Term(name, (), lambda names: names[name])
        if count > 1 and self.rng.random() < 0.5:
            scores = self.leaf((count, 1))
            return mapped(f"argmax({scores.text})", (), np.argmax, scores)
        value = int(self.rng.integers(count))
        return Term(str(value), (), lambda names: value)

    def block(self, whole, part):
        """Its brackets, whose value is a tuple of slices."""
        starts = [self.position(x - y + 1) for x, y in zip(whole, part, strict=True)]
        text = "".join(f"[{x.text}:+{y}]" for x, y in zip(starts, part, strict=True))

        def slices(*firsts):
            return tuple(slice(x, x + y) for x, y in zip(firsts, part, strict=True))

        return mapped(text, (), slices, *starts)

    def sliced(self, shape, depth):
        whole = (shape[0] + 2, *(x + self.pick(0, 0, 1) for x in shape[1:]))
        a, block = self.operand(whole, depth), self.block(whole, shape)
        return mapped(f"({a.text}){block.text}", shape, lambda x, at: x[at], a, block)

    def indexed(self, shape, depth):
        if len(shape) > 4:
            return self.leaf(shape)
        a, at = self.operand((3, *shape), depth - 1), self.position(3)
        return mapped(f"({a.text})[{at.text}]", shape, lambda x, i: x[i], a, at)

    def assigned(self, shape, depth):
        name, part = self.name("v"), tuple(max(1, x - self.pick(0, 1, 2)) for x in shape)
        a, block = self.operand(shape, depth), self.block(shape, part)
        new = self.within(name, shape, lambda: self.term(part, depth - 1))

        def value(names):
            changed = np.array(a.value(names))
            changed[block.value(names)] = new.value(names | {name: a.value(names)})
            return changed

        text = f"(let {name} = {a.text} in\nlet {name}{block.text} = {new.text} in {name})"
        return Term(text, shape, value)

    def repeated(self, make):
        counter, rounds = self.name("i"), self.pick(1, 2, 3, 3)
        self.counters.append((counter, rounds))
        body = make()
        self.counters.pop()
        return counter, rounds, body

    def summed(self, shape, depth):
        i, rounds, body = self.repeated(lambda: self.term(shape, depth))

        def value(names):
            return sum(body.value(names | {i: x}) for x in range(rounds))

        return Term(f"($({i} = [0:{rounds}]) {body.text})", shape, value)

    def looped(self, shape, depth):
        name, start = self.name("s"), self.operand(shape, depth - 1)
        i, rounds, body = self.within(
            name, shape, lambda: self.repeated(lambda: self.term(shape, depth))
        )
        result, sign = self.pick((name, 1), (f"-{name}", -1))

        def value(names):
            state = start.value(names)
            for x in range(rounds):
                state = np.tanh(body.value(names | {i: x, name: state}))
            return sign * state

        loop = f"loop({i} = [0:{rounds}], {name}) (let {name} = tanh({body.text}) in {result})"
        return Term(f"(let {name} = {start.text} in\n{loop})", shape, value)

    def conditional(self, shape, depth):
        test = self.pick(lambda: self.leaf((1, 1)), lambda: self.position(3))()
        a, b = self.term(shape, depth), self.operand(shape, depth - 1)
        text = f"({test.text} >= 0 ? {a.text} : {b.text})"
        return Term(text, shape, lambda names: (a if test.value(names) > 0 else b).value(names))

    def convolved(self, shape, depth):
        n, p, q, channels = shape
        kernel, ci = (self.pick(1, 2, 3), self.pick(1, 3)), self.pick(1, 2, 3)
        spread = 1 / math.sqrt(ci * math.prod(kernel))
        if self.rng.random() < 0.3:
            a, filters = (
                self.term((n, p, q, ci), depth),
                self.parameter((*kernel, ci, channels), spread),
            )
            same = [x for k in kernel for x in ((k - 1) // 2, k // 2)]
            text = f"({a.text} # {filters.text})"
            return mapped(text, shape, lambda x, w: convolve(x, w[None], (1, 1), same), a, filters)
        groups = self.pick(1, channels)
        stride, dilation = ([self.pick(1, 1, 2) for _ in "hw"] for _ in range(2))
        padding, extents = [], []
        for out, k, s, d in zip((p, q), kernel, stride, dilation, strict=True):
            padded = (out - 1) * s + d * (k - 1) + 1
            before = min(self.pick(0, 1, 1, 2), padded - 1)
            after = min(self.pick(0, 1), padded - 1 - before)
            padding += [before, after]
            extents.append(padded - before - after)
        a = self.term((n, *extents, groups * ci), depth)
        filters = self.operand((groups, *kernel, ci, channels // groups), 0)
        options = zip("spdg", (stride, padding, dilation, [groups]), strict=True)
        options = listed(f"{{{letter} {listed(values, ' ')}}}" for letter, values in options)
        text = f"conv2d({a.text}, {filters.text}, {options})"
        return mapped(
            text, shape, lambda x, w: convolve(x, w, stride, padding, dilation), a, filters
        )

    def pooled(self, shape, depth):
        n, p, q, channels = shape
        window, stride = ([self.pick(1, 2, 2) for _ in "hw"] for _ in range(2))
        extents = [(x - 1) * s + k for x, s, k in zip((p, q), stride, window, strict=True)]
        a = self.term((n, *extents, channels), depth)
        options = f"{{k {listed(window, ' ')}}}, {{p 0 0 0 0}}, {{s {listed(stride, ' ')}}}"
        text = f"maxpool({a.text}, {2 if window == stride == [2, 2] else options})"
        return mapped(text, shape, lambda x: pool(x, window, stride), a)

    def normalised(self, shape, depth):
        a = self.term(shape, depth)
        return mapped(f"normaliseL2({a.text})", shape, normalise, a)
