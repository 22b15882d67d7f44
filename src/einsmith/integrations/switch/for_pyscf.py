"""PySCF's `lib.einsum`, the matrix product behind `lib.dot` and `lib.ddot`, CCSD and (T)."""

import inspect
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from einsmith.imports import ImportWatcher
from einsmith.integrations.switch.hooks import put_before, replace
from einsmith.integrations.switch.ledger import Estimate, Verdict, count, kind_of
from einsmith.runtime import openmp
from einsmith.runtime.heap import raise_thresholds
from einsmith.runtime.threads import follow_host, get_num_threads

_HINTS = ("_contract", "DEBUG")  # These are for PySCF's own implementation.
_LEAST_PRODUCTS = 1 << 18
_SLOWNESS = 1.5  # This is PySCF's time for a matrix product over ours, on its best kernels.
_OWN_CALL_SECONDS, _PLANNING_SECONDS = 1e-5, 1.2e-3
# These are the functions in each module of `pyscf.cc`, and what stands for them in ours.
_SOLVERS = {
    "ccsd": {
        "CCSDBase.ao2mo": "integrals.transform",
        "CCSD.ccsd_t": "integrals.for_triples",
        "kernel": "amplitudes.solve",
        "_contract_s4vvvv_t2": "ladder.contract_ladder",
    },
    **{name: {"kernel": "triples.correction"} for name in ("ccsd_t", "uccsd_t", "gccsd_t")},
}


def hook(lib: Any, undo: ExitStack) -> None:
    helper = lib.numpy_helper
    ours = partial(_einsum, lib)
    if not hasattr(helper, "pytblis"):
        undo.callback(delattr, helper, "pytblis")
        helper.pytblis = None
    replace(helper, "pytblis", SimpleNamespace(einsum=ours, contract=ours), undo)
    replace(helper, "EINSUM_BACKEND", "pytblis", undo)
    for name, dtype in (("_dgemm", np.float64), ("_zgemm", np.complex128)):
        product = _MatrixProduct(lib, np.dtype(dtype))
        put_before(getattr(helper, name, None), product.hook_for, undo)
    for name in _SOLVERS:
        watcher = ImportWatcher(f"pyscf.cc.{name}", partial(_hook_solvers, lib, name, undo))
        undo.callback(watcher.cancel)
    undo.callback(follow_host)
    raise_thresholds()


def _share_threads(lib: Any) -> None:
    follow_host(lib.num_threads())
    openmp.borrow_from(lib.numpy_helper._np_helper._name)


def _einsum(lib: Any, subscripts: str, *operands: Any, **options: Any) -> Any:
    from einsmith.api.contractions import contract, einsum

    count("pyscf.lib.einsum", Verdict.TAKEN)
    _share_threads(lib)
    if options.keys() <= {"optimize"}:
        return einsum(subscripts, *operands, **options)
    for hint in _HINTS:
        options.pop(hint, None)
    if options.get("out") is None:
        options.pop("beta", None)  # PySCF ignores it if there is no `out`.
    return contract(subscripts, *operands, **options)


class _MatrixProduct:
    name = "pyscf.lib.dot"

    def __init__(self, lib: Any, dtype: Any) -> None:
        self._lib, self._dtype = lib, dtype

    def hook_for(self, host: Any) -> Any:
        return lambda arguments, options: self._attempt(*arguments, **options)

    def _attempt(
        self,
        trans_a: str,
        trans_b: str,
        m: int,
        n: int,
        k: int,
        a: Any,
        b: Any,
        c: Any,
        alpha: Any = 1,
        beta: Any = 0,
        offseta: int = 0,
        offsetb: int = 0,
        offsetc: int = 0,
    ) -> Any:
        if int(m) * int(n) * int(k) < _LEAST_PRODUCTS:
            return count(self.name, Verdict.SMALL)
        try:
            x, y = self._block(a, offseta, m, k, trans_a), self._block(b, offsetb, k, n, trans_b)
            z = self._block(c, offsetc, m, n, "N")
            scalar = complex if self._dtype.kind == "c" else float
            scales: dict[str, Any] = {"alpha": scalar(alpha), "beta": scalar(beta)}
        except (TypeError, ValueError, IndexError):
            return count(self.name, Verdict.ARGUMENTS)
        if not alpha or not z.flags.writeable:  # With no alpha, BLAS reads neither factor.
            return count(self.name, Verdict.ARGUMENTS)
        _share_threads(self._lib)
        kind = kind_of((self.name, m, n, k, x.strides, y.strides, z.strides, not beta))
        if not kind.calls:
            kind.judge(self._estimate(x, y, z))
        if kind.has_earned_plan():
            kind.verdict = Verdict.TAKEN
        count(self.name, kind.verdict)
        if kind.verdict is not Verdict.TAKEN:
            return None
        from einsmith.api.contractions import contract

        contract("ik,kj->ij", x, y, out=z, **scales)
        return c

    def _block(self, array: Any, offset: int, rows: int, columns: int, trans: str) -> Any:
        """Returns the matrix that BLAS would see. NumPy checks that it lies within the array."""
        if array.dtype != self._dtype or not array.flags.c_contiguous or trans not in ("N", "T"):
            raise TypeError("PySCF has its own meaning for this")
        size = self._dtype.itemsize
        strides = (array.shape[1] * size, size)[:: 1 if trans == "N" else -1]
        return np.ndarray((rows, columns), self._dtype, array, offset * size, strides)

    def _estimate(self, x: Any, y: Any, z: Any) -> Estimate:
        from einsmith.integrations.switch.estimates import MULTIPLIED_BYTE, STREAMED_BYTE

        products = x.size * z.shape[1] * (2 if self._dtype.kind == "c" else 1)
        work = MULTIPLIED_BYTE * products + STREAMED_BYTE * (x.size + y.size + z.size)
        seconds = work * self._dtype.itemsize / get_num_threads()
        return Estimate(_SLOWNESS * seconds, seconds + _OWN_CALL_SECONDS, _PLANNING_SECONDS)


def _hook_solvers(lib: Any, name: str, undo: ExitStack, module: Any) -> None:
    def attempt(ours: str, host: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Ours is given the module, its function, and every argument of that in order."""
        try:
            call = inspect.signature(host).bind(*arguments, **options)
        except TypeError:  # The host will name the fault.
            return None
        call.apply_defaults()
        _share_threads(lib)
        home, function = ours.split(".")
        part = import_module(f"einsmith.integrations.switch.coupled_cluster.{home}")
        return getattr(part, function)(module, host, *call.args)

    for theirs, ours in _SOLVERS[name].items():
        with suppress(AttributeError):
            put_before(attrgetter(theirs)(module), partial(partial, attempt, ours), undo)
