"""One call, from the caller's arguments to the caller's kind of result."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from einsmith.frontends.equation import Equation, bind
from einsmith.frontends.subscripts import Subscripts, parse
from einsmith.ir.dtypes import Array, DType, as_dtype, convert
from einsmith.ir.layouts import Layout
from einsmith.runtime import arrays, native, orders, outputs, plan_cache, recording, tensors
from einsmith.runtime.execution import Executable
from einsmith.runtime.memory import check_fits
from einsmith.runtime.options import Options
from einsmith.runtime.plans import DEFAULT, OnCpu, Policy, make_plan
from einsmith.runtime.promotion import check_casting, integer_sum_type, resolve_types
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.runtime.slicing import Sliced, index_to_slice
from einsmith.runtime.threads import get_num_threads


@recording.recorded
def contract(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    out, dtype, order, casting, policy, scales, conjugates = options
    if any(map(arrays.is_on_gpu, (*given, out))):
        return on_gpu()(subscripts, given, options)
    check_casting(casting)
    operands, conjugates, negative = _adopt_all(given, conjugates)
    model = arrays.model_of(given)
    is_foreign = arrays.is_foreign(model)
    gives_tensor = model is not None and not is_foreign
    if len(given) == 1 and options.allows_view and not is_foreign:
        equation = bind_arrays(subscripts, operands)
        if equation.only_rearranges and equation.output:
            return orders.rearranged_view(equation, given[0], operands[0])

    target = None if out is None else arrays.adopt_out(out)
    options.check_beta()
    dtypes = tuple([x.dtype for x in operands])
    integer_sum: tuple[DType, ...] = ()
    if gives_tensor and dtypes[0].kind in "biu":
        integer_sum = integer_sum_type(subscripts, tuple([x.shape for x in operands]), dtypes)
    types = resolve_types(
        dtypes,
        () if dtype is None else (as_dtype(dtype),),
        () if target is None else (target.array.dtype,),
        casting,
        () if scales is UNSCALED else scales.kinds,
        integer_sum,
    )
    for at in types.converted:
        operands[at] = convert(operands[at], types.common)
    if negative:
        scales = Scales(-scales.alpha, scales.beta)
    order = orders.check_order(order)

    if target is None:
        executable = executable_for(subscripts, operands, conjugates, types.common, order, policy)
        if gives_tensor:
            tensor, _ = tensors.allocator(executable.result)()
            executable.run(operands, tensors.view_of(tensor), scales)
            return tensor
        result = aligned_array(executable.result) if is_foreign else executable.allocate_result()
        executable.run(operands, result, scales)
        return arrays.like(model, result)

    where = outputs.direct_layout(target, operands, types.common) or "C"
    executable = executable_for(subscripts, operands, conjugates, types.common, where, policy)
    if executable.result == where:
        executable.run(operands, target.array, scales)
    else:
        outputs.write_through_temporary(executable, operands, target, scales)
    arrays.mark_written(out)
    return out


@cache
def on_gpu() -> Callable[[str | Subscripts, Sequence[Any], Options], Any]:
    """The same function for GPU arrays, which a program without any need not import."""
    from einsmith.runtime.gpu import dispatch

    return dispatch.contract


def aligned_array(layout: Layout) -> Array:
    """It starts on a cache line, however small it is."""
    shape, strides, dtype = layout
    if dtype.hasobject:
        return np.ndarray(shape, dtype, strides=strides)
    return np.ndarray(shape, dtype, *native.aligned_memory(layout.bytes), strides)


def _adopt_all(
    given: Sequence[Any], requested: tuple[bool, ...]
) -> tuple[list[Array], tuple[bool, ...], bool]:
    """The arrays, which of them to conjugate, and whether to negate their product."""
    operands, conjugates, negative = [], [], False
    for at, value in enumerate(given):
        if type(value) is np.ndarray and value.dtype.kind in "fciub":
            array, conjugate = value, False
        else:
            array, conjugate, negated = arrays.adopt(value, f"operand {at}")
            negative ^= negated
        operands.append(array)
        is_asked = bool(requested) and requested[at] and array.dtype.kind in "cO"
        conjugates.append(conjugate != is_asked)
    return operands, tuple(conjugates), negative


def bind_arrays(subscripts: str | Subscripts, operands: Sequence[Array]) -> Equation:
    parsed = parse(subscripts) if isinstance(subscripts, str) else subscripts
    return bind(parsed, [x.shape for x in operands])


def executable_for(
    subscripts: str | Subscripts,
    operands: Sequence[Array],
    conjugates: tuple[bool, ...],
    dtype: DType,
    where: str | Layout,
    policy: Policy,
) -> Executable | Sliced:
    """`where` is the order of a new result, or the layout of `out`.

    An `out` that the result is broadcast into cannot be written directly, so it gets a new result.
    """
    described = [(x.shape, x.strides, x.dtype) for x in operands]
    key = (subscripts, conjugates, dtype, where, policy is DEFAULT or policy, *described)
    executable: Executable | Sliced | None = plan_cache.entries.get(key)
    if executable is None:
        recording.planning_starts()
        equation = bind_arrays(subscripts, operands)
        inputs = [Layout(*x) for x in described]
        if isinstance(where, Layout) and where.shape != equation.output_shape:
            outputs.check_out_shape(equation, where.shape)
            where = "C"
        if isinstance(where, str):
            where = orders.result_layout(equation, inputs, where, dtype)
            check_fits(where, "the result")
        executable = prepare(equation, inputs, conjugates, where, policy)
        plan_cache.remember(key, executable, executable.table_bytes)
    return executable


def prepare(
    equation: Equation,
    operands: Sequence[Layout],
    conjugates: Sequence[bool],
    result: Layout,
    policy: Policy,
) -> Executable | Sliced:
    plan = make_plan(equation, operands, conjugates, result, policy, OnCpu(get_num_threads()))
    slicing = index_to_slice(plan)
    if slicing is None:
        return Executable(plan)

    def prepare_slice(part: Equation, part_result: Layout) -> Executable | Sliced:
        parts = [x._replace(shape=shape) for x, shape in zip(operands, part.shapes, strict=True)]
        return prepare(part, parts, conjugates, part_result, policy)

    return Sliced(plan, *slicing, prepare_slice)


def route_of(subscripts: str, operands: Sequence[Array]) -> str:
    """Which kernels, or NumPy, a call on arrays of one type takes."""
    conjugates = (False,) * len(operands)
    return executable_for(subscripts, operands, conjugates, operands[0].dtype, "C", DEFAULT).route
