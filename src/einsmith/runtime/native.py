"""Loads compiled kernels and launches them on the thread pool (kernels/pool.c)."""

import ctypes
import os
import threading
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from struct import Struct
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.planning.view import MAX_EXTRAS
from einsmith.runtime import affinity, openmp
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.targets.cpu.machine import FRESH_BYTES, LINE_BYTES, this_machine
from einsmith.targets.cpu.schedule import CpuSchedule, encode
from einsmith.targets.cpu.source import KernelKey, kernel_source, read_with_includes, sum_type_for
from einsmith.targets.cpu.tasks import threads_for
from einsmith.toolchain.errors import BuildError, BuildInterruptedError

if TYPE_CHECKING:
    from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule

_POOL = "pool"
_OUT_OF_MEMORY = 2
_HUGE_PAGE_BYTES = 2 << 20
_NO_SCRATCH = "there is no memory left for a kernel's scratch space"
_ARRAYS = [Struct(f"{4 + n}Q{8 * (MAX_EXTRAS - n)}xQ") for n in range(MAX_EXTRAS + 1)]  # by extras
_DATA_OFFSET = object.__basicsize__  # NumPy's ABI puts the data pointer right after the header

_libraries: dict[KernelKey | str, Any] = {}
_failures: dict[KernelKey | str, tuple[str, str | None]] = {}  # the cause and the remedy


def load_kernels(keys: Iterable[KernelKey]) -> None:
    """Builds whatever is missing, side by side. Raises BuildError, at once if it did before."""
    affinity.update_helpers_mask()
    wanted: set[KernelKey | str] = {_POOL, *keys}
    if wanted <= _libraries.keys():
        return
    missing = list(wanted - _libraries.keys() - _failures.keys())
    builders = [threading.Thread(target=_load_ahead, args=[x], daemon=True) for x in missing[1:]]
    with suppress(RuntimeError):  # no thread can start while the interpreter exits
        for builder in builders:
            builder.start()
    for key in missing[:1]:
        with suppress(BuildInterruptedError):  # a handler let the program go on, so try again below
            _load(key)
    for builder in filter(threading.Thread.is_alive, builders):
        builder.join()
    for key in wanted:
        _load(key)
        if key in _failures:
            raise BuildError(*_failures[key])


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
    _libraries.setdefault(key, _load_pool() if key == _POOL else _load_kernel(key))


def _load_library(source: str, flags: Sequence[str]) -> ctypes.PyDLL:
    from einsmith.toolchain.libraries import load_library  # a third of the time to import einsum

    return load_library(source, flags, this_machine().name)


def _load_kernel(key: KernelKey) -> ctypes.PyDLL:
    library = _load_library(kernel_source(key), key.isa.flags)
    library.table_bytes.argtypes = [ctypes.c_void_p]
    library.table_bytes.restype = ctypes.c_int64
    library.prepare.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    library.prepare.restype = None
    return library


def _load_pool() -> ctypes.PyDLL:
    probe = np.empty(1)
    if ctypes.c_void_p.from_address(id(probe) + _DATA_OFFSET).value != probe.ctypes.data:
        raise BuildError("this interpreter lays out NumPy arrays in an unknown way")
    library = _load_library(read_with_includes("kernels/pool.c"), ["-pthread"])
    api = ctypes.pythonapi
    entry_points = (api.PyEval_SaveThread, api.PyEval_RestoreThread, api.PyErr_CheckSignals)
    main_thread = threading.main_thread().ident
    shared = ctypes.addressof(openmp.team), ctypes.addressof(affinity.helpers_mask)
    facts = (_DATA_OFFSET, main_thread, *shared)
    library.start((ctypes.c_void_p * 7)(*map(_address_of, entry_points), *facts))
    library.run.argtypes = [ctypes.c_void_p, *[ctypes.py_object] * 4]
    library.run_at.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    library.are_finite.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint64]
    library.are_finite.restype = ctypes.c_bool
    os.register_at_fork(after_in_child=library.forget_helpers)
    return library


def _address_of(function: Any) -> int:
    return ctypes.c_size_t.from_buffer(function).value


class _Needs(ctypes.Structure):
    """`needs` in call.h."""

    _fields_ = (("tasks", ctypes.c_int64), ("scratch_bytes", ctypes.c_int64))


