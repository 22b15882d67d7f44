"""PySCF's (T) corrections, as programs in index notation that run for each three occupied orbitals.

The equations are those of Raghavachari, Trucks, Pople and Head-Gordon (1989). a, b and c are
virtual orbitals, and i, j and k are occupied. The sums over particles and over holes are one sum
over p, of `left` and `right`. g is (ia|jb), and f is the Fock matrix.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, combinations, permutations
from typing import Any

import numpy as np

from einsmith.api.kernel import compile
from einsmith.integrations.switch.ledger import Verdict, can_compile, count
from einsmith.ir.dtypes import Array

_LEAST_PRODUCTS = 2e9  # A shorter correction would not repay its plans.

# Each method has a program of products, which gives y, and one for the energy from y.
_THREE_ORBITALS = """
y[a,b,c] = (
    sum(left[i,a,b,p] * right[j,k,p,c]) + sum(left[i,a,c,p] * right[k,j,p,b])
    + sum(left[j,b,a,p] * right[i,k,p,c]) + sum(left[j,b,c,p] * right[k,i,p,a])
    + sum(left[k,c,a,p] * right[i,j,p,b]) + sum(left[k,c,b,p] * right[j,i,p,a])
)
"""
# Where i is j, three of those products mirror the others. Where k is too, the energy is zero.
_TWO_ORBITALS = """
half[a,b,c] = (
    sum(left[i,a,b,p] * right[j,k,p,c]) + sum(left[j,b,c,p] * right[k,i,p,a])
    + sum(left[k,c,b,p] * right[j,i,p,a])
)
y[a,b,c] = half[a,b,c] + half[b,a,c]
"""
_SAME_SPIN = """
y[a,b,c] = (
    sum(left[i,b,c,p] * right[j,k,p,a]) - sum(left[j,b,c,p] * right[i,k,p,a])
    - sum(left[k,b,c,p] * right[j,i,p,a])
)
"""
# Here c, k and q have the other spin.
_MIXED_SPIN = """
y[a,b,c] = (
    sum(left_i[i,b,c,q] * right_a[j,k,q,a]) - sum(left_i[j,b,c,q] * right_a[i,k,q,a])
    + sum(left[i,a,b,p] * right_c[j,k,p,c]) - sum(left[j,a,b,p] * right_c[i,k,p,c])
    + sum(left_k[k,b,c,p] * right[i,j,p,a])
)
"""

_DENOMINATOR = "(ei[i] + ei[j] + ek[k] - ea[a] - ea[b] - ec[c])"
# An energy is one statement, so that it takes one pass over y. Threads share the values of a.
_CLOSED_SHELL_ENERGY = f"""
energy[a] = sum(
    (4 * y[a,b,c] + y[b,c,a] + y[c,a,b] - 2 * (y[c,b,a] + y[a,c,b] + y[b,a,c]))
    * (y[a,b,c] + t1[i,a] * g[j,k,b,c] + t1[j,b] * g[i,k,a,c] + t1[k,c] * g[i,j,a,b]
        + f[i,a] * t2[j,k,b,c] + f[j,b] * t2[i,k,a,c] + f[k,c] * t2[i,j,a,b])
    / {_DENOMINATOR}
)
"""
_SAME_SPIN_ENERGY = f"""
energy[a] = sum(
    (y[a,b,c] - y[b,a,c] - y[c,b,a])
    * (y[a,b,c] - y[b,a,c] - y[c,b,a]
        + 3 * (t1[i,a] * g[j,k,b,c] - t1[j,a] * g[i,k,b,c] - t1[k,a] * g[j,i,b,c])
        + 3 * (f[i,a] * t2[j,k,b,c] - f[j,a] * t2[i,k,b,c] - f[k,a] * t2[j,i,b,c]))
    / {_DENOMINATOR}
)
"""
_MIXED_SPIN_ENERGY = f"""
energy[a] = sum(
    (y[a,b,c] - y[b,a,c])
    * (y[a,b,c] - y[b,a,c]
        + 2 * (t1[i,a] * g_c[j,k,b,c] - t1[j,a] * g_c[i,k,b,c]) + t1_c[k,c] * g[i,j,a,b]
        + 2 * (f[i,a] * t2_c[j,k,b,c] - f[j,a] * t2_c[i,k,b,c]) + f_c[k,c] * t2[i,j,a,b])
    / {_DENOMINATOR}
)
"""


def correction(
    module: Any, host: Any, solver: Any, eris: Any, t1: Any, t2: Any, verbose: Any
) -> Any:
    """Stands for `kernel` in that module of PySCF's. Returns None to leave the call there."""
    lib, name = module.lib, module.__name__.rpartition(".")[2]
    if name == "ccsd_t":
        t1, t2 = solver.t1 if t1 is None else t1, solver.t2 if t2 is None else t2
    elif t1 is None or t2 is None:
        t1, t2 = solver.t1, solver.t2
    verdict = _verdict(lib, name, solver, eris, *((t1, t2) if name == "uccsd_t" else ([t1], [t2])))
    count(f"pyscf.cc.{name}", verdict)
    if verdict is not Verdict.TAKEN:
        return None
    energy = np.float64(_METHODS[name](eris, t1, t2))
    if name != "gccsd_t":
        title = "UCCSD" if name == "uccsd_t" else type(solver).__name__
        lib.logger.new_logger(solver, verbose).note("%s(T) correction = %.15g", title, energy)
    return energy


