"""Draws the steps of a two-site DMRG sweep, on tensors that conserve one or two charges."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from math import dist, exp, prod
from typing import Any

import numpy as np

import einsmith
from einsmith.bench.peers import OURS
from einsmith.bench.races.runner import small_integers
from einsmith.ir.dtypes import Array

PEERS = {"matmul": "numpy"} | {f"symmray-{x}": "symmray" for x in ("fused", "blockwise", "packed")}

Charge = tuple[int, int]
Leg = dict[Charge, int]  # It has the size of each charge's block, in the order of the charges.
Blocks = dict[tuple[int, ...], Array]

_WIDEST_BLOCK = 200
_HOPS: list[Charge] = [(-1, -1), (-1, 1), (1, -1), (1, 1)]
# Each model has the legs of a site and of the Hamiltonian's bond.
_MODELS: dict[str, tuple[Leg, Leg]] = {
    "spin-half": ({(0, -1): 1, (0, 1): 1}, {(0, -2): 1, (0, 0): 3, (0, 2): 1}),
    "spin-one": ({(0, -2): 1, (0, 0): 1, (0, 2): 1}, {(0, -2): 1, (0, 0): 3, (0, 2): 1}),
    "cylinder": ({(0, -1): 1, (0, 1): 1}, {(0, -2): 6, (0, 0): 8, (0, 2): 6}),
    "hubbard": (
        {(-1, 0): 1, (0, -1): 1, (0, 1): 1, (1, 0): 1},
        dict(sorted([((0, 0), 2), *((x, 1) for x in _HOPS)])),
    ),
}
# The bonds are a, m and b, and c, n and d in the bra. The Hamiltonian's are w, x and y. A capital
# marks a dual leg. Results come in the order of `tensordot`, or with the bonds outermost.
_STEPS = {
    "merge": ["asM,mtB->astb"],
    "left": ["AWc,astB->wcstb", "AWc,astB->cwstb"],
    "operator": ["WcstB,wXSu->ctbxu", "cWstB,wXSu->cuxtb"],
    "right": ["cBuYv,byD->cuvd", "cuvYB,byD->cuvd"],
    "environment": ["cMXu,CUn->mxn", "cuXM,CUn->mxn"],
    "hamiltonian": ["AWc,astB,wXSu,xYTv,byD->cuvd"],
}
_WIDTHS = 3  # Each model and step is drawn once from each of so many ranges of widths.


@dataclass(frozen=True)
class _SweepStep:
    name: str
    text: str
    legs: dict[str, Leg]
    dtype: str

    @property
    def _terms(self) -> list[str]:
        return self.text.partition("->")[0].split(",")

    def _blocks(self, term: str) -> Blocks:
        """Returns every block whose charges add up to zero."""
        rng, blocks = np.random.default_rng(list(term.encode())), {}
        *legs, last = [list(self.legs[x.lower()].items()) for x in term]
        *signs, last_sign = [-1 if x.isupper() else 1 for x in term]
        places = {charge: at for at, (charge, _) in enumerate(last)}
        for key in product(*map(range, map(len, legs))):
            own = [leg[at] for leg, at in zip(legs, key, strict=True)]
            n, spin = (
                -last_sign * sum(x * y[0][i] for x, y in zip(signs, own, strict=True))
                for i in (0, 1)
            )
            if (at := places.get((n, spin))) is not None:
                shape = [size for _, size in (*own, last[at])]
                blocks[(*key, at)] = small_integers(rng, shape, self.dtype)
        return blocks

    def call_for(self, peer: str) -> Callable[[], Any]:
        text, terms = self.text.lower(), self._terms
        output = text.partition("->")[2]
        if peer == OURS:
            sizes = [[list(self.legs[x].values()) for x in term.lower()] for term in terms]
            tensors = map(einsmith.BlockSparse, map(self._blocks, terms), sizes)
            return partial(einsmith.einsum, text, *tensors)
        if peer == "matmul":
            return _in_turn(list(map(self._blocks, terms)), terms, output, _MatmulLoop)
        arrays = [self._for_symmray(x, peer.endswith("packed")) for x in terms]
        mode = "blockwise" if peer.endswith("blockwise") else "auto"
        return _in_turn(arrays, terms, output, partial(_by_symmray, mode))

    def _charges(self, label: str) -> list[Any]:
        is_single = all(n == 0 for n, _ in self.legs["s"])
        return [charge[1] if is_single else charge for charge in self.legs[label.lower()]]

    def _for_symmray(self, term: str, is_packed: bool) -> Any:
        import symmray

        charges = list(map(self._charges, term))
        indices = [
            symmray.BlockIndex(
                dict(zip(own, self.legs[x.lower()].values(), strict=True)), x.isupper()
            )
            for x, own in zip(term, charges, strict=True)
        ]
        blocks = {
            tuple(map(list.__getitem__, charges, x)): y for x, y in self._blocks(term).items()
        }
        kind = symmray.U1Array if isinstance(charges[0][0], int) else symmray.U1U1Array
        return (
            kind(indices, blocks=blocks).to_packed() if is_packed else kind(indices, blocks=blocks)
        )

    def arrays_in(self, peer: str, result: Any) -> list[Array]:
        result = result.to_blocksparse() if peer.endswith("packed") else result
        blocks = result if peer == "matmul" else result.blocks
        return [blocks[key] for key in sorted(blocks)]


def _in_turn(
    tensors: list[Any], terms: list[str], output: str, make_step: Callable[..., Any]
) -> Callable[[], Any]:
    """Multiplies from left to right, which is the best order for these steps."""
    steps, labels = [], terms[0].lower()
    for at, term in enumerate(map(str.lower, terms[1:]), 2):
        shared = [x for x in labels if x in term]
        axes = [labels.index(x) for x in shared], [term.index(x) for x in shared]
        labels = "".join(x for x in labels + term if x not in shared)
        order = list(map(labels.index, output)) if at == len(terms) and labels != output else None
        steps.append((make_step(axes, order), tensors[at - 1]))
    return lambda: reduce(lambda a, step: step[0](a, step[1]), steps, tensors[0])


def _by_symmray(mode: str, axes: Any, order: list[int] | None) -> Callable[[Any, Any], Any]:
    def step(a: Any, b: Any) -> Any:
        result = a.tensordot(b, axes, mode=mode)
        return result.transpose(order) if order else result

    return step


class _MatmulLoop:
    """Keeps its list of pairs between calls, and makes each block a matrix once in a call."""

    def __init__(self, axes: tuple[list[int], list[int]], order: list[int] | None) -> None:
        self._axes, self._order = axes, order
        self._sums: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}

    def _plan(self, a: Blocks, b: Blocks) -> None:
        (in_a, in_b), ranks = self._axes, (len(next(iter(x))) for x in (a, b))
        free_a, free_b = (
            [x for x in range(n) if x not in y] for n, y in zip(ranks, self._axes, strict=True)
        )
        partners = defaultdict(list)
        for key in b:
            partners[_picked(key, in_b)].append(key)
        self._a, self._b = {}, {}
        for x in a:
            for y in partners[_picked(x, in_a)]:
                rows, columns = _picked(a[x].shape, free_a), _picked(b[y].shape, free_b)
                key = _picked(x, free_a) + _picked(y, free_b)
                key = _picked(key, self._order) if self._order else key
                self._sums.setdefault(key, (rows + columns, []))[1].append((x, y))
                self._a[x], self._b[y] = (prod(rows), -1), (-1, prod(columns))
        self._nestings = free_a + in_a, in_b + free_b

    def __call__(self, a: Blocks, b: Blocks) -> Blocks:
        if not self._sums:
            self._plan(a, b)
        (first, second), order, result = self._nestings, self._order, {}
        left = {key: a[key].transpose(first).reshape(shape) for key, shape in self._a.items()}
        right = {key: b[key].transpose(second).reshape(shape) for key, shape in self._b.items()}
        for key, (shape, ((x, y), *others)) in self._sums.items():
            total = left[x] @ right[y]
            for x, y in others:
                total += left[x] @ right[y]
            result[key] = total.reshape(shape).transpose(order) if order else total.reshape(shape)
        return result


def _picked(values: tuple[int, ...], axes: list[int]) -> tuple[int, ...]:
    return tuple([values[axis] for axis in axes])


def _bond(site: Leg, sites: int, widest: float, spread: float, draw: random.Random) -> Leg:
    """The sizes fall as a Gaussian of the charge, as they do in a ground state."""
    charges = {(0, 0)}
    for _ in range(sites):
        charges = {(n + dn, spin + ds) for n, spin in charges for dn, ds in site}
    weights = {x: exp(-((dist(x, (0, 0)) / spread) ** 2) / 2) for x in sorted(charges)}
    top = max(weights.values())
    sizes = {x: round(widest * y / top * draw.uniform(0.85, 1)) for x, y in weights.items()}
    return {x: max(1, size) for x, size in sizes.items() if size or weights[x] > 0.05}


def races(seed: int) -> Iterator[_SweepStep]:
    draw = random.Random(seed)
    for (model, (site, bond)), step, part in product(_MODELS.items(), _STEPS, range(_WIDTHS)):
        widest = _WIDEST_BLOCK ** ((part + draw.random()) / _WIDTHS)
        spread = draw.uniform(1.1, 1.6) if model == "hubbard" else draw.uniform(2, 4)
        legs = dict.fromkeys("stuv", site) | dict.fromkeys("wxy", bond)
        for sites, (ket, bra) in enumerate(zip("amb", "cnd", strict=True), 12):
            legs[ket] = legs[bra] = _bond(site, sites, widest, spread, draw)
        dtype = draw.choice(("float64", "float64", "float64", "complex128"))
        name = f"{model}-{step}-{max(legs['a'].values())}" + "-complex" * (dtype != "float64")
        yield _SweepStep(name, draw.choice(_STEPS[step]), legs, dtype)
