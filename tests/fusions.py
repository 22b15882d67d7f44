"""Random sums of contractions, and the triples, with references that use only `numpy.einsum`."""

import math
import re
from pathlib import Path

import numpy as np
from support import small_integers

from einsmith.planning import lowering, nests
from einsmith.runtime import plan_cache

TRIPLES = (Path(__file__).parents[1] / "examples" / "triples.txt").read_text()


def fuse(monkeypatch, always):
    """Overrules the cost model."""
    plan_cache.clear()
    monkeypatch.setattr(nests, "_WORTH_GENERATING", math.inf)
    monkeypatch.setattr(lowering, "WORTH_OF_MEMORY", math.inf if always else 0)


class RandomFusion:
    """Values are small integers, so that every order of adding gives the same result."""

    def __init__(self, rng, dtype="float64", most_points=6000):
        self.rng, self.dtype, self.arrays, self.lines = rng, dtype, {}, []
        while True:
            self.space = "abcde"[: rng.integers(1, 6)]
            self.sizes = {x: int(rng.choice([1, 2, 3, 5, 8, 16, 19, 40, 150])) for x in self.space}
            if 8 <= math.prod(self.sizes.values()) <= most_points:
                break
        self.sizes |= {"k": int(rng.choice([2, 7, 16, 40, 300])), "l": 3}
        self.terms = {name: self._sum(name) for name in "DS"[: rng.integers(1, 3)]}
        self.factors = list(self.arrays)
        self.extra, self.kept = self._tensor(self._some(self.space)), self._some(self.space[1:])
        self.order = "".join(rng.permutation(list(self.space)))
        self.outputs = [["y"], ["e"], ["e", "f"], ["e", "y"]][rng.integers(4)]
        self.adds = rng.random() < 0.3
        d, s = (self._text(x, self.space) for x in ("D", list(self.terms)[-1]))
        x, sign = self._text(*self.extra), "+=" if self.adds else "="
        values = {"y": f"2 * {d} - {s} * {x}", "e": f"sum({d} * {x})"}
        values["f"] = f"1 - sum(({s} + {x}) * 2)"
        for name in self.outputs:
            indices = self.order if name == "y" else self.kept
            self.lines.append(f"{self._text(name, indices)} {sign} {values[name]}")
            if self.adds:
                self.arrays[name] = small_integers(rng, self._shape(indices), dtype)
        self.text = "\n".join(self.lines)
        self.sizes = {x: n for x, n in self.sizes.items() if re.search(rf"[\[,]{x}[],]", self.text)}

    def _some(self, indices):
        return "".join(x for x in self.rng.permutation(list(indices)) if self.rng.random() < 0.5)

    def _shape(self, indices):
        return [self.sizes[index] for index in indices]

    def _text(self, name, indices):
        return f"{name}[{','.join(indices)}]"

    def _tensor(self, indices):
        name, indices = f"x{len(self.arrays)}", "".join(self.rng.permutation(list(indices)))
        real, imaginary = self.rng.integers(-1, 2, [2, *self._shape(indices)])
        values = real + 1j * imaginary if "complex" in self.dtype else real
        self.arrays[name] = np.asarray(values).astype(self.dtype)
        return name, indices

    def _sum(self, name):
        rng, terms = self.rng, []
        for at in range(rng.integers(1, 7)):
            sides = rng.choice(["a", "b", "ab", ""], len(self.space), p=[0.45, 0.45, 0.04, 0.06])
            summed = str(rng.choice(["", "", "k", "k", "k", "kl"]))
            factors = [
                self._tensor(
                    [x for x, y in zip(self.space, sides, strict=True) if side in y] + [*summed]
                )
                for side in ("ab" if rng.random() < 0.85 else "a")
            ]
            scale = int(rng.choice([1, 1, -1, 2]))
            terms.append((scale, factors))
            value = f"{scale} * sum({' * '.join(self._text(*x) for x in factors)})"
            if at and rng.random() < 0.6:
                self.lines[-1] += f" + {value}"
            else:
                self.lines.append(f"{self._text(name, self.space)} {'+=' if at else '='} {value}")
        return terms

    def expected(self, absent=()):
        wide = complex if "complex" in self.dtype else float
        arrays = {name: x.astype(wide) * (name not in absent) for name, x in self.arrays.items()}
        ones = np.ones(self._shape(self.space))

        def over_space(*factors):
            text = ",".join([self.space, *(indices for _, indices in factors)])
            return np.einsum(
                f"{text}->{self.space}", ones, *(arrays[x] for x, _ in factors), optimize=True
            )

        sums = [sum(scale * over_space(*x) for scale, x in terms) for terms in self.terms.values()]
        d, s, x = sums[0], sums[-1], over_space(self.extra)
        values = {
            "y": np.einsum(f"{self.space}->{self.order}", 2 * d - s * x),
            "e": np.einsum(f"{self.space}->{self.kept}", d * x),
            "f": 1 - 2 * np.einsum(f"{self.space}->{self.kept}", s + x),
        }
        return [(values[x] + arrays.get(x, 0)).astype(self.dtype) for x in self.outputs]

    def some_absent(self):
        return [name for name in (*self.factors, self.extra[0])[1:] if self.rng.random() < 0.3]


def triples_task(rng, sizes):
    """Its arrays, and a function that gives both energies without some of them."""
    elements = dict(re.findall(r"\b([tv][shp]\d|e[a-k])\[(.*?)]", TRIPLES))
    indices = {name: text.replace(",", "") for name, text in elements.items()}
    arrays = {name: rng.normal(size=[sizes[x] for x in own]) for name, own in indices.items()}
    for index in "abcijk":
        arrays[f"e{index}"] = rng.uniform(1, 2, sizes[index]) * (1 if index in "abc" else -1)

    def energies(absent=()):
        sums = {"s": 0, "d": 0}
        for sign, t, v in re.findall(r"([-+]) (?:sum\()?(t\w+)\[.*?] \* (v\w+)", TRIPLES):
            if t not in absent and v not in absent:
                term = np.einsum(
                    f"{indices[t]},{indices[v]}->abcijk", arrays[t], arrays[v], optimize=True
                )
                sums["s" if t[1] == "s" else "d"] += term if sign == "+" else -term
        a, b, c, i, j, k = np.ix_(*(arrays[f"e{index}"] for index in "abcijk"))
        weight = sums["d"] / (i + j + k - a - b - c)
        return (weight * sums["d"]).sum(), (weight * (sums["d"] + sums["s"])).sum()

    return arrays, energies
