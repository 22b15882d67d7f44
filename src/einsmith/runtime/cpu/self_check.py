"""Tries a microkernel whose instruction has never met real hardware, before it is trusted."""

import ctypes
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from einsmith.frontends.equation import RESULT, bind
from einsmith.frontends.subscripts import parse
from einsmith.ir.dtypes import Array, DType, convert
from einsmith.ir.layouts import Layout
from einsmith.planning.plan import Launch, Plan
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.planning.view import make_view
from einsmith.runtime.cpu import native
from einsmith.runtime.executor import Executor
from einsmith.targets.cpu.choose import all_schedules
from einsmith.targets.cpu.machine import set_aside, this_machine
from einsmith.targets.cpu.microkernels import Microkernel
from einsmith.targets.cpu.source import KernelKey
from einsmith.targets.cpu.target import CpuTarget
from einsmith.toolchain.errors import BuildError, BuildInterruptedError

_M, _K, _N = 53, 203, 101  # These give whole tiles and remainders, for every microkernel.
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # These are Linux's numbers.

_verdicts: dict[KernelKey, bool] = {}


def passes(key: KernelKey, executor_for: Callable[[Plan], Executor]) -> bool:
    """Says whether its microkernel works. One that does not is set aside, with a warning."""
    key = KernelKey(key.family, key.dtypes, key.isa, microkernel=key.microkernel)
    if key not in _verdicts:
        assert key.microkernel
        native.load_kernels([])  # The lack of any compiler is no fault of the microkernel's.
        fault = _fault_of(key, key.microkernel, executor_for)
        _verdicts[key] = not fault
        if fault:
            set_aside(key.microkernel)
            message = f"einsmith does without the instruction {key.microkernel.name}: {fault}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _verdicts[key]


def _fault_of(
    key: KernelKey, microkernel: Microkernel, executor_for: Callable[[Plan], Executor]
) -> str | None:
    if microkernel.tile == "amx":
        numbers = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
        if ctypes.CDLL(None).syscall(*numbers):
            return "Linux refused this process its registers"
    a, b = _values((_M, _K), key.dtypes[0]), _values((_K, _N), key.dtypes[1])
    wide = np.dtype(np.int64 if a.dtype.kind in "iu" else np.float32)
    expected = convert(np.einsum("ik,kj->ij", convert(a, wide), convert(b, wide)), key.dtypes[2])
    result = np.zeros_like(expected)
    try:
        executor_for(_plan_of(key, microkernel, a, b, result)).run(a, b, result)
    except BuildInterruptedError:
        raise
    except BuildError as error:
        return error.cause
    return None if result.tobytes() == expected.tobytes() else "it differs from the plain loop"


def _values(shape: tuple[int, int], dtype: DType) -> Array:
    """Integers take their whole range. Floats are small integers, whose sums are exact."""
    scrambled = (np.arange(np.prod(shape)) ** 2 * 2654435761 >> 13).reshape(shape)
    return convert(scrambled if dtype.kind in "iu" else scrambled % 15 - 7, dtype)


def _plan_of(key: KernelKey, microkernel: Microkernel, a: Array, b: Array, result: Array) -> Plan:
    equation = bind(parse("ik,kj->ij"), [a.shape, b.shape])
    workload = equation.workload([a.dtype, b.dtype], [False, False], result.dtype)
    arrays = zip((*workload.inputs, RESULT), (a, b, result), strict=True)
    layouts = {name: Layout(x.shape, x.strides, x.dtype) for name, x in arrays}
    (statement,) = workload.program.statements
    machine = replace(this_machine(), isa=key.isa, microkernels=(microkernel,))
    every = all_schedules(make_view(statement, workload.sizes, layouts), machine, threads=1)
    launch = Launch(statement, next(x for x in every if x.key == key and not x.swapped))
    return Plan(workload, launch, layouts, workload.sizes, CpuTarget(machine, 1), ALWAYS_KERNELS)
