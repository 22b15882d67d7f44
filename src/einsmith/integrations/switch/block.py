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
        self._blocks = 0
        self._undo = ExitStack()

    def open(self) -> None:
        with self.lock:
            self._blocks += 1
            for host, ours in _HOSTS.items() if self._blocks == 1 else ():
                self._undo.callback(ImportWatcher(host, partial(self._hook, ours)).cancel)

    def _hook(self, ours: str, host: ModuleType) -> None:
        module = import_module(f"einsmith.integrations.{ours}")
        with self.lock:
            if self._blocks:
                module.hook(host, self._undo)

    def close(self) -> None:
        with self.lock:
            self._blocks -= 1
            if not self._blocks:
                self._undo.close()


_switch = _Switch()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_switch, "lock", threading.RLock()))


@contextmanager
def accelerate() -> Iterator[CallReport]:
    """Inside the block, other libraries' contractions and convolutions run on our kernels.

    It serves NumPy, PyTorch, PySCF, opt_einsum, quimb, cotengra and TensorLy, whenever they are
    imported. A call that would not gain stays with its own library. Print what the block gives for
    a table of what was taken, what was left and why.
    """
    report = CallReport()
    try:
        _switch.open()
        yield report
    finally:
        _switch.close()
        report.close()