def _verdict(
    lib: Any, name: str, solver: Any, eris: Any, singles: Sequence[Array], doubles: Sequence[Array]
) -> Verdict:
    integrals = getattr(eris, "ooov" if name == "gccsd_t" else "ovoo", None)
    if any(getattr(x, "dtype", None) != np.float64 for x in (integrals, *singles, *doubles)):
        return Verdict.TYPES
    if name == "ccsd_t" and solver.mol.symmetry and solver.mol.groupname != "C1":
        # PySCF skips the blocks that the point group makes zero. It also sorts t2 by symmetry and
        # then reads it unsorted beside the Fock matrix, so its energy may not be ours.
        return Verdict.AS_FAST
    occupied, virtual = (max(x.shape[axis] for x in doubles) for axis in (0, 2))
    orbitals = occupied + virtual
    if len(doubles) * (occupied * virtual) ** 3 * orbitals < _LEAST_PRODUCTS:
        return Verdict.SMALL
    if not all(x.shape[0] and x.shape[2] for x in doubles):
        return Verdict.ARGUMENTS
    megabytes = 8e-6 * len(doubles) * (occupied + 3) * orbitals * virtual * (virtual + 6 * occupied)
    if 2 * megabytes > solver.max_memory - lib.current_memory()[0]:
        return Verdict.MEMORY
    return Verdict.TAKEN if can_compile() else Verdict.NO_COMPILER


def _closed_shell(eris: Any, t1: Array, t2: Array) -> float:
    occupied = range(len(t1))
    tensors = {
        "left": _left(eris.get_ovvv, lambda x: x, _as("miba->iabm", -t2)),
        "right": _right(_as("kjce->jkec", t2), _as("kcjm->jkmc", eris.ovoo)),
        **_disconnected(t1, eris.fock, eris.ovov, t2),
        **_energies(*[np.split(np.asarray(eris.mo_energy), [len(t1)])] * 2),
    }
    total = _EnergySum(_CLOSED_SHELL_ENERGY, tensors)
    repeated = [(i, i, k) for i, k in permutations(occupied, 2)]
    return 2 * total(_THREE_ORBITALS, combinations(occupied, 3)) + total(_TWO_ORBITALS, repeated)


