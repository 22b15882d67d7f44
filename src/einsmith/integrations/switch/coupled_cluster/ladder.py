"""The particle-particle ladder of PySCF's CCSD, `sum(t2[x,c,d] * (ac|bd))`, on packed integrals.

PySCF gathers, unpacks and transposes large blocks of them in every iteration. `contract_ladder`
unpacks the rows of one `a` into a buffer that stays in cache, and uses them for both (ac|bd) and
(ca|bd). `PairLadder` is for a solver that has many iterations in which to repay a rearranged copy.
"""

from functools import partial, reduce
from operator import iadd
from typing import Any

import numpy as np

from einsmith.api.contractions import contract
from einsmith.integers import round_up, triangle
from einsmith.integrations.switch.coupled_cluster.workers import workers
from einsmith.integrations.switch.ledger import Verdict, can_compile, count
from einsmith.ir.dtypes import Array
from einsmith.runtime.threads import get_num_threads

_NAME = "pyscf.cc vvvv"
_LEAST_PRODUCTS = 5e7  # A smaller ladder would not repay its plans in a solver's iterations.
_MEMORY_SHARE = 0.25  # The threads' own buffers may take this much of the solver's limit.
_ROWS = 8  # Blocks are padded to a multiple of this, so that few plans are needed.
_PANEL = 12  # A panel of pairs has so many values of `a`.


def contract_ladder(
    ccsd: Any, host: Any, mycc: Any, mol: Any, vvvv: Any, t2: Any, out: Any, verbose: Any
) -> Any:
    """Stands for `_contract_s4vvvv_t2`. Returns None to leave the call with PySCF."""
    lib, (first, second) = ccsd.lib, t2.shape[-2:]
    packed = triangle(first), triangle(second)
    if getattr(vvvv, "shape", None) != packed or not t2.dtype == vvvv.dtype == np.float64:
        return count(_NAME, Verdict.ARGUMENTS)
    if t2.size * first * second <= _LEAST_PRODUCTS:
        return count(_NAME, Verdict.SMALL)
    if not can_compile():
        return count(_NAME, Verdict.NO_COMPILER)
    count(_NAME, Verdict.TAKEN)

    t = np.zeros((t2.size // (first * second), round_up(first, _ROWS), second))
    t[:, :first] = t2.reshape(-1, first, second)
    megabytes = 1e-6 * (t.nbytes + t[0].nbytes * second)
    shares = int(np.clip(_MEMORY_SHARE * mycc.max_memory / megabytes, 1, get_num_threads()))
    with workers(lib) as pool:
        rows = [range(share, first, shares) for share in range(shares)]
        sums = reduce(iadd, pool.map(partial(_over_rows, lib, vvvv, t), rows))
    result = np.ndarray(t2.shape, t2.dtype, out)
    result.reshape(-1, first, second)[...] = sums[:, :first]
    return result


def _over_rows(lib: Any, vvvv: Any, t: Array, values_of_a: range) -> Array:
    sums, buffer = np.zeros_like(t), np.zeros((*t.shape[1:], t.shape[2]))
    for a in values_of_a:
        start, rows = triangle(a), round_up(a + 1, _ROWS)
        lib.unpack_tril(np.asarray(vvvv[start : start + a + 1]), out=buffer)
        buffer[a] /= 2  # Both products have the term with c = a.
        contract("xcd,cdb->xb", t[:, :rows], buffer[:rows], out=sums[:, a], beta=1)
        contract("xd,cbd->xcb", t[:, a], buffer[:rows], out=sums[:, :rows], beta=1)
    return sums


class PairLadder:
    """The ladder in sums and differences of pairs, which take half the arithmetic.

    That is the method of Scuseria, Janssen and Schaefer (1988). (ac|bd) + (ad|bc) and
    (ac|bd) - (ad|bc) are symmetric matrices over the pairs ab and cd, so only one triangle is kept.
    """

    def __init__(self, lib: Any, vvvv: Any, virtual: int) -> None:
        spans = [range(a, min(a + _PANEL, virtual)) for a in range(0, virtual, _PANEL)][::-1]
        with workers(lib) as pool:
            self._panels = list(pool.map(partial(_panel, lib, vvvv), spans))

    def __call__(self, tau: Array) -> Array:
        """Returns a tensor r, where `r[i,j,a,b] + r[j,i,b,a]` is the ladder."""
        (i, j), (a, b) = np.tril_indices(len(tau)), np.tril_indices(tau.shape[2])
        lower = tau[i, j]
        forward, backward = lower[:, a, b], lower[:, b, a]
        pairs = np.stack([forward + backward, forward - backward]) * np.where(a == b, 0.25, 0.5)
        sums = np.zeros_like(pairs)
        for panel in self._panels:
            _, end, width = panel.shape
            own = slice(end - width, end)
            contract("sxc,sca->sxa", pairs[..., :end], panel, out=sums[..., own], beta=1)
            contract("sxa,sca->sxc", pairs[..., own], panel, out=sums[..., :end], beta=1)
        lower[:, a, b], lower[:, b, a] = sums[0] + sums[1], sums[0] - sums[1]
        lower[i == j] /= 2
        result = np.zeros_like(tau)
        result[i, j] = lower
        return result


def _panel(lib: Any, vvvv: Any, span: range) -> Array:
    """Returns the two matrices' columns for these values of `a`, down to the diagonal."""
    first, end = triangle(span.start), triangle(span.stop)
    panel = np.zeros((2, end, end - first))
    for a in span:
        start, stop = triangle(a), triangle(a + 1)
        cube = lib.unpack_tril(vvvv[start:stop, :stop])
        c, d = np.tril_indices(a + 1)
        forward, backward = cube[c, d], cube[d, c]
        columns = panel[:, :stop, start - first : stop - first]
        np.add(forward, backward, out=columns[0])
        np.subtract(forward, backward, out=columns[1])
        columns[:, start:] /= 2  # Both products have the terms with c = a.
    return panel
