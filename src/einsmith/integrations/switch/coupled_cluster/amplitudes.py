"""The iterations of PySCF's closed-shell CCSD.

The equations are those of Hirata, Podeszwa, Tobita and Bartlett (2004), with the rings gathered
into four products. PySCF's own loop still runs, with its DIIS, its tests and its log.
"""

from typing import Any

import numpy as np

from einsmith.api.contractions import contract
from einsmith.integers import triangle
from einsmith.integrations.switch.coupled_cluster.ladder import PairLadder
from einsmith.integrations.switch.hooks import is_inherited
from einsmith.integrations.switch.ledger import Verdict, can_compile, count
from einsmith.ir.dtypes import Array

_LEAST_PRODUCTS = 5e7  # Smaller iterations would not repay their plans.
_DOUBLES_HELD = 24  # An iteration and DIIS hold about so many tensors of the size of t2.
_BLOCKS = ("oooo", "ovoo", "oovv", "ovvo", "ovvv", "vvvv")
# A subclass with one of these of its own may change the integrals, or break t2's symmetry.
_STEPS = ("update_amps", "_add_vvvv", "get_init_guess", "init_amps", "run_diis", "energy")


def solve(ccsd: Any, host: Any, solver: Any, eris: Any, t1: Any, t2: Any, *options: Any) -> Any:
    """Stands for `kernel` in PySCF's module `ccsd`. Returns None to leave the call there."""
    callback = options[-1]  # It may change the integrals between iterations.
    if not is_inherited(solver, ccsd.CCSDBase, *_STEPS):
        return None  # Other methods share this loop.
    verdict = Verdict.WATCHED if callback else _verdict(ccsd, solver, eris, t1, t2)
    count("pyscf.cc.ccsd", verdict)
    if verdict is not Verdict.TAKEN:
        return None
    solver.update_amps = _Update(ccsd.lib, eris, solver.level_shift)
    try:
        return host(solver, eris, t1, t2, *options)
    finally:
        del solver.update_amps


def _verdict(ccsd: Any, solver: Any, eris: Any, t1: Any, t2: Any) -> Verdict:
    if type(eris) is not ccsd._ChemistsERIs or solver.direct or solver.cc2:
        return Verdict.ARGUMENTS
    given = [x for x in (t1, t2) if x is not None]
    arrays = [eris.fock, eris.mo_energy, *given, *(getattr(eris, x) for x in _BLOCKS)]
    if not all(isinstance(x, np.ndarray) and x.dtype == np.float64 for x in arrays):
        return Verdict.TYPES
    o, v = eris.ovvo.shape[:2]
    if (eris.ovvv.shape, eris.vvvv.shape) != ((o, v, triangle(v)), (triangle(v), triangle(v))):
        return Verdict.ARGUMENTS
    if t1 is not None and t1.shape != (o, v):
        return Verdict.ARGUMENTS
    if t2 is not None and (
        t2.shape != (o, o, v, v) or not np.allclose(t2, t2.transpose(1, 0, 3, 2), 0, 1e-12)
    ):
        return Verdict.ARGUMENTS
    if triangle(o) * v**4 <= _LEAST_PRODUCTS:
        return Verdict.SMALL
    megabytes = 8e-6 * (1.2 * eris.vvvv.size + o * v**3 + _DOUBLES_HELD * eris.ovvo.size)
    if megabytes > solver.max_memory - ccsd.lib.current_memory()[0]:
        return Verdict.MEMORY
    return Verdict.TAKEN if can_compile() else Verdict.NO_COMPILER


def _add(total: Array, scale: float, subscripts: str, *factors: Array) -> None:
    contract(subscripts, *factors, out=total, alpha=scale, beta=1)


def _less_exchange(tensor: Array, subscripts: str) -> Array:
    """Returns twice the tensor, less that transpose of it."""
    result: Array = contract(subscripts, tensor, out=np.empty(tensor.shape), alpha=-1)
    _add(result, 2, "...->...", tensor)
    return result


