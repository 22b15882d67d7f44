"""Walks a fused schedule turn by turn, element by element, and counts what moves.

It follows what `--json` prints, and shares nothing with the search. It raises if a layer reads what
is not finished, if some work is done twice or never, or if the buffer overflows.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import product

from simulation import simulate

ROLES = ("in", "w", "out")


@dataclass(frozen=True)
class Layer:
    """Each access is a tensor and its subscripts, such as ("x", ["c", "2*p+r-1"])."""

    output: tuple
    factors: tuple
    residuals: tuple = ()
    between: tuple = ()  # A pool or a norm before it runs over these indices.

    def indices(self, sizes):
        text = " ".join(y for _, x in (self.output, *self.factors) for y in x)
        return [x for x in sizes if x in text and x not in self.between]


@dataclass
class _Stay:
    """One stay of a tensor in the buffer, with the first and last use of each element."""

    values: int
    times: dict = field(default_factory=dict)


class FusedWalk:
    def __init__(self, layers, sizes, shapes, tiles, buffer):
        """`tiles` has each layer's task and loops, and `buffer` is that memory's position."""
        self._layers = {x.output[0]: x for x in layers}
        self._sizes, self._shapes, self._tiles, self._buffer = sizes, shapes, tiles, buffer
        self._stays, self._time, self._simulated = {}, 0, {}
        self._done = {name: set() for name in self._layers}
        self._sums = {name: Counter() for name in self._layers}
        self._only_on_chip = set()
        self.counts = defaultdict(lambda: [0] * 6)  # These are the tiles' own accesses, by memory.
        self.copies = Counter()  # The keys are a tensor and "fill", "drain" or "residual".
        self.peak = 0

    def run(self, schedule, outputs):
        whole = {
            x: {i: range(self._sizes[i]) for i in y.indices(self._sizes)}
            for x, y in self._layers.items()
        }
        self._sequence(schedule, whole)
        for name, ranges in whole.items():
            assert len(self._done[name]) == math.prod(map(len, ranges.values())), name
        for name in outputs:
            self._from_outside(name, self._sums[name])

    def _sequence(self, stages, ranges):
        outer = set(self._stays)
        for stage, after in zip(stages, [*stages[1:], {"holds": []}], strict=True):
            for x in stage["holds"]:
                self._stays.setdefault(x["tensor"], _Stay(x["values"]))
            if "layer" not in stage:
                for turn in range(stage["turns"]):
                    self._sequence(stage["body"], _cut(ranges, stage["cuts"], turn))
            elif all(ranges[stage["layer"]].values()):
                self._tile(stage["layer"], ranges[stage["layer"]])
            # A tensor that the next stage copies in again does not stay.
            staying = {x["tensor"]: x["values"] for x in after["holds"]}
            for name in set(self._stays) - outer:
                if staying.get(name) != self._stays[name].values or _is_filled(after, name):
                    self._leave(name)

    def _leave(self, name):
        stay, changes = self._stays.pop(name), Counter()
        for first, last in stay.times.values():
            changes[first] += 1
            changes[last + 1] -= 1
        live = 0
        for time in sorted(changes):
            assert (live := live + changes[time]) <= stay.values, f"{name} overflows its room"

    def _elements(self, access, ranges):
        name, subscripts = access
        used = {
            x: ranges.get(x, range(n)) for x, n in self._sizes.items() if x in "".join(subscripts)
        }
        code = compile(f"({','.join(subscripts)},)", name, "eval")
        places = (eval(code, dict(zip(used, x, strict=True))) for x in product(*used.values()))
        return {
            x for x in places if all(0 <= i < n for i, n in zip(x, self._shapes[name], strict=True))
        }

    def _from_outside(self, name, elements):
        for x in elements:
            self.copies[name, "drain"] += (name, x) in self._only_on_chip
            self._only_on_chip.discard((name, x))

    def _touch(self, name, elements, is_needed):
        """Uses some elements, of which those that `is_needed` must have their values."""
        stay = self._stays.get(name)
        absent = [x for x in elements if is_needed(x) and not (stay and x in stay.times)]
        self._from_outside(name, absent)
        if stay:
            self.copies[name, "fill"] += len(absent)
            for x in elements:
                stay.times[x] = stay.times.get(x, (self._time,))[0], self._time

    def _read(self, access, ranges):
        name, elements = access[0], self._elements(access, ranges)
        if name in self._layers:
            assert all(self._sums[name][x] == self._terms(name) for x in elements), (
                f"{name} is late"
            )
        self._touch(name, elements, lambda _: True)
        return len(elements)

    def _terms(self, name):
        layer = self._layers[name]
        return math.prod(
            self._sizes[x] for x in layer.indices(self._sizes) if x not in layer.output[1]
        )

    def _tile(self, name, ranges):
        layer, self._time = self._layers[name], self._time + 1
        for access in layer.factors:
            self._read(access, ranges)
        points = set(product(*ranges.values()))
        assert not points & self._done[name], f"{name} does some work twice"
        self._done[name] |= points
        written, sums = self._elements(layer.output, ranges), self._sums[name]
        is_resumed = any(sums[x] for x in written)
        self._touch(name, written, sums.__getitem__)
        sums.update(dict.fromkeys(written, len(points) // len(written)))
        self._only_on_chip |= {(name, x) for x in written if name in self._stays}
        for access in layer.residuals if sums[min(written)] == self._terms(name) else ():
            self.copies[access[0], "residual"] += self._read(access, ranges)
        self._simulate(name, len(points), is_resumed)

    def _simulate(self, name, macs, is_resumed):
        (task, loops), layer = self._tiles[name], self._layers[name]
        memory = task.architecture.memories[self._buffer]
        assert macs <= task.nest.macs
        held = [x[0] in self._stays for x in layer.factors]
        assert ("out" in memory.resident) == (name in self._stays)
        assert len({"in", "w"} & set(memory.resident)) == sum(held)
        if (name, is_resumed) not in self._simulated:
            nest = replace(task.nest, bias=is_resumed)
            self._simulated[name, is_resumed] = simulate(replace(task, nest=nest, visits=1), loops)
        walked = self._simulated[name, is_resumed]
        for at, own in walked.counts.items():
            self.counts[at] = [x + y for x, y in zip(self.counts[at], own, strict=True)]
        passing = (
            walked.peaks[self._buffer, at] for at, x in enumerate(ROLES) if x not in memory.resident
        )
        self.peak = max(self.peak, sum(passing) + sum(x.values for x in self._stays.values()))


def _is_filled(stage, name):
    return (
        any(x["tensor"] == name and x["to"] == "Buffer" for x in stage.get("copies", ()))
        and "layer" in stage
    )


def _cut(ranges, cuts, turn):
    inner = dict(ranges)
    for x in cuts:
        own, start = ranges[x["layer"]], (turn - x["lag"]) * x["tile"]
        part = [i for i in own[x["index"]] if start <= i % x["of"] < start + x["tile"]]
        inner[x["layer"]] = own | {x["index"]: part}
    return inner