class Launch:
    """One schedule, with its address tables built. Its kernel must have been loaded."""

    def __init__(self, schedule: "CpuSchedule | CpuFusedSchedule") -> None:
        key, self.cycles = schedule.key, schedule.estimate.cycles
        library = _libraries[key]
        self._plan = encode(schedule.fields())
        plan_address = self._plan.buffer_info()[0]
        self.table_bytes: int = library.table_bytes(plan_address)
        self._tables, offset = aligned_memory(self.table_bytes)
        tables_address = address_of_data(self._tables) + offset
        library.prepare(plan_address, tables_address)
        self.needs = _Needs.from_address(tables_address)
        self._launch = array("Q", [_address_of(library.work), tables_address, schedule.threads])
        self._address = self._launch.buffer_info()[0]
        self._run, self._run_at = _libraries[_POOL].run, _libraries[_POOL].run_at
        self._swapped = isinstance(schedule, CpuSchedule) and schedule.swapped
        self._unscaled = UNSCALED.as_array(sum_type_for(key.dtypes[2]))
        self._unscaled_at = address_of_data(self._unscaled)

    def run(self, a: Array, b: Array, c: Array, scales: Scales) -> None:
        """The arrays must have the shapes, strides and types that the schedule was made for."""
        if self._swapped:
            a, b = b, a
        values = self._unscaled if scales is UNSCALED else scales.as_array(self._unscaled.dtype)
        if self._run(self._address, a, b, c, values) == _OUT_OF_MEMORY:
            raise MemoryError(_NO_SCRATCH)

    def run_at(self, addresses: list[int], scales: Scales, absent: int = 0) -> None:
        """Takes the addresses of A, B, C and the epilogue's tensors; see `arrays` in call.h."""
        a, b, c, *extras = addresses
        if self._swapped:
            a, b = b, a
        values = None if scales is UNSCALED else scales.as_array(self._unscaled.dtype)
        at = self._unscaled_at if values is None else address_of_data(values)
        data = _ARRAYS[len(extras)].pack(a, b, c, at, *extras, absent)
        if self._run_at(self._address, data) == _OUT_OF_MEMORY:
            raise MemoryError(_NO_SCRATCH)

    def run_fused(self, addresses: list[int]) -> None:
        """Takes those of the factors, the reads and the results; 0 where a tensor is absent."""
        table = array("Q", addresses)
        self.run_at([table.buffer_info()[0], 0, 0], UNSCALED)


class Piece(NamedTuple):
    launch: Launch
    places: list[tuple[str, int]]  # the tensor and offset of A, B, C and the epilogue's reads
    scales: Scales


class JoinedLaunch:
    """Launches that may run in any order, as one; see kernels/pieces.h."""

    def __init__(self, pieces: Sequence[Piece], threads: int) -> None:
        self.tensors = list({name: 0 for piece in pieces for name, _ in piece.places})
        self._scales = [x.scales.as_array(x.launch._unscaled.dtype) for x in pieces]
        self._pieces = pieces  # their launches own the tables
        self._records = [
            array("q", self._fields(*x)) for x in zip(pieces, self._scales, strict=True)
        ]
        threads = threads_for(sum(x.launch.cycles for x in pieces), threads)

        # Each thread starts on its own part of every piece, and so keeps to its part of the result.
        def thread_of(entry: tuple[int, int]) -> int:
            at, task = entry
            return (task * threads + at % threads) // int(pieces[at].launch.needs.tasks)

        tasks = [(at, task) for at, x in enumerate(pieces) for task in range(x.launch.needs.tasks)]
        self._tables = array("q", [len(tasks), max(x.launch.needs.scratch_bytes for x in pieces)])
        for at, task in sorted(tasks, key=thread_of):
            self._tables.extend([self._records[at].buffer_info()[0], task])
        pool = _libraries[_POOL]
        work, tables = _address_of(pool.work_on_pieces), self._tables.buffer_info()[0]
        self._launch = array("Q", [work, tables, min(threads, len(tasks))])
        self._address, self._run_at = self._launch.buffer_info()[0], pool.run_at

    def _fields(self, piece: Piece, scales: Array) -> list[int]:
        a, b, *others = [(self.tensors.index(name), origin) for name, origin in piece.places]
        places = [*((b, a) if piece.launch._swapped else (a, b)), *others]
        places += [(0, 0)] * (3 + MAX_EXTRAS - len(places))
        return [piece.launch._address, address_of_data(scales), *(x for y in places for x in y)]

    def run(self, addresses: list[int]) -> None:
        """Takes the addresses of `tensors`."""
        table = array("Q", addresses)
        data = _ARRAYS[0].pack(table.buffer_info()[0], 0, 0, 0, 0)
        if self._run_at(self._address, data) == _OUT_OF_MEMORY:
            raise MemoryError(_NO_SCRATCH)


def are_finite(address: int, size: int, exponents: int) -> bool:
    """Tests `size` bytes of floats; see kernels/finite.h. Some kernel must have been loaded."""
    return bool(_libraries[_POOL].are_finite(address, size, exponents))


def aligned_memory(size: int) -> tuple[Array, int]:
    """A buffer, and the offset in it from which `size` bytes start on a cache line.

    A fresh mapping is wide enough for whole huge pages, or its ends would take hundreds of faults.
    """
    unit = _HUGE_PAGE_BYTES if size >= FRESH_BYTES else LINE_BYTES
    memory = np.empty(size + 2 * unit, np.uint8)
    return memory, -address_of_data(memory) % unit


def address_of_data(data: Array) -> int:
    """Several times quicker than `data.ctypes.data`."""
    return ctypes.c_size_t.from_address(id(data) + _DATA_OFFSET).value
