"""Loads compiled kernels, and the interpreter that launches them (kernels/interpreter.c)."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array, DType
from einsmith.runtime import affinity, openmp
from einsmith.targets.cpu.machine import FRESH_BYTES, LINE_BYTES, l3_numbers, this_machine
from einsmith.targets.cpu.schedule import encode
from einsmith.targets.cpu.source import KernelKey, kernel_source, read_with_includes
from einsmith.toolchain.errors import BuildError, BuildInterruptedError

_INTERPRETER = "interpreter"
_HUGE_PAGE_BYTES = 2 << 20
_FASTCALL = 0x80  # It is METH_FASTCALL, of Python's stable ABI.
_ENTRY_POINTS = (  # They are in the order of `python_api` in kernels/pool.h.
    "PyEval_SaveThread PyEval_RestoreThread PyErr_CheckSignals PyMem_RawMalloc PyMem_RawCalloc "
    "PyMem_RawFree PyObject_CallFunction Py_BuildValue Py_DecRef PyErr_SetString PyLong_AsVoidPtr "
    "PyGILState_Ensure PyGILState_Release PyErr_Fetch PyErr_Restore "
    "PyErr_WriteUnraisable"
)
_DATA_OFFSET = object.__basicsize__  # NumPy's ABI puts the data pointer right after the header.

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_libraries: dict[KernelKey | str, Any] = {}
small_kernels: dict[DType, ctypes.PyDLL] = {}  # These are loaded, and so is the interpreter.
_building = threading.RLock()  # Without it, each thread would start a compiler for the same kernel.
_failures: dict[KernelKey | str, tuple[str, str | None]] = {}  # Each has its cause and its remedy.


def _renew_lock() -> None:
    global _building
    _building = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def load_kernels(keys: Iterable[KernelKey]) -> None:
    """Builds whatever is missing, side by side. Raises BuildError, at once if it did before."""
    affinity.update_helpers_mask()
    wanted: set[KernelKey | str] = {_INTERPRETER, *keys}
    if wanted <= _libraries.keys():
        return
    with _building:
        _build(wanted)


def _build(wanted: set[KernelKey | str]) -> None:
    missing = list(wanted - _libraries.keys() - _failures.keys())
    builders = [threading.Thread(target=_load_ahead, args=[x], daemon=True) for x in missing[1:]]
    with suppress(RuntimeError):  # No thread can start while the interpreter exits.
        for builder in builders:
            builder.start()
    for key in missing[:1]:
        # If a signal's handler lets the program go on, the build is tried again below.
        with suppress(BuildInterruptedError):
            _load(key)
    for builder in filter(threading.Thread.is_alive, builders):
        builder.join()
    for key in wanted:
        _load(key)
        if key in _failures:
            raise BuildError(*_failures[key])
    for key in _libraries.copy():
        if isinstance(key, KernelKey) and key.family == "small" and key.isa == this_machine().isa:
            small_kernels[key.dtypes[0]] = _libraries[key]


def _load(key: Any) -> None:
    if key in _libraries or key in _failures:
        return
    try:
        _add_library(key)
    except BuildInterruptedError:
        raise
    except BuildError as error:
        _failures[key] = error.cause, error.remedy


def _load_ahead(key: Any) -> None:
    """Notes no failure, since Ctrl-C stops this thread's compiler but raises in another thread."""
    affinity.unbind_this_thread()
    with suppress(BuildError):
        _add_library(key)


def _add_library(key: Any) -> None:
    _libraries.setdefault(key, _load_interpreter() if key == _INTERPRETER else _load_kernel(key))


def _load_library(source: str, flags: Sequence[str]) -> ctypes.PyDLL:
    # At the top, this import would take a third of the time to import `einsum`.
    from einsmith.toolchain.libraries import load_library

    return load_library(source, flags, this_machine().name)


