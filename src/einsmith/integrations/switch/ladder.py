"""The particle-particle ladder of PySCF's CCSD, `sum(t2[x,c,d] * (ac|bd))`, on packed integrals.

PySCF gathers, unpacks and transposes large blocks of them in every iteration. Here the rows of one
`a` are unpacked into a buffer that stays in cache, and are used for both (ac|bd) and (ca|bd).
"""

from functools import partial, reduce
from operator import iadd
from typing import Any

import numpy as np

from einsmith.api.contractions import contract
from einsmith.integers import round_up
from einsmith.integrations.switch.ledger import Verdict, can_compile, count
from einsmith.integrations.switch.workers import workers
from einsmith.ir.dtypes import Array
from einsmith.runtime.threads import get_num_threads

_NAME = "pyscf.cc vvvv"
_LEAST_PRODUCTS = 5e7  # A smaller ladder would not repay its plans in a solver's iterations.
_MEMORY_SHARE = 0.25  # The threads' own buffers may take this much of the solver's limit.
_ROWS = 8  # Blocks are padded to a multiple of this, so that few plans are needed.


def contract_ladder(
    lib: Any, mycc: Any, mol: Any, vvvv: Any, t2: Any, out: Any = None, verbose: Any = None
) -> Any:
    """Stands for `_contract_s4vvvv_t2`. Returns None to leave the call with PySCF."""
    first, second = t2.shape[-2:]
    packed = tuple(n * (n + 1) // 2 for n in (first, second))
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
    with workers() as pool:
        rows = [range(share, first, shares) for share in range(shares)]
        sums = reduce(iadd, pool.map(partial(_over_rows, lib, vvvv, t), rows))
    result = np.ndarray(t2.shape, t2.dtype, out)
    result.reshape(-1, first, second)[...] = sums[:, :first]
    return result


def _over_rows(lib: Any, vvvv: Any, t: Array, values_of_a: range) -> Array:
    if lib.num_threads() > 1:
        lib.num_threads(1)  # This holds for the calling thread alone.
    sums, buffer = np.zeros_like(t), np.zeros((*t.shape[1:], t.shape[2]))
    for a in values_of_a:
        start, rows = a * (a + 1) // 2, round_up(a + 1, _ROWS)
        lib.unpack_tril(np.asarray(vvvv[start : start + a + 1]), out=buffer)
        buffer[a] /= 2  # Both products have the term with c = a.
        contract("xcd,cdb->xb", t[:, :rows], buffer[:rows], out=sums[:, a], beta=1)
        contract("xd,cbd->xcb", t[:, a], buffer[:rows], out=sums[:, :rows], beta=1)
    return sums
