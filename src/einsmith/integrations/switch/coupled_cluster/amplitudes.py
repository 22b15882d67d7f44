"""The iterations of PySCF's closed-shell CCSD, as a program in index notation.

The equations are those of Hirata, Podeszwa, Tobita and Bartlett (2004), with the rings gathered
into four products. PySCF's own loop still runs, with its DIIS, its tests and its log.
"""

from typing import Any

import numpy as np

from einsmith.api.kernel import compile
from einsmith.integers import triangle
from einsmith.integrations.switch.coupled_cluster.ladder import PairLadder
from einsmith.integrations.switch.hooks import is_inherited
from einsmith.integrations.switch.ledger import Verdict, can_compile, count
from einsmith.ir.dtypes import Array

_LEAST_PRODUCTS = 5e7  # Smaller iterations would not repay their plans.
_DOUBLES_HELD = 24  # The program and DIIS hold about so many tensors of the size of t2.
_BLOCKS = ("oooo", "ovoo", "oovv", "ovvo", "ovvv", "vvvv")

# g is (kc|ld), and e is twice that less its exchange. r is half of the doubles' residual.
_UPDATE = """
u[i,j,a,b] = 2 * t2[i,j,a,b] - t2[i,j,b,a]
z[i,j,k,a] = sum(tau[i,j,c,d] * ovvv[k,d,c,a])
coulomb[k,c,i,a] = sum(ovvv[k,c,d,a] * t1[i,d])
exchange[k,c,i,a] = sum(ovvv[k,d,c,a] * t1[i,d])
h[l,c,k,i] = ovoo[l,c,k,i] + sum(g[l,c,k,d] * t1[i,d])

Fov[k,c] = fov[k,c] + sum(e[k,c,l,d] * t1[l,d])
Foo[k,i] = foo[k,i] + sum(e[k,c,l,d] * tau[i,l,c,d])
Fvv[a,c] = fvv[a,c] - sum(e[k,c,l,d] * tau[k,l,a,d])
Goo[k,i] = Foo[k,i] - sum((Fov[k,c] - 2 * fov[k,c]) * t1[i,c])
s[i,a] = (
    fov[i,a] + sum(Fvv[a,c] * t1[i,c]) - sum(Goo[k,i] * t1[k,a]) + sum(Fov[k,c] * u[i,k,a,c])
    + sum(ring[k,c,i,a] * t1[k,c]) + 2 * sum(z[i,k,k,a]) - sum(z[k,i,k,a])
    - sum(eoo[l,c,k,i] * tau[k,l,a,c])
)
new1[i,a] = s[i,a] / gap[i,a]

Loo[k,i] = Foo[k,i] + sum(fov[k,c] * t1[i,c]) + sum(eoo[l,c,k,i] * t1[l,c])
Lvv[a,c] = Fvv[a,c] - sum(fov[k,c] * t1[k,a]) + 2 * sum(exchange[k,c,k,a]) - sum(coulomb[k,c,k,a])
W[k,l,i,j] = oooo[k,i,l,j] + sum(g[k,c,l,d] * tau[i,j,c,d]) + 2 * sum(ovoo[l,c,k,i] * t1[j,c])
X[k,c,i,a] = oovv[k,i,c,a] + exchange[k,c,i,a]
X[k,c,i,a] -= sum(h[l,c,k,i] * t1[l,a]) + sum(g[l,c,k,d] * t2[l,i,a,d]) / 2
m[k,c,l,i] = 2 * h[k,c,l,i] - h[l,c,k,i]
A[k,c,i,a] = ring[k,c,i,a] + 2 * coulomb[k,c,i,a] - exchange[k,c,i,a]
A[k,c,i,a] += sum(e[k,c,l,d] * u[l,i,d,a]) / 2 - sum(m[k,c,l,i] * t1[l,a])
D[i,j,a,b] = sum(X[k,c,i,a] * t2[j,k,c,b])
Y[i,j,k,a] = z[i,j,k,a] + h[i,a,k,j] + sum(oovv[k,j,c,a] * t1[i,c])

r[i,j,a,b] += g[i,a,j,b] / 2 + coulomb[i,a,j,b] - D[i,j,a,b] / 2 - D[i,j,b,a]
r[i,j,a,b] += sum(A[k,c,i,a] * u[k,j,c,b]) / 2 + sum(W[k,l,i,j] * tau[k,l,a,b]) / 2
r[i,j,a,b] += sum(t2[i,j,a,c] * Lvv[b,c]) - sum(Loo[k,i] * t2[k,j,a,b])
r[i,j,a,b] -= sum(Y[i,j,k,a] * t1[k,b])
new2[i,j,a,b] = (r[i,j,a,b] + r[j,i,b,a]) / (gap[i,a] + gap[j,b])
"""


def solve(ccsd: Any, host: Any, solver: Any, eris: Any, t1: Any, t2: Any, *options: Any) -> Any:
    """Stands for `kernel` in PySCF's module `ccsd`. Returns None to leave the call there."""
    callback = options[-1]  # It may change the integrals between iterations.
    if not is_inherited(solver, ccsd.CCSDBase, "update_amps", "_add_vvvv"):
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


class _Update:
    """Stands for a solver's `update_amps`, with what stays the same between iterations."""

    def __init__(self, lib: Any, eris: Any, level_shift: float) -> None:
        o, v = eris.ovvo.shape[:2]
        holes, particles = eris.mo_energy[:o], eris.mo_energy[o:] + level_shift
        g = np.ascontiguousarray(eris.ovvo.swapaxes(2, 3))
        self._inputs = {
            "foo": eris.fock[:o, :o] - np.diag(holes),
            "fvv": eris.fock[o:, o:] - np.diag(particles),
            "fov": eris.fock[:o, o:],
            "gap": holes[:, None] - particles,
            "g": g,
            "e": 2 * g - g.swapaxes(1, 3),
            "ring": 2 * g - eris.oovv.swapaxes(1, 2),
            "eoo": 2 * eris.ovoo - eris.ovoo.swapaxes(0, 2),
            "oooo": eris.oooo,
            "ovoo": eris.ovoo,
            "oovv": eris.oovv,
            "ovvv": eris.get_ovvv(slice(None)),
        }
        self._ladder = PairLadder(lib, eris.vvvv, v)
        sizes = dict.fromkeys("ijkl", o) | dict.fromkeys("abcd", v)
        self._kernel = compile(_UPDATE, sizes, dynamic=True, outputs=["new1", "new2"])

    def __call__(self, t1: Array, t2: Array, eris: Any) -> Any:
        tau = t2 + t1[:, None, :, None] * t1[:, None]
        return self._kernel(t1=t1, t2=t2, tau=tau, r=self._ladder(tau), **self._inputs)
