"""One call, from the caller's arguments to the caller's kind of result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from einsmith.frontends.equation import Equation, bind
from einsmith.frontends.subscripts import Subscripts, parse
from einsmith.ir.dtypes import Array, DType, as_dtype, convert, summed_in
from einsmith.runtime import arrays, layouts, numpy_route, plan_cache
from einsmith.runtime.arrays import Operand
from einsmith.runtime.execution import Executable
from einsmith.runtime.plans import DEFAULT, Layout, Policy, Route, check_fits, make_plan
from einsmith.runtime.promotion import CASTINGS, resolve_types
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.runtime.slicing import Sliced, index_to_slice
from einsmith.runtime.threads import get_num_threads


class Options(NamedTuple):
    out: Any = None
    dtype: Any = None
    order: Any = None
    casting: str = "safe"
    policy: Policy = DEFAULT
    scales: Scales = UNSCALED
    conjugates: tuple[bool, ...] = ()


def contract(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    out, dtype, order, casting, policy, scales, conjugates = options
    allows_view = (
        casting in CASTINGS
        and out is dtype is order is None
        and scales is UNSCALED
        and not any(conjugates)
    )
    operands, conjugates, negative = _adopt_all(given, conjugates)
    if len(given) == 1 and allows_view:
        equation = _bind(subscripts, operands)
        if equation.only_rearranges and equation.output:
            return layouts.rearranged_view(equation, given[0])

    target = None if out is None else arrays.adopt_out(out)
    if target is None and scales.beta != 0:
        raise ValueError("beta scales what out holds, so it needs out=")
    types = resolve_types(
        tuple([x.dtype for x in operands]),
        () if dtype is None else (as_dtype(dtype),),
        () if target is None else (target.array.dtype,),
        casting,
        () if scales is UNSCALED else scales.kinds,
    )
    for at in types.converted:
        operands[at] = convert(operands[at], types.common)
    if negative:
        scales = Scales(-scales.alpha, scales.beta)
    order = layouts.check_order(order)

    if target is None:
        executable = _executable(subscripts, operands, conjugates, types.common, order, policy)
        result = executable.allocate_result()
        executable.run(operands, result, scales)
        return arrays.like_inputs(result, given)

    if _can_write_directly(target, operands, types.common):
        layout = Layout(target.array.shape, target.array.strides, types.common)
        executable = _executable(subscripts, operands, conjugates, types.common, layout, policy)
        executable.run(operands, target.array, scales)
    else:
        _check_out_shape(_bind(subscripts, operands), target.array.shape)
        executable = _executable(subscripts, operands, conjugates, types.common, "C", policy)
        result = executable.allocate_result()
        if scales.beta != 0:
            result[...] = convert(_apply_flags(target.array, target), types.common)
        executable.run(operands, result, scales)
        target.array[...] = convert(_apply_flags(result, target), target.array.dtype)
    arrays.mark_written(out)
    return out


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
        conjugates.append(
            conjugate != requested[at] and array.dtype.kind in "cO" if requested else conjugate
        )
    return operands, tuple(conjugates), negative


def _can_write_directly(target: Operand, operands: Sequence[Array], dtype: DType) -> bool:
    out = target.array
    if out.dtype != dtype or target.conjugate or target.negative:
        return False
    if not out.flags.forc and layouts.overlaps_itself(Layout(out.shape, out.strides, dtype)):
        return False
    return not any(np.may_share_memory(out, operand) for operand in operands)


def _apply_flags(values: Array, target: Operand) -> Array:
    """Between what a lazily conjugated or negated tensor stores and what it means, either way."""
    if target.negative:
        values = np.asarray(-convert(values, summed_in(values.dtype)))
    return np.asarray(values.conj()) if target.conjugate else values


def _bind(subscripts: str | Subscripts, operands: Sequence[Array]) -> Equation:
    parsed = parse(subscripts) if isinstance(subscripts, str) else subscripts
    return bind(parsed, [x.shape for x in operands])


def _check_out_shape(equation: Equation, shape: tuple[int, ...]) -> None:
    expected = equation.output_shape
    if shape == expected:
        return
    message = f"out has shape {shape}, but the result has shape {expected}"
    if len(shape) == len(expected):
        index = next(x for x, n, m in zip(equation.output, shape, expected, strict=True) if n != m)
        message += f": they differ at index {index!r}"
    raise ValueError(message)


def _executable(
    subscripts: str | Subscripts,
    operands: Sequence[Array],
    conjugates: tuple[bool, ...],
    dtype: DType,
    where: str | Layout,
    policy: Policy,
) -> Executable | Sliced:
    """`where` is the order of a new result, or the layout of `out`."""
    described = [(x.shape, x.strides, x.dtype) for x in operands]
    key = (subscripts, conjugates, dtype, where, policy is DEFAULT or policy, *described)
    executable: Executable | Sliced | None = plan_cache.entries.get(key)
    if executable is None:
        equation = _bind(subscripts, operands)
        if isinstance(where, Layout):
            _check_out_shape(equation, where.shape)
        else:
            where = layouts.result_layout(equation, operands, where, dtype)
            check_fits(where, "the result")
        executable = prepare(equation, [Layout(*x) for x in described], conjugates, where, policy)
        plan_cache.remember(key, executable, executable.table_bytes)
    return executable


def prepare(
    equation: Equation,
    operands: Sequence[Layout],
    conjugates: Sequence[bool],
    result: Layout,
    policy: Policy,
) -> Executable | Sliced:
    plan = make_plan(equation, operands, conjugates, result, policy, get_num_threads())
    slicing = index_to_slice(plan)
    if slicing is None:
        return Executable(plan)

    def prepare_slice(part: Equation, part_result: Layout) -> Executable | Sliced:
        parts = [x._replace(shape=shape) for x, shape in zip(operands, part.shapes, strict=True)]
        return prepare(part, parts, conjugates, part_result, policy)

    return Sliced(plan, *slicing, prepare_slice)


def shortcut(subscripts: str, operands: Sequence[Array]) -> tuple[Callable[..., Any], int]:
    """The quickest way to run a call without options on NumPy arrays like these, and its bytes."""
    dtypes = tuple([x.dtype for x in operands])
    if all(dtype.kind in "fciub" and dtype.isnative for dtype in dtypes):
        if len(operands) == 1 and (equation := _bind(subscripts, operands)).only_rearranges:
            if equation.output and len(equation.sizes) <= numpy_route.MAX_LABELS:
                return numpy_route.plain_call(equation, dtypes, dtypes[0]), 0
        else:
            dtype = resolve_types(dtypes, (), (), "safe", ()).common
            executable = _executable(
                subscripts, operands, (False,) * len(dtypes), dtype, "C", DEFAULT
            )
            return _without_checks(executable, dtypes), executable.table_bytes
    return lambda *given: contract(subscripts, given, Options()), 0


def route_of(subscripts: str, operands: Sequence[Array]) -> str:
    """Which kernels, or NumPy, a call on arrays of one type takes."""
    conjugates = (False,) * len(operands)
    return _executable(subscripts, operands, conjugates, operands[0].dtype, "C", DEFAULT).route


def _without_checks(executable: Executable | Sliced, dtypes: Sequence[DType]) -> Callable[..., Any]:
    plan, (shape, _, dtype) = executable.plan, executable.result
    allocate, run = executable.allocate_result, executable.run
    is_tiny = len(plan.steps) == 1 and plan.steps[0].route is Route.TINY
    if is_tiny and summed_in(dtype) == dtype and len(plan.sizes) <= numpy_route.MAX_LABELS:
        return numpy_route.plain_call(plan.equation, dtypes, dtype)

    def call(*operands: Array) -> Any:
        result = allocate()
        run(operands, result, UNSCALED)
        return result if shape else result[()]

    if (
        not isinstance(executable, Executable)
        or not len(plan.steps) == len(executable.launches) == 1
    ):
        return call
    launch = executable.launches[0].run

    def call_one_kernel(*operands: Array) -> Any:
        result = allocate()
        launch(operands[0], operands[-1], result, UNSCALED)
        return result if shape else result[()]

    return call_one_kernel
