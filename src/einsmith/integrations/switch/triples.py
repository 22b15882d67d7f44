"""PySCF's (T) corrections, as programs in index notation that run on tiles of virtual orbitals.

The equations are those of Raghavachari, Trucks, Pople and Head-Gordon (1989). a, b and c are
virtual orbitals, and i, j and k are occupied. The sums over particles and over holes are one sum
over p, of `left` and `right`. The index x runs over the singles and the Fock matrix.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import permutations, product
from typing import Any

import numpy as np

from einsmith.api.kernel import compile
from einsmith.integrations.switch.ledger import Verdict, can_compile, count
from einsmith.integrations.switch.workers import workers
from einsmith.ir.dtypes import Array

_LEAST_PRODUCTS = 2e9  # A shorter correction would not repay its plans.
_LONG_TILE, _MOST_ELEMENTS = 8, 1 << 19
_PADDED_ENERGY = 1e6

_DENOMINATOR = "(occupied[i,j,k] - ea[a] - eb[b] - ec[c])"
_CLOSED_SHELL = f"""
w[i,j,k,a,b,c] = (
    sum(left[a,b,i,p] * right[c,p,j,k]) + sum(left[a,c,i,p] * right[b,p,k,j])
    + sum(left[b,a,j,p] * right[c,p,i,k]) + sum(left[b,c,j,p] * right[a,p,k,i])
    + sum(left[c,a,k,p] * right[b,p,i,j]) + sum(left[c,b,k,p] * right[a,p,j,i])
)
z[i,j,k,a,b,c] = (
    4 * w[i,j,k,a,b,c] + w[k,i,j,a,b,c] + w[j,k,i,a,b,c]
    - 2 * (w[k,j,i,a,b,c] + w[i,k,j,a,b,c] + w[j,i,k,a,b,c])
) / {_DENOMINATOR}
v[i,j,k,a,b,c] = (
    sum(one[a,i,x] * two[b,c,x,j,k]) + sum(one[b,j,x] * two[a,c,x,i,k])
    + sum(one[c,k,x] * two[a,b,x,i,j])
)
energy[] = sum(z[i,j,k,a,b,c] * (w[i,j,k,a,b,c] + v[i,j,k,a,b,c])) / 3
"""
_SAME_SPIN = f"""
y[i,j,k,a,b,c] = (
    sum(left[b,c,i,p] * right[a,p,j,k]) - sum(left[a,c,i,p] * right[b,p,j,k])
    - sum(left[b,a,i,p] * right[c,p,j,k])
)
w[i,j,k,a,b,c] = y[i,j,k,a,b,c] - y[j,i,k,a,b,c] - y[k,j,i,a,b,c]
v[i,j,k,a,b,c] = (
    sum(one[a,i,x] * two[b,c,x,j,k]) - sum(one[b,i,x] * two[a,c,x,j,k])
    - sum(one[c,i,x] * two[b,a,x,j,k])
)
energy[] = sum(w[i,j,k,a,b,c] * (w[i,j,k,a,b,c] + 3 * v[i,j,k,a,b,c]) / {_DENOMINATOR}) / 36
"""
# Here c, k and q have the other spin.
_MIXED_SPIN = f"""
y[i,j,k,a,b,c] = (
    sum(left_i[b,c,i,q] * right_a[a,q,j,k]) - sum(left_i[a,c,i,q] * right_a[b,q,j,k])
    - sum(left[b,a,i,p] * right_c[c,p,j,k])
    + sum(left_k[b,c,k,p] * right[a,p,i,j]) - sum(left_k[a,c,k,p] * right[b,p,i,j])
)
w[i,j,k,a,b,c] = y[i,j,k,a,b,c] - y[j,i,k,a,b,c]
v[i,j,k,a,b,c] = (
    2 * sum(one[a,i,x] * two_c[b,c,x,j,k]) - 2 * sum(one[b,i,x] * two_c[a,c,x,j,k])
    + sum(one_c[c,k,x] * two[a,b,x,i,j])
)
energy[] = sum(w[i,j,k,a,b,c] * (w[i,j,k,a,b,c] + v[i,j,k,a,b,c]) / {_DENOMINATOR}) / 4
"""


def correction(
    lib: Any, name: str, host: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Stands for `kernel` in PySCF's module of that name. Returns None to leave the call there."""
    call = inspect.signature(host).bind(*arguments, **options)
    call.apply_defaults()
    solver, eris, t1, t2, verbose = call.args
    if name == "ccsd_t":
        t1, t2 = solver.t1 if t1 is None else t1, solver.t2 if t2 is None else t2
    elif t1 is None or t2 is None:
        t1, t2 = solver.t1, solver.t2
    verdict = _verdict(lib, name, solver, eris, t2 if name == "uccsd_t" else [t2])
    count(f"pyscf.cc.{name}", verdict)
    if verdict is not Verdict.TAKEN:
        return None
    energy = np.float64(_METHODS[name](eris, t1, t2))
    if name != "gccsd_t":
        title = "UCCSD" if name == "uccsd_t" else type(solver).__name__
        lib.logger.new_logger(solver, verbose).note("%s(T) correction = %.15g", title, energy)
    return energy


