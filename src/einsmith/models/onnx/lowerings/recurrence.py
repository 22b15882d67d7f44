"""Lowers RNN, GRU and LSTM to a loop for each direction.

Each step multiplies its own input, so that only the state is kept. The gates are separate products,
which lets each unit's gates be worked out together without reaching memory.
"""

from __future__ import annotations

import math

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Graph, GraphLoop, Node, Tensor
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import INT, whole
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.lowerings.builder import GraphBuilder, known

# The gates are in the order of their weights.
_GATES = {
    "RNN": ("sum",),
    "GRU": ("update", "reset", "candidate"),
    "LSTM": ("input", "output", "forget", "candidate"),
}
_DEFAULT_ACTIVATIONS = {
    "RNN": ("Tanh",),
    "GRU": ("Sigmoid", "Tanh"),
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
}
_ARE_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class _RecurrentCell:
    """One direction's step. Its arrays have an entry for each gate."""

    def __init__(self, call: OnnxCall, build: GraphBuilder, direction: int, directions: int):
        self.call, self.build, self.direction = call, build, direction
        self.name = build.name + "_back" * direction
        gates, usual = len(_GATES[call.kind]), _DEFAULT_ACTIVATIONS[call.kind]
        w, r = (known(call, at).astype(float) for at in (1, 2))
        hidden = r.shape[-1]
        if not w.shape[:2] == r.shape[:2] == (directions, gates * hidden):
            raise ValueError(f"weights of shapes {w.shape} and {r.shape} do not fit it")
        biases = known(call, 3, default=np.zeros((directions, 2 * gates * hidden))).astype(float)
        named = [x.decode() for x in call.attribute("activations", [])] or usual * directions
        self.activations = [x.lower() for x in named[direction * len(usual) :][: len(usual)]]
        if others := set(self.activations) - {"relu", "sigmoid", "tanh"}:
            raise ValueError(f"its activation {min(others)!r:.80} is not Relu, Sigmoid or Tanh")
        self.weights = w[direction].reshape(gates, hidden, -1)
        self.recurrent = r[direction].reshape(gates, hidden, hidden)
        # The input's biases come first, and then the state's.
        self.biases = biases[direction].reshape(2, gates, hidden)

    def activated(self, which: int, x: Tensor) -> Tensor:
        kind = self.activations[which]
        return self.build.clipped(x, low=0) if kind == "relu" else self.build.apply(kind, x)

    def product(self, x: Tensor, weights: Array, role: str, bias: Array | float = 0) -> Tensor:
        table = self.build.constant(weights, f"{self.name}_{self.build.name}_{role}")
        return self.build.affine(self.build.multiplied(x, table), 1, bias)

    def gate(self, at: int, which: int, x: Tensor, h: Tensor, more: Tensor | None = None) -> Tensor:
        """Builds one gate. `more` is a GRU's reset gate, or what an LSTM's peephole sees."""
        build, (own, others) = self.build, self.biases[:, at]
        with build.named(_GATES[self.call.kind][at] + "_gate"):
            if more and self.call.kind == "GRU":
                past = build.apply("*", more, self.product(h, self.recurrent[at], "h", others))
            else:
                own, past = own + others, self.product(h, self.recurrent[at], "h")
                past = build.apply("+", past, more) if more else past
            total = build.apply("+", self.product(x, self.weights[at], "x", own), past)
            limit = self.call.attribute("clip", math.inf)
            return self.activated(which, build.clipped(total, -limit, limit))

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        build, update, reset = self.build, self.gate(0, 0, x, h), self.gate(1, 0, x, h)
        if self.call.attribute("linear_before_reset"):
            candidate = self.gate(2, 1, x, h, reset)
        else:
            candidate = self.gate(2, 1, x, build.apply("*", reset, h))
        kept = build.apply("*", update, build.apply("-", h, candidate))
        return [build.apply("+", candidate, kept)]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor, peepholes: Array | None) -> list[Tensor]:
        build = self.build

        def gate(at: int, seen: Tensor) -> Tensor:
            peeped = None if peepholes is None else build.apply("*", seen, peepholes[at])
            return self.gate(at, 0, x, h, peeped)

        admitted = gate(0, c)
        kept = build.affine(admitted, -1, 1) if self.call.attribute("input_forget") else gate(2, c)
        with build.named(f"{self.name}_next_cell"):
            fresh = build.apply("*", admitted, self.gate(3, 1, x, h))
            c = build.apply("+", build.apply("*", kept, c), fresh)
            limit = self.call.attribute("__cell_clip", math.inf)  # A TFLite file may have one.
            c = build.clipped(c, -limit, limit)
        return [build.apply("*", gate(1, c), self.activated(2, c)), c]

    def step(self, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        if self.call.kind == "LSTM":
            given = known(self.call, 7)
            peepholes = None if given is None else given[self.direction].reshape(3, -1)
            return self.lstm(x, state[0], state[1], peepholes)
        return self.gru(x, *state) if self.call.kind == "GRU" else [self.gate(0, 0, x, *state)]


def _loop(
    cell: _RecurrentCell, is_backward: bool, x: Tensor, starts: list[Tensor]
) -> tuple[Tensor, ...]:
    """Builds one direction's loop. Returns every step's output, and then the last state."""
    build, (steps, batch, features), row = cell.build, x.shape, starts[0].shape
    starts = [build.filled((steps, *row), 0), *starts]
    names = [f"{cell.name}_{role}" for role in ("steps", "hidden", "cell")]
    (every, *state), outputs = (
        tuple(Tensor(name, y.shape) for name, y in zip(names, starts, strict=False)) for _ in "io"
    )
    counter, first = Tensor("step", (), INT), len(build.nodes)
    time = build.add(op.Elementwise("-"), [whole(steps - 1), counter], (), INT)
    at = [time if is_backward else counter, whole(0), whole(0)]
    given = build.reshaped(build.add(op.Slice(), [x, *at], (1, batch, features)), (batch, features))
    with build.named(f"{cell.name}_next"):
        following = cell.step(given, state)
    block = build.reshaped(following[0], (1, *row))
    longer = build.add(op.Update(), [every, block, *at], every.shape)
    body = Graph((counter, every, *state), tuple(build.nodes[first:]), (longer, *following))
    loop = Node(cell.name, GraphLoop(range(steps), body), tuple(starts), outputs, build.place)
    build.nodes[first:] = [loop]
    build.makers |= dict.fromkeys(outputs, loop)
    last = (0 if is_backward else steps - 1, 0, 0)
    build.blocks[outputs[0], last, (1, *row)] = build.reshaped(outputs[1], (1, *row))
    return outputs


def recurrent(call: OnnxCall, build: GraphBuilder) -> list[Tensor]:
    order = (1, 0, 2) if call.attribute("layout") else (0, 1, 2)
    x = build.transposed(build.real(call), order)
    steps, batch, _ = x.shape
    if np.any(known(call, 4, default=steps) != steps):
        raise ValueError("its sequences are shorter than its input")
    if (way := call.attribute("direction", "forward")) not in _ARE_BACKWARD:
        raise ValueError(f"there is no direction {way!r:.80}")

    def start(at: int, direction: int, row: Shape) -> Tensor:
        if not call.optional(at):
            return build.filled(row, 0)
        given = build.transposed(build.real(call, at), order)
        return build.reshaped(build.part(given, 0, direction, 1), row)

    results = []
    for direction, is_backward in enumerate(_ARE_BACKWARD[way]):
        cell = _RecurrentCell(call, build, direction, len(_ARE_BACKWARD[way]))
        row = (batch, cell.recurrent.shape[-1])
        starts = [start(at, direction, row) for at in ((5, 6) if call.kind == "LSTM" else (5,))]
        every, *lasts = _loop(cell, is_backward, x, starts)
        every = build.reshaped(every, (steps, 1, *row))
        results.append([every, *(build.reshaped(y, (1, *row)) for y in lasts)])
    every, *lasts = (build.joined(parts, -3) for parts in zip(*results, strict=True))
    every = build.transposed(every, (2, 0, 1, 3)) if call.attribute("layout") else every
    return [every, *(build.transposed(y, order) for y in lasts)]
