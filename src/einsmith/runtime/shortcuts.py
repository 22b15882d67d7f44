"""Repeated calls on plain arrays, with every check that shapes and types settle left out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from numpy import may_share_memory, ndarray

from einsmith.frontends.subscripts import Subscripts, split_arguments
from einsmith.frontends.tensordot import tensordot_subscripts
from einsmith.ir.dtypes import BFLOAT16, Array, DType, summed_in
from einsmith.ir.layouts import Layout, overlaps_itself
from einsmith.runtime import dispatch, numpy_route, plan_cache, recording
from einsmith.runtime.execution import Executable
from einsmith.runtime.native import Launch
from einsmith.runtime.numpy_sums import MAX_LABELS
from einsmith.runtime.options import Options
from einsmith.runtime.plans import DEFAULT, Route
from einsmith.runtime.promotion import resolve_types
from einsmith.runtime.scales import UNSCALED
from einsmith.runtime.slicing import Sliced

Call = Callable[..., Any]

NOT_PLAIN = object()
_MOST_ARGUMENTS = 64

remembered = plan_cache.shortcuts.get


class _Shortcut(NamedTuple):
    call: Call
    executable: Executable | Sliced | None = None  # whose work it does, unless it passes it on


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


def plain_tensordot(a: Array, b: Array, axes: Any) -> Any:
    """The libraries for tensor networks send most steps here, and most of those are tiny."""
    key: tuple[Any, ...]
    key = (plain_tensordot, axes, a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype)
    try:
        call = remembered(key)
    except TypeError:  # the axes are in lists
        key = (tensordot_subscripts(a.shape, b.shape, axes), *key[2:])
        call = remembered(key)
    if call is None:
        subscripts = tensordot_subscripts(a.shape, b.shape, axes)
        left, right, output = ([*map(int, x)] for x in (*subscripts.inputs, subscripts.output))
        call = remember(key, (a, left, b, right, output), None)
    return call(a, b)


def remember(key: tuple[Any, ...], arguments: Sequence[Any], out: Any) -> Call:
    """Makes the quickest call for arguments like these. Bad ones raise their usual error."""
    if recording.listeners:
        return partial(_profiled_call, key, arguments)
    call = (plan_cache.entries.get(key) or _new(key, arguments, out))[0]
    plan_cache.offer_shortcut(key, call)
    return call


@recording.recorded
def _profiled_call(
    key: tuple[Any, ...], arguments: Sequence[Any], *operands: Array, **out: Array
) -> Any:
    call, executable = plan_cache.entries.get(key) or _new(key, arguments, out.get("out"))
    if executable:
        recording.running(executable.work)
    return call(*operands, **out)


def _new(key: tuple[Any, ...], arguments: Sequence[Any], out: Any) -> _Shortcut:
    recording.planning_starts()
    subscripts, operands = split_arguments(arguments)
    every = [*operands] if out is None else [*operands, out]
    direct = None
    if all(x.dtype.kind in "fciub" and x.dtype.isnative for x in every):
        direct = _direct(subscripts, operands, out)

    def checked_call(*given: Array, out: Any = None) -> Any:
        return dispatch.contract(subscripts, given, Options(out))

    shortcut = direct or _Shortcut(checked_call)
    # Its tables are counted under its executable, which is older and so leaves the cache first.
    plan_cache.remember(key, shortcut, 0)
    return shortcut


def _direct(subscripts: str | Subscripts, operands: Sequence[Array], out: Any) -> _Shortcut | None:
    dtypes = tuple([x.dtype for x in operands])
    if len(operands) == 1 and out is None:
        equation = dispatch.bind_arrays(subscripts, operands)
        if equation.only_rearranges:
            fits = equation.output and len(equation.sizes) <= MAX_LABELS
            return _Shortcut(numpy_route.plain_call(equation, dtypes, dtypes[0])) if fits else None

    dtype = resolve_types(dtypes, (), () if out is None else (out.dtype,), "safe", ()).common
    where = "C" if out is None else Layout(out.shape, out.strides, dtype)
    if isinstance(where, Layout) and overlaps_itself(where):
        return None
    conjugates = (False,) * len(dtypes)
    executable = dispatch.executable_for(subscripts, operands, conjugates, dtype, where, DEFAULT)
    if out is not None and executable.result != where:
        return None
    return _Shortcut(numpy_loop(executable, dtypes) or _call_of(executable), executable)


def numpy_loop(executable: Executable | Sliced, dtypes: Sequence[DType]) -> Call | None:
    """Returns NumPy's own loop, if that is all that the plan runs."""
    plan, dtype = executable.plan, executable.result.dtype
    is_tiny = len(plan.steps) == 1 and plan.steps[0].route is Route.TINY
    is_native = summed_in(dtype) == dtype and BFLOAT16 not in dtypes
    is_copy = plan.equation.only_rearranges  # The loop would lose the sign of -0.0.
    if is_tiny and is_native and not is_copy and len(plan.sizes) <= MAX_LABELS:
        return numpy_route.plain_call(plan.equation, dtypes, dtype)
    return None


def only_launch(executable: Executable | Sliced) -> Launch | None:
    if isinstance(executable, Executable) and len(executable.plan.steps) == 1:
        return next(iter(executable.launches), None)
    return None


def _call_of(executable: Executable | Sliced) -> Call:
    allocate, run = executable.allocate_result, executable.run
    is_scalar = not executable.result.shape
    launch = only.run if (only := only_launch(executable)) else None

    def call(*operands: Array, out: Any = None) -> Any:
        result = allocate() if out is None else out
        if launch:
            launch(operands[0], operands[-1], result, UNSCALED)
        else:
            run(operands, result, UNSCALED)
        return result[()] if is_scalar and out is None else result

    return call
