"""Repeated calls on plain NumPy arrays, with every check that shapes and types settle left out."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy import may_share_memory, ndarray

from einsmith.frontends.subscripts import Subscripts, split_arguments
from einsmith.ir.dtypes import Array, summed_in
from einsmith.runtime import dispatch, numpy_route, plan_cache
from einsmith.runtime.execution import Executable
from einsmith.runtime.layout import Layout
from einsmith.runtime.options import Options
from einsmith.runtime.orders import overlaps_itself
from einsmith.runtime.plans import DEFAULT, Route
from einsmith.runtime.promotion import resolve_types
from einsmith.runtime.scales import UNSCALED
from einsmith.runtime.slicing import Sliced

Call = Callable[..., Any]

NOT_PLAIN = object()
_MOST_ARGUMENTS = 64

remembered = plan_cache.entries.get


def run_if_plain(arguments: tuple[Any, ...], out: Any) -> Any:
    """The result of `einsum(*arguments, out=out)`, or NOT_PLAIN."""
    if not 1 < len(arguments) < _MOST_ARGUMENTS:
        return NOT_PLAIN
    if type(arguments[0]) is str:
        key, operands = arguments[:1], arguments[1:]
    else:
        key, operands = (len(arguments),), arguments[: len(arguments) // 2 * 2 : 2]
        for sublist in arguments[1::2] + arguments[len(operands) * 2 :]:
            if type(sublist) is not list and type(sublist) is not tuple:
                return NOT_PLAIN
            key += (tuple(sublist),)
    for x in operands:
        if type(x) is not ndarray:
            return NOT_PLAIN
        key += (x.shape, x.strides, x.dtype)
    if out is not None:
        if type(out) is not ndarray or not out.flags.writeable:
            return NOT_PLAIN
        for x in operands:
            if may_share_memory(x, out):
                return NOT_PLAIN
        key += ("out", out.shape, out.strides, out.dtype)
    try:
        call = remembered(key)
    except TypeError:  # a sublist holds something that is no label
        return NOT_PLAIN
    call = call or remember(key, arguments, out)
    return call(*operands) if out is None else call(*operands, out=out)


def remember(key: tuple[Any, ...], arguments: Sequence[Any], out: Any) -> Call:
    """Makes the quickest call for arguments like these. Bad ones raise their usual error."""
    subscripts, operands = split_arguments(arguments)
    arrays = [*operands] if out is None else [*operands, out]
    call = None
    if all(x.dtype.kind in "fciub" and x.dtype.isnative for x in arrays):
        call = _direct_call(subscripts, operands, out)

    def checked_call(*given: Array, out: Any = None) -> Any:
        return dispatch.contract(subscripts, given, Options(out))

    # Its tables are counted under its executable, which is older and so leaves the cache first.
    plan_cache.remember(key, call or checked_call, 0)
    return call or checked_call


def _direct_call(subscripts: str | Subscripts, operands: Sequence[Array], out: Any) -> Call | None:
    dtypes = tuple([x.dtype for x in operands])
    if len(operands) == 1 and out is None:
        equation = dispatch.bind_arrays(subscripts, operands)
        if equation.only_rearranges:
            fits = equation.output and len(equation.sizes) <= numpy_route.MAX_LABELS
            return numpy_route.plain_call(equation, dtypes, dtypes[0]) if fits else None

    dtype = resolve_types(dtypes, (), () if out is None else (out.dtype,), "safe", ()).common
    where = "C" if out is None else Layout(out.shape, out.strides, dtype)
    if isinstance(where, Layout) and overlaps_itself(where):
        return None
    conjugates = (False,) * len(dtypes)
    executable = dispatch.executable_for(subscripts, operands, conjugates, dtype, where, DEFAULT)
    if out is not None and executable.result != where:
        return None
    plan = executable.plan
    is_tiny = len(plan.steps) == 1 and plan.steps[0].route is Route.TINY
    if is_tiny and summed_in(dtype) == dtype and len(plan.sizes) <= numpy_route.MAX_LABELS:
        return numpy_route.plain_call(plan.equation, dtypes, dtype)
    return _call_of(executable)


def _call_of(executable: Executable | Sliced) -> Call:
    allocate, run = executable.allocate_result, executable.run
    is_scalar = not executable.result.shape
    launch = None
    if isinstance(executable, Executable) and len(executable.plan.steps) == 1:
        launch = next((only.run for only in executable.launches), None)

    def call(*operands: Array, out: Any = None) -> Any:
        result = allocate() if out is None else out
        if launch:
            launch(operands[0], operands[-1], result, UNSCALED)
        else:
            run(operands, result, UNSCALED)
        return result[()] if is_scalar and out is None else result

    return call
