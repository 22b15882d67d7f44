"""Opens and closes the switch. Each host's hooks load only once the program has loaded the host."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType

from einsmith.imports import ImportWatcher
from einsmith.integrations.switch.ledger import CallReport

# Each host's module has one of ours, whose `hook(host, undo)` leaves in `undo` what restores it.
_HOSTS = {
    "numpy": "switch.for_numpy",
    "cotengra.contract": "switch.for_cotengra",
    "tensorly.tenalg.core_tenalg": "switch.for_tensorly",
    "torch": "switch.for_pytorch",
    "pyscf.lib": "pyscf",
}


class _Switch:
    """It is on for every thread, from the first block's start until no block is open."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._blocks: list[str | None] = []  # Each has its precision.
        self.precision: str | None = None
        self._undo = ExitStack()

    def open(self, precision: str | None) -> None:
        with self.lock:
            self._blocks.append(precision)
            self.precision = None if None in self._blocks else precision
            for host, ours in _HOSTS.items() if len(self._blocks) == 1 else ():
                self._undo.callback(ImportWatcher(host, partial(self._hook, ours)).cancel)

    def _hook(self, ours: str, host: ModuleType) -> None:
        module = import_module(f"einsmith.integrations.{ours}")
        with self.lock:
            if self._blocks:
                module.hook(host, self._undo)

    def close(self, precision: str | None) -> None:
        with self.lock:
            self._blocks.remove(precision)
            self.precision = None if None in self._blocks else next(iter(self._blocks), None)
            if not self._blocks:
                self._undo.close()


_switch = _Switch()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_switch, "lock", threading.RLock()))


def allowed_precision() -> str | None:
    """Returns "fast" only while every open block allows it."""
    return _switch.precision


@contextmanager
def accelerate(*, precision: str | None = None) -> Iterator[CallReport]:
    """Inside the block, other libraries' contractions and convolutions run on our kernels.

    It serves NumPy, PyTorch, PySCF, opt_einsum, quimb, cotengra and TensorLy, whenever they are
    imported. A call that would not gain stays with its own library. Print what the block gives for
    a table of what was taken, what was left and why. With `precision="fast"`, PyTorch's
    convolutions may use Winograd's method and the FFT, which round differently.
    """
    if precision is not None and (precision := str(precision).lower()) != "fast":
        raise ValueError(f"precision must be None or 'fast', not {precision!r:.80}")
    report = CallReport()
    try:
        _switch.open(precision)
        yield report
    finally:
        _switch.close(precision)
        report.close()