def _spin_orbital(eris: Any, t1: Array, t2: Array) -> float:
    tensors = {
        "left": _left(eris.ovvv.__getitem__, lambda x: -_as("ebc->bce", x), _as("imbc->ibcm", -t2)),
        "right": _right(_as("jkae->jkea", t2), np.asarray(eris.ooov)),
        **_disconnected(t1, eris.fock, _as("jkbc->jbkc", eris.oovv), t2),
        **_energies(*[np.split(np.asarray(eris.mo_energy), [len(t1)])] * 2),
    }
    return _EnergySum(_SAME_SPIN_ENERGY, tensors)(_SAME_SPIN, combinations(range(len(t1)), 3)) / 6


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
            block("get_ovvv"), lambda x: _as("cbe->bce", x) - x, _as("imbc->ibcm", -same)
        ),
        "right": _right(_as("jkae->jkea", same), _as("kamj->jkma", ovoo) - _as("jamk->jkma", ovoo)),
        **_disconnected(t1[spin], focks[spin], ovov - _as("jckb->jbkc", ovov), same),
        **_energies(own, own),
    }
    occupied = range(len(same))
    energy = _EnergySum(_SAME_SPIN_ENERGY, tensors)(_SAME_SPIN, combinations(occupied, 3)) / 6
    tensors["left"] /= 2  # The program subtracts the exchange of a and b, which it has already.
    tensors |= _energies(own, other) | {
        "left_i": _left(block("get_ovVV"), np.negative, _as("imbc->ibcm", -mixed)),
        "right_a": _right(_as("jkae->jkea", mixed), -_as("jamk->jkma", block("ovOO"))),
        "right_c": _right(-mixed, _as("kcmj->jkmc", block("OVoo"))),
        "left_k": _left(block("get_OVvv"), lambda x: _as("cbe->bce", x), _as("mkbc->kbcm", mixed)),
        **_disconnected(t1[1 - spin], focks[1 - spin], pairs, mixed, "_c"),
    }
    triples = [(i, j, k) for i, j in combinations(occupied, 2) for k in range(mixed.shape[1])]
    return energy + _EnergySum(_MIXED_SPIN_ENERGY, tensors)(_MIXED_SPIN, triples) / 2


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
    blocks = (arranged(np.asarray(read(slice(i, i + 1)))[0]) for i in range(len(holes)))
    first = next(blocks)
    left = np.empty((*holes.shape[:3], first.shape[2] + holes.shape[3]))
    for row, particles, rest in zip(left, chain([first], blocks), holes, strict=True):
        np.concatenate([particles, rest], axis=2, out=row)
    return left


def _right(particles: Array, holes: Array) -> Array:
    return np.ascontiguousarray(np.concatenate([particles, holes], axis=2))


def _disconnected(
    t1: Array, fock: Array, ovov: Any, t2: Array, suffix: str = ""
) -> dict[str, Array]:
    tensors = {"t1": t1, "f": fock[len(t1) :, : len(t1)].T, "g": _as("jbkc->jkbc", ovov), "t2": t2}
    return {name + suffix: np.ascontiguousarray(x) for name, x in tensors.items()}


def _energies(own: Sequence[Array], other: Sequence[Array]) -> dict[str, Array]:
    """Each spin has its occupied energies and its virtual ones."""
    return dict(zip(("ei", "ea", "ek", "ec"), map(np.array, (*own, *other)), strict=True))


class _EnergySum:
    """Sums an energy over values of i, j and k."""

    def __init__(self, energy: str, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors
        # Fixed extents allow a loop nest.
        self._energy = _for_one_triple(energy, tensors, is_dynamic=False)

    def __call__(self, products: str, triples: Iterable[Sequence[int]]) -> float:
        multiply = _for_one_triple(products, self._tensors, is_dynamic=True)
        y, total = None, 0.0
        for triple in triples:
            y = multiply(triple, out=y)
            total += float(self._energy(triple, y=y).sum())
        return total


def _for_one_triple(
    program: str, tensors: Mapping[str, Array], is_dynamic: bool
) -> Callable[..., Any]:
    """Returns a function of i, j and k, and of the kernel's other arguments."""
    sizes: dict[str, int] = {}
    inputs: dict[str, tuple[Array, list[int]]] = {}

    def as_input(match: re.Match[str]) -> str:
        """Each use of a tensor is an input of its own: `left[i,a,b,p]` is `left_of_i[a,b,p]`."""
        if (name := match[1]) not in tensors:
            return match[0]
        indices = match[2].split(",")
        fixed = [x for x in indices if x in "ijk"]
        free = indices[len(fixed) :]
        sizes.update(zip(free, tensors[name].shape[len(fixed) :], strict=True))
        own = f"{name}_of_{''.join(fixed)}" if fixed else name
        inputs[own] = tensors[name], ["ijk".index(x) for x in fixed]
        return f"{own}[{','.join(free)}]"

    kernel = compile(re.sub(r"(\w+)\[([\w,]+)]", as_input, program), sizes, dynamic=is_dynamic)
    return lambda triple, **others: kernel(
        **{name: x[(*(triple[at] for at in y), ...)] for name, (x, y) in inputs.items()}, **others
    )
