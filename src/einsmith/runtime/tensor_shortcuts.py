"""Repeated contractions of plain CPU tensors, which go from their addresses straight to a plan."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from einsmith.frontends.subscripts import Subscripts
from einsmith.ir.dtypes import Array, as_dtype
from einsmith.ir.layouts import Layout
from einsmith.runtime import arrays, dispatch, plan_cache, recording, tensors
from einsmith.runtime.execution import Executable
from einsmith.runtime.options import PLAIN, Options
from einsmith.runtime.orders import rearranged_view
from einsmith.runtime.promotion import integer_sum_type, resolve_types
from einsmith.runtime.scales import UNSCALED
from einsmith.runtime.shortcuts import numpy_loop, only_launch, remembered
from einsmith.runtime.slicing import Sliced
from einsmith.runtime.tensors import ALL_MEMORY
from einsmith.runtime.torch_state import PLAIN_TYPES

# Takes the tensors, their addresses and the options.
TensorCall = Callable[[Sequence[Any], list[int], Options], Any]


def contract_by_shortcut(
    subscripts: str | Subscripts, given: Sequence[Any], options: Options
) -> Any:
    """Does what `dispatch.contract` does, for any operands. PyTorch must not be watching."""
    settled = type(given[0]) in PLAIN_TYPES and (options is PLAIN or _settled_by(options))
    if not (described := settled and tensors.traits_of(given)):
        if arrays.is_on_gpu(given[0]):
            return dispatch.on_gpu()(subscripts, given, options)
        return dispatch.contract(subscripts, given, options)
    traits, addresses = described
    call = remembered(key := (subscripts, settled, traits))
    if call is None:
        if recording.listeners:
            return dispatch.contract(subscripts, given, options)
        if (call := plan_cache.entries.get(key)) is None:
            # Its tables are counted under its executable.
            plan_cache.remember(key, call := _prepare(subscripts, given, options), 0)
        plan_cache.offer_shortcut(key, call)
    return call(given, addresses, options)


def _settled_by(options: Options) -> tuple[Any, ...] | None:
    """Returns what a plan depends on, or None for options that have no shortcut."""
    out, dtype, order, casting, policy, scales, conjugates = options
    if not (out is order is None and casting == "safe") or conjugates or scales.beta:
        return None
    chosen = () if dtype is None else (as_dtype(dtype),)
    return chosen, policy, scales is UNSCALED or scales.kinds


def _prepare(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> TensorCall:
    views = [arrays.adopt(x, f"operand {at}").array for at, x in enumerate(given)]
    equation, dtypes = dispatch.bind_arrays(subscripts, views), tuple([x.dtype for x in views])
    if options.allows_view and equation.only_rearranges and equation.output:
        shape, steps = equation.output_shape, rearranged_view(equation, *given, *views).stride()
        return lambda given, addresses, options: given[0].as_strided(shape, steps)

    chosen = () if options.dtype is None else (as_dtype(options.dtype),)
    integer_sum = integer_sum_type(subscripts, equation.shapes, dtypes)
    dtype, converted = resolve_types(dtypes, chosen, (), "safe", options.scales.kinds, integer_sum)
    if converted:
        return lambda given, addresses, options: dispatch.contract(subscripts, given, options)
    conjugates = (False,) * len(views)
    executable = dispatch.executable_for(subscripts, views, conjugates, dtype, "C", options.policy)
    loop = numpy_loop(executable, dtypes)
    if loop and len(views) == 2 and options.scales is UNSCALED:
        return _call_of_loop(loop, views[0], views[1], executable.result)
    return _call_of_plan(executable)


def _call_of_loop(loop: Any, a: Array, b: Array, result: Layout) -> TensorCall:
    """The views are made in line, since a function for each would add a tenth to a tiny call."""
    einsum, (letters,) = loop.func, loop.args  # `out` settles the order and the type
    a_shape, a_strides, a_type = a.shape, a.strides, a.dtype
    b_shape, b_strides, b_type = b.shape, b.strides, b.dtype
    (shape, strides, dtype), allocate = result, tensors.allocator(result)

    def call(given: Sequence[Any], addresses: list[int], options: Options) -> Any:
        tensor, address = allocate()
        einsum(
            letters,
            ndarray(a_shape, a_type, ALL_MEMORY, addresses[0] - 1, a_strides),
            ndarray(b_shape, b_type, ALL_MEMORY, addresses[1] - 1, b_strides),
            out=ndarray(shape, dtype, ALL_MEMORY, address - 1, strides),
        )
        return tensor

    return call


def _call_of_plan(executable: Executable | Sliced) -> TensorCall:
    allocate, launch = tensors.allocator(executable.result), only_launch(executable)

    def call(given: Sequence[Any], addresses: list[int], options: Options) -> Any:
        tensor, address = allocate()
        if launch:
            launch.run_at([addresses[0], addresses[-1], address], options.scales)
        else:
            *operands, out = map(tensors.view_of, (*given, tensor))
            executable.run(operands, out, options.scales)
        return tensor

    return call