def _verdict(lib: Any, name: str, solver: Any, eris: Any, doubles: Sequence[Array]) -> Verdict:
    integrals = getattr(eris, "ooov" if name == "gccsd_t" else "ovoo", None)
    if any(getattr(x, "dtype", None) != np.float64 for x in (integrals, *doubles)):
        return Verdict.TYPES
    if name == "ccsd_t" and solver.mol.symmetry and solver.mol.groupname != "C1":
        return Verdict.AS_FAST  # PySCF skips the blocks that the point group makes zero.
    occupied, virtual = (max(x.shape[axis] for x in doubles) for axis in (0, 2))
    orbitals = occupied + virtual
    if len(doubles) * (occupied * virtual) ** 3 * orbitals < _LEAST_PRODUCTS:
        return Verdict.SMALL
    if not all(x.shape[0] and x.shape[2] for x in doubles):
        return Verdict.ARGUMENTS
    megabytes = 8e-6 * len(doubles) * occupied * orbitals * virtual * (virtual + 4 * occupied)
    if 3 * megabytes > solver.max_memory - lib.current_memory()[0]:
        return Verdict.MEMORY
    return Verdict.TAKEN if can_compile() else Verdict.NO_COMPILER


def _closed_shell(eris: Any, t1: Array, t2: Array) -> float:
    occupied = len(t1)
    tensors = {
        "left": _left(eris.get_ovvv, lambda x: x, _as("miba->abim", -t2)),
        "right": _right(_as("kjce->cejk", t2), _as("kcjm->cmjk", eris.ovoo)),
        "one": _one(t1, eris.fock),
        "two": _two(eris.ovov, t2),
    }
    energies = np.split(np.asarray(eris.mo_energy), [occupied])
    return _over_tiles(_CLOSED_SHELL, tensors, [energies] * 3, 3)


def _spin_orbital(eris: Any, t1: Array, t2: Array) -> float:
    tensors = {
        "left": _left(eris.ovvv.__getitem__, lambda x: -_as("ebc->bce", x), _as("imbc->bcim", -t2)),
        "right": _right(_as("jkae->aejk", t2), _as("jkma->amjk", eris.ooov)),
        "one": _one(t1, eris.fock),
        "two": _two(_as("jkbc->jbkc", eris.oovv), t2),
    }
    energies = np.split(np.asarray(eris.mo_energy), [len(t1)])
    return _over_tiles(_SAME_SPIN, tensors, [energies] * 3, 3)


def _open_shell(eris: Any, t1: Sequence[Array], t2: Sequence[Array]) -> float:
    return _with_majority(0, eris, t1, t2) + _with_majority(1, eris, t1, t2)


def _with_majority(spin: int, eris: Any, t1: Sequence[Array], t2: Sequence[Array]) -> float:
    """Returns the energy of the triples in which two or three electrons have that spin."""

    def block(name: str) -> Any:
        """PySCF writes beta in capitals. Here capitals are the other spin."""
        *prefix, letters = name.rpartition("_")
        return getattr(eris, "".join(prefix) + (letters.swapcase() if spin else letters))

    same, mixed = t2[2 * spin], _as("jiba->ijab", t2[1]) if spin else t2[1]
    pairs = _as("kcjb->jbkc", eris.ovOV) if spin else eris.ovOV
    ovoo, ovov = np.asarray(block("ovoo")), np.asarray(block("ovov"))
    focks = (eris.focka, eris.fockb)
    own, other = (np.split(np.asarray(eris.mo_energy[x]), [len(t1[x])]) for x in (spin, 1 - spin))
    tensors = {
        "left": _left(
            block("get_ovvv"), lambda x: _as("cbe->bce", x) - x, _as("imbc->bcim", -same)
        ),
        "right": _right(_as("jkae->aejk", same), _as("kamj->amjk", ovoo) - _as("jamk->amjk", ovoo)),
        "one": _one(t1[spin], focks[spin]),
        "two": _two(ovov - _as("jckb->jbkc", ovov), same),
    }
    energy = _over_tiles(_SAME_SPIN, tensors, [own] * 3, 3)
    tensors["right"] /= 2  # The program subtracts the exchange of i and j, which it has already.
    tensors |= {
        "left_i": _left(block("get_ovVV"), np.negative, _as("imbc->bcim", -mixed)),
        "right_a": _right(_as("jkae->aejk", mixed), -_as("jamk->amjk", block("ovOO"))),
        "right_c": _right(_as("jkec->cejk", -mixed), _as("kcmj->cmjk", block("OVoo"))),
        "left_k": _left(block("get_OVvv"), lambda x: _as("cbe->bce", x), _as("mkbc->bckm", mixed)),
        "one_c": _one(t1[1 - spin], focks[1 - spin]),
        "two_c": _two(pairs, mixed),
    }
    return energy + _over_tiles(_MIXED_SPIN, tensors, [own, own, other], 2)