def _load_kernel(key: KernelKey) -> ctypes.PyDLL:
    library = _load_library(kernel_source(key), key.flags)
    library.table_bytes.argtypes = [ctypes.c_void_p]
    library.table_bytes.restype = ctypes.c_int64
    library.prepare.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    library.prepare.restype = None
    return library


def _load_interpreter() -> Any:
    probe = np.empty(1)
    if ctypes.c_void_p.from_address(id(probe) + _DATA_OFFSET).value != probe.ctypes.data:
        raise BuildError("this Python lays out NumPy arrays in an unknown way")
    library: Any = _load_library(read_with_includes("kernels/interpreter.c"), ["-pthread"])
    functions = [address_of(getattr(ctypes.pythonapi, name)) for name in _ENTRY_POINTS.split()]
    library.l3_map = _l3_map()
    shared = [ctypes.addressof(x) for x in (openmp.team, affinity.helpers_mask, library.l3_map)]
    facts = (id(int), id(MemoryError), _DATA_OFFSET, threading.main_thread().ident, *shared)
    library.start((ctypes.c_void_p * (len(functions) + len(facts)))(*functions, *facts))
    library.methods = {}
    for name in ("run_plan", "run_small"):
        # This is a `PyMethodDef`. Functions point to it until Python exits, so it is never freed.
        text = ctypes.c_char_p(name.encode())
        method = (ctypes.c_void_p * 4)(address_of(text), address_of(library[name]), _FASTCALL)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((method, text)))
        library.methods[name] = ctypes.addressof(method)
    os.register_at_fork(after_in_child=library.forget_helpers)
    return library


def _l3_map() -> "ctypes.Array[ctypes.c_uint16]":
    """Returns the `l3_map` of kernels/pool.h."""
    cores = 8 * len(affinity.helpers_mask)
    return (ctypes.c_uint16 * (1 + cores))(this_machine().l3_cores, *l3_numbers()[:cores])


def address_of(function: Any) -> int:
    return ctypes.c_size_t.from_buffer(function).value


class AddressTables:
    """The address tables of one schedule, whose kernel must have been loaded."""

    def __init__(self, schedule: Any) -> None:
        library, self._plan = _libraries[schedule.key], encode(schedule.fields())
        plan_address = self._plan.buffer_info()[0]
        self.bytes: int = library.table_bytes(plan_address)
        self._memory, offset = aligned_memory(self.bytes)
        self.address, self.work = address_of_data(self._memory) + offset, address_of(library.work)
        library.prepare(plan_address, self.address)
        # The C struct starts with its `needs`.
        self.tasks, self.scratch_bytes = (ctypes.c_int64 * 2).from_address(self.address)


class _Words(np.ndarray[Any, Any]):
    """An encoded plan, or settings. It keeps alive the objects whose addresses it holds."""

    owners: object


def built_in(name: str, words: Sequence[int], owners: object) -> Callable[..., Any]:
    """Binds an entry point of the interpreter to its words. A call through ctypes is slower."""
    encoded = np.array(words, np.int64).view(_Words)
    encoded.owners = owners
    run: Callable[..., Any] = _new_function(_libraries[_INTERPRETER].methods[name], encoded, None)
    return run


def without_lock(run: Any) -> tuple[int, int]:
    """Returns the addresses of `run_plan_without_lock`, and of the plan that `run` is bound to."""
    return address_of(_libraries[_INTERPRETER].run_plan_without_lock), address_of_data(run.__self__)


def aligned_memory(size: int) -> tuple[Array, int]:
    """Returns a buffer, and the offset from which `size` bytes start on a cache line.

    A fresh mapping is wide enough for whole huge pages, or its ends would take hundreds of faults.
    """
    unit = _HUGE_PAGE_BYTES if size >= FRESH_BYTES else LINE_BYTES
    memory = np.empty(size + 2 * unit, np.uint8)
    return memory, -address_of_data(memory) % unit


def address_of_data(data: Array) -> int:
    """Several times quicker than `data.ctypes.data`."""
    return ctypes.c_size_t.from_address(id(data) + _DATA_OFFSET).value