class _Update:
    """Stands for a solver's `update_amps`. g is (kc|ld), and Lx is 2 x less its exchange."""

    def __init__(self, lib: Any, eris: Any, level_shift: float) -> None:
        o, v = eris.ovvo.shape[:2]
        holes, particles = eris.mo_energy[:o], eris.mo_energy[o:] + level_shift
        self._gap = holes[:, None] - particles
        self._gaps = self._gap[:, None, :, None] + self._gap[:, None]
        self._foo = eris.fock[:o, :o] - np.diag(holes)
        self._fvv = eris.fock[o:, o:] - np.diag(particles)
        self._fov = eris.fock[:o, o:]
        self._g = np.ascontiguousarray(eris.ovvo.swapaxes(2, 3))
        self._Lg = _less_exchange(self._g, "kdlc->kcld")
        self._Lovoo = _less_exchange(eris.ovoo, "kcli->lcki")
        self._ovvv = eris.get_ovvv(slice(None))
        self._ladder = PairLadder(lib, eris.vvvv, v)

    def __call__(self, t1: Array, t2: Array, eris: Any) -> tuple[Array, Array]:
        """s is the singles' residual, and `r[i,j,a,b] + r[j,i,b,a]` is the doubles'."""
        g, Lg, Lovoo, ovvv, fov = self._g, self._Lg, self._Lovoo, self._ovvv, self._fov
        tau, u = t2.copy(), _less_exchange(t2, "ijba->ijab")
        _add(tau, 1, "ia,jb->ijab", t1, t1)
        r = self._ladder(tau)
        Y = contract("ijcd,kdca->ijka", tau, ovvv)
        A = contract("kcda,id->kcia", ovvv, t1)
        X = contract("kdca,id->kcia", ovvv, t1)

        Fov = fov + contract("kcld,ld->kc", Lg, t1)
        Foo = self._foo + contract("kcld,ilcd->ki", Lg, tau)
        Fvv = self._fvv - contract("kcld,klad->ac", Lg, tau)
        s = fov + t1 @ Fvv.T - (Foo.T - t1 @ (Fov - 2 * fov).T) @ t1
        s += 2 * Y.trace(0, 1, 2) - Y.trace(0, 0, 2)
        _add(s, 1, "kc,ikac->ia", Fov, u)
        _add(s, 2, "kcia,kc->ia", g, t1)
        _add(s, -1, "kica,kc->ia", eris.oovv, t1)
        _add(s, -1, "lcki,klac->ia", Lovoo, tau)

        Foo += fov @ t1.T + contract("lcki,lc->ki", Lovoo, t1)
        Fvv += (2 * X.trace(0, 0, 2) - A.trace(0, 0, 2) - fov.T @ t1).T
        _add(r, 1, "ijac,bc->ijab", t2, Fvv)
        _add(r, -1, "ki,kjab->ijab", Foo, t2)

        W = eris.oooo.swapaxes(1, 2) + contract("kcld,ijcd->klij", g, tau)
        _add(W, 2, "lcki,jc->klij", eris.ovoo, t1)
        _add(r, 0.5, "klij,klab->ijab", W, tau)

        h = eris.ovoo + contract("lckd,id->lcki", g, t1)
        Y += h.transpose(0, 3, 2, 1)
        _add(Y, 1, "kjca,ic->ijka", eris.oovv, t1)
        _add(r, -1, "ijka,kb->ijab", Y, t1)

        # The rings. A starts as (kc|da) t1[i,d] and X as (kd|ca) t1[i,d].
        _add(r, 0.5, "iajb->ijab", g)
        _add(r, 1, "iajb->ijab", A)
        _add(X, 1, "kica->kcia", eris.oovv)
        _add(A, 1, "...->...", g)
        _add(A, -0.5, "...->...", X)
        _add(A, -0.5, "kcli,la->kcia", _less_exchange(h, "lcki->kcli"), t1)
        _add(A, 0.25, "kcld,lida->kcia", Lg, u)
        _add(r, 1, "kcia,kjcb->ijab", A, u)
        _add(X, -1, "lcki,la->kcia", h, t1)
        _add(X, -0.5, "lckd,liad->kcia", g, t2)
        contract("kcia,jkcb->ijab", X, t2, out=u)
        _add(r, -0.5, "...->...", u)
        _add(r, -1, "ijba->ijab", u)

        contract("jiba->ijab", r, out=tau)
        tau += r
        tau /= self._gaps
        return s / self._gap, tau