_METHODS: dict[str, Callable[..., float]] = {
    "ccsd_t": _closed_shell,
    "uccsd_t": _open_shell,
    "gccsd_t": _spin_orbital,
}


def _as(subscripts: str, tensor: Any) -> Array:
    given, wanted = subscripts.split("->")
    return np.asarray(tensor).transpose([given.index(x) for x in wanted])


def _left(
    read: Callable[[slice], Array], arranged: Callable[[Array], Array], holes: Array
) -> Array:
    """The integrals are read for one occupied orbital at a time, since they may be on disk."""
    rows = [
        np.concatenate([arranged(np.asarray(read(slice(i, i + 1)))[0]), holes[:, :, i]], axis=2)
        for i in range(holes.shape[2])
    ]
    return np.stack(rows, axis=2)


def _right(particles: Array, holes: Array) -> Array:
    return np.concatenate([particles, holes], axis=1)


def _one(t1: Array, fock: Array) -> Array:
    return np.stack([t1.T, fock[len(t1) :, : len(t1)]], axis=2)


def _two(ovov: Any, t2: Array) -> Array:
    return np.stack([_as("jbkc->bcjk", ovov), _as("jkbc->bcjk", t2)], axis=2)


def _tiles(tensor: Array, axes: int, length: int, fill: float) -> dict[tuple[int, ...], Array]:
    """Cuts the first axes and puts them last. Every tile is whole, so one plan serves them all."""
    tiles = {}
    for starts in product(*(range(0, n, length) for n in tensor.shape[:axes])):
        part = tensor[tuple(slice(at, at + length) for at in starts)]
        tile = tiles[starts] = np.full((*tensor.shape[axes:], *[length] * axes), fill)
        np.moveaxis(tile, range(-axes, 0), range(axes))[tuple(map(slice, part.shape))] = part
    return tiles


def _over_tiles(
    program: str, tensors: Mapping[str, Array], energies: Sequence[Sequence[Array]], alike: int
) -> float:
    """`energies` are each electron's occupied and virtual ones. The first `alike` commute."""
    holes, particles = zip(*energies, strict=True)
    occupied = np.add.outer(np.add.outer(*holes[:2]), holes[2])
    length = _LONG_TILE if occupied.size * _LONG_TILE**3 <= _MOST_ELEMENTS else _LONG_TILE // 2
    tensors = {**tensors, **dict(zip(("ea", "eb", "ec"), particles, strict=True))}
    sizes = dict.fromkeys("abc", length)
    tiles: dict[str, dict[tuple[int, ...], Array]] = {}
    inputs: dict[str, tuple[str, list[int]]] = {}

    def as_input(match: re.Match[str]) -> str:
        """Each use of a tensor is an input of its own: `left[a,b,i,p]` is `left_ab[i,p,a,b]`."""
        if (name := match[1]) not in tensors:
            return match[0]
        indices = match[2].split(",")
        cut = [x for x in indices if x in "abc"]
        sizes.update(zip(indices[len(cut) :], tensors[name].shape[len(cut) :], strict=True))
        if name not in tiles:
            fill = _PADDED_ENERGY if len(indices) == 1 else 0.0
            tiles[name] = _tiles(tensors[name], len(cut), length, fill)
        inputs[own := f"{name}_{''.join(cut)}"] = name, ["abc".index(x) for x in cut]
        return f"{own}[{','.join(indices[len(cut) :] + cut)}]"

    def task(starts: tuple[int, ...]) -> float:
        given = {x: tiles[y][tuple(starts[at] for at in z)] for x, (y, z) in inputs.items()}
        return len(set(permutations(starts[:alike]))) * float(kernel(occupied=occupied, **given))

    every = product(*(range(0, len(x), length) for x in particles))
    tasks = [x for x in every if list(x[:alike]) == sorted(x[:alike])]
    with workers() as pool:
        kernel = compile(re.sub(r"(\w+)\[([\w,]+)]", as_input, program), sizes, dynamic=True)
        return task(tasks[0]) + sum(pool.map(task, tasks[1:]))
