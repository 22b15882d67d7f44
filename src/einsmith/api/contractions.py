"""The eager functions: `einsum`, `contract`, `tensordot` and `transpose`, and their plans."""

import sys
from collections.abc import Hashable, Sequence
from itertools import chain
from operator import index
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import normalize_axis_tuple

from einsmith import dask, jax
from einsmith.api.semirings import in_semiring
from einsmith.frontends.equation import bind
from einsmith.frontends.subscripts import ELLIPSIS, Subscripts, parse, split_arguments
from einsmith.frontends.tensordot import tensordot_subscripts
from einsmith.ir.dtypes import Array
from einsmith.planning.order import strategy_from
from einsmith.planning.target import DEFAULT, Policy
from einsmith.pytorch import adapter, is_compiling, is_intercepted, traced
from einsmith.pytorch.public import traceable
from einsmith.runtime import contractions, dlpack, placeholders, sparse
from einsmith.runtime.arrays import (
    NeedsAdapter,
    holds_tensors,
    is_tensor,
    refuse_proxy,
    shape_of,
)
from einsmith.runtime.cpu import small_calls
from einsmith.runtime.dispatch import by_shortcut, shortcut
from einsmith.runtime.options import PLAIN, Options
from einsmith.runtime.scales import make_scales
from einsmith.runtime.torch_state import DYNAMO, PLAIN_TYPES

if TYPE_CHECKING:
    from einsmith.reports.explanation.report import Explanation

_ARRAY, _LISTS = frozenset([ndarray]), frozenset([list, tuple])
_FLOATS = frozenset([float, np.float32, np.float64])  # As a key, 1.0 would pass for 1.


def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str | None = None,
    casting: str = "safe",
    optimize: Any = True,
    precision: str | None = None,
    semiring: str | None = None,
) -> Any:
    """`einsum(subscripts, *operands)`, with the signature and meaning of `numpy.einsum`.

    As in `torch.einsum`, tensors may come in one list, and small integers are summed in int64.
    Operands are arrays of NumPy, PyTorch, CuPy or JAX, or whatever DLPack or `numpy.asarray` takes.
    The result is C-contiguous unless `order` or `out` says otherwise. With three operands or more
    the order of multiplication is always planned; `optimize` may name the search or give the path.
    `precision="tf32"` lets a GPU round single-precision operands to TF32, and `"fast"` lets a CPU
    make a large complex product from three real ones.
    `semiring` may be "max-plus", "min-plus", "max-times" or "log".
    """
    is_plain = (
        dtype is order is precision is semiring is None
        and casting == "safe"
        and type(optimize) is bool
    )
    # Dynamo must not read an array's type, or it gives up here and traces all that is called.
    if DYNAMO in sys.modules and is_compiling():
        is_plain = False
    # The commonest call must cost about a microsecond, so its look-up is written out here.
    if is_plain and len(operands) == 3 and out is None:
        text, a, b = operands
        if type(a) is type(b) is ndarray and type(text) is str:
            small = (own := a.dtype) is b.dtype and shortcut(own)
            if small and (result := small(text, a, b)) is not None:
                return result
            if call := shortcut((text, a.shape, a.strides, own, b.shape, b.strides, b.dtype)):
                return call(a, b)
            if (result := small_calls.attempt(text, a, b, text)) is not None:
                return result
        if type(text) is str:
            return _route(text, (a, b), PLAIN)
    if is_plain:
        first = type(operands[0]) if len(operands) > 1 else None
        if first is ndarray and out is None:
            return _with_sublists(operands)
        if first is str and type(operands[-1]) is ndarray:
            if out is None and (result := by_shortcut(operands[0], operands[1:])) is not None:
                return result
            if len(operands) == 3 and type(operands[1]) is type(out) is ndarray:
                return _pair_into(out, *operands)
        return _route(*_split(operands), PLAIN if out is None else Options(out))
    types = {"dtype": dtype, "casting": casting, "precision": precision, "semiring": semiring}
    return contract(*operands, out=out, order=order, optimize=optimize, **types)


