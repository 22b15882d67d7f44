"""Runs guarded statements on the CPU: their rewrite while that is exact, and else their source."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from einsmith.ir.dtypes import Array, is_all_finite
from einsmith.ir.layouts import Layout, byte_range, overlaps_itself
from einsmith.ir.statements import Guard
from einsmith.planning.guards import checked_afterwards
from einsmith.runtime import native
from einsmith.runtime.execution import warn_of_numpy
from einsmith.runtime.programs.on_numpy import run_statements
from einsmith.runtime.programs.plans import Prepared, prepare_source
from einsmith.runtime.programs.steps import ABSENT, Action, Addresses, absent_among
from einsmith.targets.cpu.source import exponent_bits
from einsmith.toolchain.errors import BuildError

Run = Callable[[Addresses], None]


def guarding(
    prepared: Prepared,
    guard: Guard,
    reads: Mapping[str, int],
    rewrite: Action,
    build: Callable[[Prepared], Run],
) -> Action:
    """`reads` says when each tensor is absent. Few calls need the source, so it is built late."""
    layouts, result = prepared.layouts, checked_afterwards(guard, prepared.sizes, prepared.layouts)
    tests = [_finite_test(name, layouts[name]) for name in sorted(guard.tensors)]
    is_result_finite = _finite_test(result, layouts[result]) if result else None
    factors = {factor.tensor for factor in guard.source[-1].factors}
    names = list({x.tensor: None for y in guard.source for x in (*y.reads, y.output)})

    @cache
    def source() -> Run:
        plain = prepare_source(prepared, guard)
        try:
            return build(plain)
        except BuildError as error:
            warn_of_numpy(error)
            return lambda addresses: _run_on_numpy(plain, addresses)

    def run(addresses: Addresses) -> None:
        absent = absent_among(reads, addresses) if ABSENT in addresses else set()
        if absent & factors:
            return rewrite.run(addresses)  # Nothing is multiplied.
        if is_result_finite:
            rewrite.run(addresses)
            if is_result_finite(addresses):
                return None
        if not all(is_finite(addresses) for is_finite in tests):
            return source()({name: 0 if name in absent else addresses[name] for name in names})
        return None if is_result_finite else rewrite.run(addresses)

    return Action(run, [*names, *rewrite.tensors])


def _finite_test(name: str, layout: Layout) -> Callable[[Addresses], bool]:
    start, end = byte_range(layout)
    if end - start == layout.bytes and not overlaps_itself(layout):
        exponents = exponent_bits(layout.dtype)
        return lambda addresses: native.are_finite(addresses[name] + start, end - start, exponents)
    return lambda addresses: is_all_finite(_array_at(addresses[name], layout))


def _array_at(address: int, layout: Layout) -> Array:
    start, end = byte_range(layout)
    memory = (ctypes.c_char * (end - start)).from_address(address + start)
    return np.ndarray(layout.shape, layout.dtype, memoryview(memory), -start, layout.strides)


def _run_on_numpy(prepared: Prepared, addresses: Addresses) -> None:
    arrays = {name: _array_at(at, prepared.layouts[name]) for name, at in addresses.items() if at}
    with np.errstate(all="ignore"):
        run_statements(prepared, arrays)
