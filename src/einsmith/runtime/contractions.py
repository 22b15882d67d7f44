"""Prepares a call of `einsum` or `contract`: its types, its result, and what `out` allows."""

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

from einsmith.frontends.equation import RESULT, Equation, bind, check_out_shape
from einsmith.frontends.subscripts import Subscripts, parse
from einsmith.ir.dtypes import as_dtype, summed_in
from einsmith.ir.layouts import Layout, overlaps_itself
from einsmith.planning.plan import Plan
from einsmith.runtime import arrays, dispatch, orders, recording
from einsmith.runtime.executor import Executor
from einsmith.runtime.operands import Extents, Operand, Operands, PreparedCall
from einsmith.runtime.options import PLAIN, Options
from einsmith.runtime.promotion import check_casting, integer_sum_type, resolve_types
from einsmith.runtime.scales import UNSCALED, Scales


def contract(
    subscripts: str | Subscripts, given: Sequence[Any], options: Options, request: Hashable = None
) -> Any:
    """`request` stands for the subscripts and the options, for a caller that has a quicker key."""
    request = request or request_for(subscripts, options)
    every = given if options.out is None else (*given, options.out)
    if (result := dispatch.by_shortcut(request, every)) is not None:
        return result
    return _checked(subscripts, given, options, request)


@recording.recorded
def _checked(
    subscripts: str | Subscripts, given: Sequence[Any], options: Options, request: Hashable
) -> Any:
    if options.out is None:
        operands = dispatch.operands_of(given, _names(len(given), False))
    else:
        arrays.check_writable(options.out, "out")
        operands = dispatch.operands_of((*given, options.out), _names(len(given), True))
        operands.check_writable(-1, "out is read-only")
    return dispatch.call(request, operands, partial(_prepare, subscripts, options), options)


def contract_operands(subscripts: str | Subscripts, operands: Operands, options: Options) -> Any:
    prepare = partial(_prepare, subscripts, options)
    return dispatch.call(request_for(subscripts, options), operands, prepare, options)


def plan_of(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Plan | None:
    """Returns the plan of a call with no `out` or `dtype`, or None if its result is a view."""
    native = [x if arrays.is_tensor(x) else arrays.resolved(x) for x in given]
    operands = dispatch.operands_of(native, _names(len(given), False))
    executor = _prepare(subscripts, options, operands).executor
    return executor.plan if executor else None


def request_for(subscripts: str | Subscripts, options: Options) -> Hashable:
    if options is PLAIN:
        return subscripts
    out, dtype, order, casting, policy, scales, conjugates, semiring = options
    check_casting(casting)
    types = None if dtype is None else (as_dtype(dtype),)  # Bare, float64 would equal None.
    nesting = None if order is None else orders.check_order(order)
    scaling = scales is UNSCALED or (scales.kinds, scales.beta == 0)
    return subscripts, out is None, types, nesting, casting, policy, scaling, conjugates, semiring


@lru_cache(maxsize=64)
def _names(count: int, has_out: bool) -> tuple[str, ...]:
    return (*(f"operand {at}" for at in range(count)), *["out"] * has_out)


def _prepare(subscripts: str | Subscripts, options: Options, operands: Operands) -> PreparedCall:
    inputs = operands.described()
    out = None if options.out is None else inputs.pop()
    parsed = parse(subscripts) if isinstance(subscripts, str) else subscripts
    equation = bind(parsed, [x.layout.shape for x in inputs])
    is_view = options.allows_view and equation.only_rearranges and equation.output
    if is_view and (viewing := operands.viewing(equation)):
        return viewing

    options.check_beta()
    dtypes = tuple([x.layout.dtype for x in inputs])
    dtype, converted = resolve_types(
        dtypes,
        () if options.dtype is None else (as_dtype(options.dtype),),
        (out.layout.dtype,) if out else (),
        options.casting,
        options.scale_types,
        integer_sum_type(parsed, equation.shapes, dtypes) if operands.gives_tensors() else (),
    )
    options.check_type(dtype)
    operands.check_type(dtype)
    if converted:
        return PreparedCall(
            lambda operands, options: contract_operands(
                subscripts, operands.converted(converted, dtype), options._replace(dtype=dtype)
            )
        )

    def indirectly(operands: Operands, options: Options) -> Any:
        """An `out` that no kernel may write is set from a temporary result."""
        alpha, beta = options.scales
        own = summed_in(dtype) if beta else dtype  # What is added to is rounded only at the end.
        scales = UNSCALED if alpha == 1 else Scales(alpha, 0)
        alone = options._replace(out=None, dtype=own, order="C", casting="unsafe", scales=scales)
        result = contract_operands(subscripts, operands.without_out(), alone)
        operands.store_in_out(result, beta, contract_operands)
        arrays.mark_written(options.out)
        return options.out

    if out:
        check_out_shape(equation, out.layout.shape)
        result = Layout(equation.output_shape, out.layout.strides, dtype)
        if out != Operand(result) or overlaps_itself(result):
            return PreparedCall(indirectly)
    else:
        layouts = [x.layout for x in inputs]
        result = orders.result_layout(equation, layouts, orders.check_order(options.order), dtype)
        allocate = operands.allocator(result)

    negates = sum(x.negative for x in inputs) % 2 == 1
    executor = _executor(equation, inputs, result, operands, options, negates)

    def run(handles: Sequence[Any], scales: Scales) -> None:
        if recording.listeners:
            recording.running(executor.work)
        if scales is UNSCALED and not negates:
            executor.run(*handles)
        else:
            executor.run_scaled(handles, _negated(scales) if negates else scales)

    def into_new_array(operands: Operands, options: Options) -> Any:
        array, handle = allocate()
        run((*operands.handles, handle), options.scales)
        return operands.finished(array)

    def into_out(operands: Operands, options: Options) -> Any:
        if extents.meeting(len(inputs), operands.addresses()):
            return indirectly(operands, options)
        run(operands.handles, options.scales)
        arrays.mark_written(options.out)
        return options.out

    is_bare = options.scales is UNSCALED and not negates and operands.are_plain
    if out:
        extents = Extents([*(x.layout for x in inputs), result])
        return PreparedCall(into_out, operands.bare_call_into(executor) if is_bare else None)
    bare = operands.bare_call(executor, result) if is_bare else None
    return PreparedCall(into_new_array, bare, executor)


def _negated(scales: Scales) -> Scales:
    return Scales(-scales.alpha, scales.beta)


def _executor(
    equation: Equation,
    inputs: Sequence[Operand],
    result: Layout,
    operands: Operands,
    options: Options,
    negates: bool,
) -> Executor:
    asked = options.conjugates or (False,) * len(inputs)
    conjugates = [
        x.conjugate != (is_asked and x.layout.dtype.kind in "cO")
        for x, is_asked in zip(inputs, asked, strict=True)
    ]
    workload = equation.workload(
        [x.layout.dtype for x in inputs], conjugates, result.dtype, options.semiring
    )
    layouts = {name: x.layout for name, x in zip(workload.inputs, inputs, strict=True)}
    layouts[RESULT] = result
    scales = _negated(options.scales) if negates else options.scales
    target = operands.target(list(layouts), options.policy, scales)
    handles = operands.handles[: len(inputs)]
    return dispatch.executor_of(workload, layouts, target, options.policy, operands, handles)