@traceable
def contract(
    *operands: Any,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
    conj: Sequence[bool] | None = None,
    dtype: Any = None,
    order: str | None = None,
    casting: str = "safe",
    optimize: Any = True,
    precision: str | None = None,
    semiring: str | None = None,
) -> Any:
    """`alpha * einsum(subscripts, *operands) + beta * out`, in one pass.

    `conj` has a flag for each operand, saying whether to conjugate it. With `beta=0`, `out` is
    never read. The other arguments are `einsum`'s.
    """
    if is_compiling():
        scaling = {"alpha": alpha, "beta": beta, "conj": conj}
        types = {"dtype": dtype, "casting": casting, "precision": precision, "semiring": semiring}
        return traced(
            "contract", *operands, out=out, order=order, optimize=optimize, **scaling, **types
        )
    subscripts, given = _split(operands)
    conjugates = _conjugates(conj, len(given))
    factor, alpha = (
        (alpha, 1)
        if type(alpha) is not int and out is None and jax.is_traced([alpha])
        else (None, alpha)
    )
    scales = (adapter().traced_scales if is_intercepted(given, out) else make_scales)(alpha, beta)
    options = Options(out, dtype, order, casting, _policy(optimize, precision), scales, conjugates)
    if semiring is not None:
        given, options = in_semiring(semiring, given, options)
    result = _route(subscripts, given, options)
    return result if factor is None else factor * result


def explain(
    *operands: Any,
    conj: Sequence[bool] | None = None,
    optimize: Any = True,
    precision: str | None = None,
    semiring: str | None = None,
) -> "Explanation":
    """Describes the plan that `contract` would run on these very arrays, without running it."""
    from einsmith.reports.explanation.calls import explain_call

    subscripts, given = _split(operands)
    options = Options(policy=_policy(optimize, precision), conjugates=_conjugates(conj, len(given)))
    if semiring is not None:
        given, options = in_semiring(semiring, given, options)
    return explain_call(subscripts, given, options)


def einsum_path(*operands: Any, optimize: Any = True) -> tuple[list[Any], str]:
    """Returns the order in which `einsum` would multiply, and a table, as NumPy's does."""
    from einsmith.reports.paths import describe_path

    subscripts, given = _split(operands)
    shapes = [shape_of(x, at) for at, x in enumerate(given)]
    equation = bind(parse(subscripts) if isinstance(subscripts, str) else subscripts, shapes)
    steps, table = describe_path(equation, strategy_from(optimize))
    return ["einsum_path", *steps], table


@traceable
def tensordot(
    a: Any, b: Any, axes: Any = 2, *, dims: Any = None, precision: str | None = None
) -> Any:
    """Sums the products of `a` and `b` over pairs of axes, as `numpy.tensordot` does.

    `dims` is PyTorch's name for `axes`.
    """
    if dims is not None:
        if type(axes) is not int or axes != 2:
            raise TypeError("axes and dims are two names for one argument; give only one")
        axes = dims
    if is_compiling():
        return traced("tensordot", a, b, axes, precision=precision)
    if type(a) is type(b) is ndarray and precision is None and type(axes) in (int, tuple, list):
        return _plain_tensordot(a, b, axes)
    if type(axes) is not int and is_tensor(axes):
        axes = axes.item() if axes.numel() == 1 else axes.tolist()
    a_shape, b_shape = shape_of(a, 0), shape_of(b, 1)
    if sparse.handler_of((a, b)):  # Their blocks must line up, which says more than their extents.
        a_shape, b_shape = (1,) * len(a_shape), (1,) * len(b_shape)
    if is_intercepted((a, b)):  # The extents may be symbols.
        a_shape, b_shape = map(adapter().example_of, (a_shape, b_shape))
    options = PLAIN if precision is None else Options(policy=_policy(True, precision))
    return _route(tensordot_subscripts(a_shape, b_shape, axes), (a, b), options)


@traceable
def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    """A view of `a` with its axes permuted, as `numpy.transpose` gives. Blocks are copied."""
    if is_compiling():
        return traced("transpose", a, axes)
    if type(a) is ndarray:
        return np.transpose(a, axes)
    is_ours = is_tensor(a) or (dlpack.is_readable(a) and not dlpack.is_jax_array(a))
    if not (is_ours or (sparse.handler_of([a]) and not hasattr(a, "transpose"))):
        refuse_proxy(a, "operand 0")
        return np.transpose(a, axes)
    rank = len(shape_of(a, 0))
    order = normalize_axis_tuple(tuple(range(rank))[::-1] if axes is None else axes, rank)
    if len(order) != rank:
        raise ValueError(f"axes {axes!r} do not name each of the tensor's {rank} axes")
    return a.permute(order) if is_tensor(a) else einsum(a, range(rank), order)


