"""The four-index transform behind `CCSD.ao2mo`, from atomic orbitals' integrals in memory.

Each half treats a packed row as a symmetric matrix, and transforms a few at a time while they are
in cache. The blocks with an occupied orbital are far cheaper than `vvvv`, and (T) needs only those.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from einsmith.api.contractions import contract
from einsmith.integers import round_up, triangle
from einsmith.integrations.switch.coupled_cluster.workers import workers
from einsmith.integrations.switch.hooks import is_inherited
from einsmith.integrations.switch.ledger import Verdict, can_compile, count
from einsmith.ir.dtypes import Array

_LEAST_ORBITALS = 50  # A shorter transform would not repay its plans.
_ROWS = 64  # This many matrices are transformed at a time.
_STRIPS, _STRIP_MULTIPLE = 4, 12  # A triangle is computed in strips of whole microkernels.


def for_triples(ccsd: Any, host: Any, solver: Any, t1: Any, t2: Any, eris: Any) -> Any:
    """Stands for `CCSD.ccsd_t`, which would transform all the integrals again."""
    if eris is not None or not is_inherited(solver, ccsd.CCSDBase, "ao2mo"):
        return None
    eris = transform(ccsd, None, solver, solver.mo_coeff, has_vvvv=False)
    return eris and host(solver, t1, t2, eris)


def transform(ccsd: Any, host: Any, solver: Any, mo_coeff: Any, has_vvvv: bool = True) -> Any:
    """Stands for `ao2mo` in PySCF's module `ccsd`. Returns None to leave the call there."""
    verdict = _verdict(ccsd.lib, solver, solver.mo_coeff if mo_coeff is None else mo_coeff)
    count("pyscf.cc ao2mo", verdict)
    if verdict is not Verdict.TAKEN:
        return None
    eris = ccsd._ChemistsERIs()._common_init_(solver, mo_coeff)
    orbitals, packed = np.ascontiguousarray(eris.mo_coeff), np.ravel(solver._scf._eri)
    (basis, n), o = orbitals.shape, eris.nocc
    v, pairs = n - o, triangle(basis)
    eris.oooo, eris.oovv = np.empty((o, o, o, o)), np.empty((o, o, v, v))
    eris.ovoo, eris.ovov = np.empty((o, v, o, o)), np.empty((o, v, o, v))
    eris.ovvo, eris.ovvv = np.empty((o, v, v, o)), np.empty((o, v, triangle(v)))
    mixed, virtual = np.empty((o, n, pairs)), np.empty((pairs, triangle(v) * has_vvvv))
    lib, occupied, unoccupied = ccsd.lib, orbitals[:, :o], orbitals[:, o:]

    def first_half(rows: slice) -> None:
        squares = lib.unpack_tril(_whole_rows(packed, pairs, rows))
        quarter = contract("xsr,ri->xsi", squares, occupied)
        contract("xsi,sq->iqx", quarter, orbitals, out=mixed[..., rows])
        if has_vvvv:
            lib.pack_tril(_lower(squares, unoccupied), out=virtual[rows])

    def with_holes(i: int) -> None:
        block = _whole(lib.unpack_tril(mixed[i, :o]), orbitals, orbitals)
        eris.oooo[i], eris.oovv[i] = block[:, :o, :o], block[:, o:, o:]

    def with_particles(i: int, a: slice) -> None:
        squares = lib.unpack_tril(mixed[i, o:][a])
        block = _whole(squares, occupied, orbitals)
        eris.ovoo[i, a], eris.ovov[i, a] = block[..., :o], block[..., o:]
        eris.ovvo[i, a] = block[..., o:].swapaxes(1, 2)
        lib.pack_tril(_lower(squares, unoccupied), out=eris.ovvv[i, a])

    def in_place(columns: slice) -> None:
        squares = lib.unpack_tril(contract("rx->xr", virtual[:, columns]))
        virtual[: triangle(v), columns] = lib.pack_tril(_lower(squares, unoccupied)).T

    with workers(lib) as pool:
        list(pool.map(first_half, _blocks(pairs)))
        tasks = [partial(with_holes, i) for i in range(o)]
        tasks += [partial(with_particles, i, a) for i in range(o) for a in _blocks(v)]
        tasks += [partial(in_place, columns) for columns in _blocks(virtual.shape[1])]
        list(pool.map(lambda task: task(), tasks))
    if has_vvvv:
        virtual.resize((triangle(v), triangle(v)), refcheck=False)  # This frees the last rows.
        eris.vvvv = virtual
    return eris


def _verdict(lib: Any, solver: Any, orbitals: Any) -> Verdict:
    packed = getattr(solver._scf, "_eri", None)
    if packed is None or solver.direct or getattr(solver._scf, "with_df", None):
        return Verdict.AS_FAST  # PySCF computes the integrals as it goes.
    if not all(isinstance(x, np.ndarray) and x.dtype == np.float64 for x in (packed, orbitals)):
        return Verdict.TYPES
    if orbitals.ndim != 2 or packed.size != triangle(pairs := triangle(len(orbitals))):
        return Verdict.ARGUMENTS
    if not 0 < (o := solver.nocc) < (n := solver.nmo) <= len(orbitals):
        return Verdict.ARGUMENTS
    if orbitals.shape[1] != len(solver.mo_occ):
        return Verdict.ARGUMENTS
    if n < _LEAST_ORBITALS:
        return Verdict.SMALL
    megabytes = 8e-6 * (pairs * (triangle(n - o) + 2 * o * n) + 3 * (o * n) ** 2)
    if megabytes > solver.max_memory - lib.current_memory()[0]:
        return Verdict.MEMORY
    return Verdict.TAKEN if can_compile() else Verdict.NO_COMPILER


def _blocks(length: int) -> list[slice]:
    return [slice(at, min(at + _ROWS, length)) for at in range(0, length, _ROWS)]


def _whole_rows(packed: Array, side: int, rows: slice) -> Array:
    """Returns those rows of the symmetric matrix whose lower triangle is `packed`."""
    first, starts = rows.start, np.cumsum(np.arange(side))
    block = np.empty((rows.stop - first, side))
    block[:, first:] = sliding_window_view(packed, len(block))[starts[first:] + first].T
    for at, row in enumerate(block, first):
        row[:at] = packed[starts[at] : starts[at] + at]
    return block


def _whole(squares: Array, left: Array, right: Array) -> Any:
    quarter = contract("xsr,rp->xsp", squares, left)
    return contract("xsp,sq->xpq", quarter, right)


def _lower(squares: Array, orbitals: Array) -> Array:
    """Returns the transformed matrices, of which only the lower triangles are set."""
    n = orbitals.shape[1]
    quarter, result = contract("xsr,rp->xsp", squares, orbitals), np.empty((len(squares), n, n))
    for start, stop in pairwise([*range(0, n, round_up(1 + n // _STRIPS, _STRIP_MULTIPLE)), n]):
        strip = result[:, start:, start:stop]
        contract("xsp,sq->xpq", quarter[..., start:], orbitals[:, start:stop], out=strip)
    return result