def _split(arguments: Sequence[Any]) -> tuple[str | Subscripts, Sequence[Any]]:
    """`torch.einsum` takes its operands in one list too, where NumPy sees one stacked array."""
    subscripts, given = split_arguments(arguments)
    if len(given) == 1 and isinstance(subscripts, str) and holds_tensors(listed := given[0]):
        first, *others = parse(subscripts).inputs
        is_stack = len(listed) > 1 or (ELLIPSIS not in first and len(first) == listed[0].ndim + 1)
        if others or not is_stack:
            return split_arguments((subscripts, *listed))
    return subscripts, given


def _route(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    """Hands the call to Dask, autoray, JAX or PyTorch if one must see it, and else runs it."""
    if not PLAIN_TYPES.issuperset(map(type, given)):
        if handler := sparse.handler_of((*given, options.out)):
            return handler.contract(subscripts, given, options)
        if dask.takes(given, options.out):
            return dask.contract(subscripts, given, options)
        if placeholders.among(given):
            return placeholders.deferred(_route, subscripts, given, options)
        if options.dtype is None:
            given = jax.with_weak_types_resolved(given)
        if jax.is_traced(given):
            from einsmith.jax import contractions as on_tracers

            return on_tracers.contract(subscripts, given, options)
    if not is_intercepted(given, options.out):
        try:
            return contractions.contract(subscripts, given, options)
        except NeedsAdapter:
            pass
    return adapter().contract(subscripts, given, options)


def _with_sublists(arguments: tuple[Any, ...]) -> Any:
    """The sublists themselves are the request, since parsing them would cost more than a call."""
    given = arguments[:-1:2]
    sublists = arguments[1::2] + arguments[2 * len(given) :]
    if not _ARRAY.issuperset(map(type, given)) or not _LISTS.issuperset(map(type, sublists)):
        return _route(*_split(arguments), PLAIN)
    labels = tuple(map(tuple, sublists))
    if not _FLOATS.isdisjoint(map(type, chain(*labels))):
        return _route(*_split(arguments), PLAIN)
    try:
        hash(request := (len(arguments), labels))
    except TypeError:  # A sublist holds something that is no label.
        return _route(*_split(arguments), PLAIN)
    if len(given) == 2 and (text := small_calls.text_of_sublists(*labels)):
        result = small_calls.quickly(text, given[0], given[1], request)
    else:
        result = by_shortcut(request, given)
    if result is None:
        return contractions.contract(*split_arguments(arguments), PLAIN, request)
    return result


def _plain_tensordot(a: Array, b: Array, axes: Any) -> Any:
    """The libraries for tensor networks send most steps here, and most of those are small."""
    if type(axes) is not int and len(axes) == 2:
        x, y = axes
        frozen = x, y = tuple(x) if type(x) is list else x, tuple(y) if type(y) is list else y
    else:
        frozen, x, y = axes, 0, 0
    request: Hashable = (tensordot, frozen)
    try:
        # As a key, 1.0 would pass for 1.
        index((sum(x) if type(x) is tuple else x) + (sum(y) if type(y) is tuple else y))
        text = small_calls.text_of_axes(a.ndim, b.ndim, frozen)
    except TypeError:  # The axes cannot be a key.
        request = None
    if request and (result := small_calls.quickly(text, a, b, request)) is not None:
        return result
    return contractions.contract(
        tensordot_subscripts(a.shape, b.shape, axes), (a, b), PLAIN, request
    )


def _pair_into(out: Array, text: str, a: Array, b: Array) -> Any:
    if by_shortcut(request := (text, "into out"), (a, b, out)) is out:
        return out
    return contractions.contract(text, (a, b), Options(out), request)


def _conjugates(conj: Any, count: int) -> tuple[bool, ...]:
    if conj is None:
        return ()
    if np.shape(conj) != (count,):
        raise ValueError(f"conj must hold a flag for each of the {count} operands, not {conj!r}")
    return tuple(map(bool, conj))


def _policy(optimize: Any, precision: Any) -> Policy:
    if type(optimize) is bool and precision is None:
        return DEFAULT
    return Policy(strategy_from(optimize)).with_precision(precision)
