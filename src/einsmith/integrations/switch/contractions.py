"""What the hooks on contractions share: from a host's call to a result that is like the host's."""

import os
import sys
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from math import isqrt, prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from einsmith.integrations.switch import ledger
from einsmith.integrations.switch.hooks import put_before
from einsmith.integrations.switch.ledger import (
    Kind,
    Verdict,
    count,
    kind_of,
    start_rest,
    tallies,
)
from einsmith.runtime.threads import MAX_THREADS, follow_host, get_num_threads

if TYPE_CHECKING:
    from einsmith.frontends.equation import Equation
    from einsmith.frontends.subscripts import Subscripts

_WORTH_A_LOOK = 1 << 28  # BLAS takes several milliseconds for so many multiply-adds.
_LOOP_SLOWNESS, _PRODUCTS_IN_A_COPY = 16, 32
# Up to this multiple of a small call's size, only one in so many new sizes is given an entry.
_SHORT_CALL, _SAMPLED = 64, 8
_MOST_OPERANDS = 64
_BLAS_LIMITS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_TYPES = frozenset(map(np.dtype, "fdFDil"))


def _sized_first(*arguments: Any, _hook: Any, _host: Any, **options: Any) -> Any:
    """A small call is told apart in the host's own frame, since one more would double our cost."""
    array_type, small_size, small, rest_of, by_size, without_options = _hook
    size = 1
    for x in arguments:
        if type(x) is array_type:
            size *= x.size
    if 1 < size < small_size:
        small.calls += 1
    else:
        for _ in rest_of(size, ()):
            break
        else:
            if (result := by_size(size, arguments, options)) is not None:
                return result
    return _host(*arguments, **options) if options else without_options(*arguments)


class HostContraction:
    """The hook on one function of a host. A subclass says how to read its calls.

    A call is its arrays and a request, which can be a key and stands for all else that it asks.
    """

    name: str
    gives_c_order = False
    method = "MATRICES"  # It names a `HostMethod`.
    array_types: Container[type] = (ndarray,)
    size_of: Callable[[Any], int] = attrgetter("size")
    small_size = 1 << 20  # A call's size is the product of its arrays' sizes.

    def __init__(self, host: Any) -> None:
        self.host = host
        self.small = tallies[self.name, Verdict.SMALL]
        self._rare = tallies[self.name, Verdict.RARE]
        self._strangers = 0  # This counts the calls whose size had no entry.
        self._rests = ledger.rests[self.name]
        limits = [os.environ.get(name, "").strip() for name in _BLAS_LIMITS]
        counts = [int(x) for x in limits if x.isdecimal() and int(x)]
        self._blas_threads = min(counts, default=MAX_THREADS)

    @classmethod
    def put_before(cls, function: Any, undo: ExitStack) -> None:
        def make_hook(host: Any) -> Any:
            self = cls(host)
            rest_of, bare_host = self._rests.get, self.without_options()
            return ndarray, self.small_size, self.small, rest_of, self.by_size, bare_host

        put_before(function, make_hook, undo, _sized_first)

    def without_options(self) -> Any:
        """Returns the quickest function that does what the host does when given no keyword."""
        return self.host

    def read(self, *arguments: Any, **options: Any) -> tuple[Hashable, Sequence[Any], Any]:
        """Returns the request, the arrays, and what `subscripts` and `in_miniature` need."""
        raise NotImplementedError

    def subscripts(self, details: Any, arrays: Sequence[Any]) -> "Subscripts":
        raise NotImplementedError

    def in_miniature(self, details: Any, arrays: Sequence[Any], corners: Sequence[Any]) -> Any:
        """Returns the host's result for the corners, by the steps that it takes for the arrays."""
        raise NotImplementedError

    def is_loop(self, options: dict[str, Any]) -> bool:
        """Whether the host runs one loop over all the indices, instead of its `method`."""
        return False

    def conjugates(self, details: Any, count: int) -> tuple[bool, ...]:
        return ()

    def by_size(self, size: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Most calls pass with a count, so that the few looks cost little beside them."""
        if (rest := self._rests.get(size)) is None:
            self._strangers += 1
            if 1 < size < _SHORT_CALL * self.small_size and self._strangers % _SAMPLED:
                self._rare.calls += 1
                return None
            calls = _WORTH_A_LOOK // self._products(size, arguments, options) if size > 1 else 0
            rest = start_rest(self.name, size, calls, Verdict.RARE)
        return None if next(rest, False) else self._attempt(size, rest.calls, arguments, options)

    def _products(self, size: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> int:
        """Guesses a call's work in multiply-adds. It is exact for two square matrices."""
        largest = 1
        for x in arguments:
            if type(x) in self.array_types and (elements := self.size_of(x)) > largest:
                largest = elements
        slowness = _LOOP_SLOWNESS if self.is_loop(options) else 1
        return largest * (_PRODUCTS_IN_A_COPY + slowness * isqrt(size // largest))

    def _attempt(
        self, size: int, rested: int, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        try:
            request, arrays, details = self.read(*arguments, **options)
        except (TypeError, ValueError, IndexError):  # The host will name any fault.
            return count(self.name, Verdict.ARGUMENTS)
        if (traits := self.traits(arrays)) is None:
            return count(self.name, Verdict.TYPES)
        kind = kind_of((self.name, request, *traits))
        try:
            if not kind.calls:
                self._judge(kind, details, arrays, self.is_loop(options))
            if kind.has_earned_plan(1 + rested):
                kind.run, kind.verdict = self._prepare(details, arrays), Verdict.TAKEN
        except (TypeError, ValueError, IndexError, RuntimeError):
            kind.verdict = Verdict.ARGUMENTS
        if rested:
            start_rest(self.name, size, rested * (kind.verdict is not Verdict.TAKEN), kind.verdict)
        verdict = self.objection(options) if kind.verdict is Verdict.TAKEN else kind.verdict
        count(self.name, verdict)
        return kind.run(arrays, options.get("out")) if verdict is Verdict.TAKEN else None

    def _judge(self, kind: Kind, details: Any, arrays: Sequence[Any], is_loop: bool) -> None:
        from einsmith.integrations.switch.estimates import STREAMED_BYTE, HostMethod, estimate

        if (dtype := self.common_type(arrays)) is None:
            kind.verdict = Verdict.TYPES
            return
        if any(0 in x.shape for x in arrays) or not 1 < len(arrays) <= _MOST_OPERANDS:
            kind.verdict = Verdict.AS_FAST  # One operand gives a view, or takes a single pass.
            return
        equation = self.equation(details, arrays)
        self.follow_threads()
        strides, method = (
            list(map(self.strides, arrays)),
            HostMethod["LOOP" if is_loop else self.method],
        )
        guess = estimate(equation, strides, dtype, method, get_num_threads())
        # A copy reads one array, and reads and writes another.
        copying = 3 * STREAMED_BYTE * self.copied_bytes(arrays) / get_num_threads()
        guess = guess._replace(own_seconds=guess.own_seconds + copying)
        if not self.gives_c_order:
            share = prod(_cuts(equation)[n] / n for n in equation.sizes.values())
            guess = guess._replace(planning_seconds=guess[2] + share * guess.host_seconds)
        kind.judge(guess)

    def equation(self, details: Any, arrays: Sequence[Any]) -> "Equation":
        from einsmith.frontends.equation import bind

        return bind(self.subscripts(details, arrays), [tuple(x.shape) for x in arrays])

    def _prepare(self, details: Any, arrays: Sequence[Any]) -> Callable[..., Any]:
        """The host works on a corner of each array, which shows what it refuses and returns."""
        equation, model = self.equation(details, arrays), None
        axes = list(range(len(equation.output)))
        if not self.gives_c_order:
            cuts = _cuts(equation)
            corners = [x[(*[slice(cuts[n]) for n in x.shape], ...)] for x in arrays]
            with np.errstate(all="ignore"):
                model = self.in_miniature(details, arrays, corners)
            if tuple(model.shape) != tuple(cuts[n] for n in equation.output_shape):
                raise ValueError("the host reads this call otherwise")
            axes.sort(key=lambda axis: -self.strides(model)[axis])
        return self.runner(details, arrays, equation, axes, model)

    # The rest is what differs for a host whose arrays are not NumPy's.

    def traits(self, arrays: Sequence[Any]) -> list[Any] | None:
        traits: list[Any] = []
        for x in arrays:
            if type(x) is not ndarray:
                return None
            traits += (x.shape, x.strides, x.dtype)
        return traits

    def strides(self, array: Any) -> Sequence[int]:
        return [stride // array.itemsize for stride in array.strides]

    def common_type(self, arrays: Sequence[Any]) -> Any:
        """Hosts multiply integers of two types in pairs, and so wrap where we would not."""
        dtypes = {x.dtype for x in arrays}
        is_mixed = len(dtypes) > 1 and any(x.kind == "i" for x in dtypes)
        return np.result_type(*dtypes) if dtypes <= _TYPES and not is_mixed else None

    def copied_bytes(self, arrays: Sequence[Any]) -> int:
        """Returns how much of the arrays `runner` copies first."""
        return 0

    def follow_threads(self) -> None:
        follow_host(self._blas_threads)

    def objection(self, options: dict[str, Any]) -> Verdict:
        """Returns why this call of a kind that is taken must stay, or else `TAKEN`."""
        if (out := options.get("out")) is not None and not out.flags.writeable:
            return Verdict.ARGUMENTS
        if not {"ignore", "warn"}.issuperset(np.geterr().values()):
            return Verdict.WATCHED
        if str(sys._getframe(4).f_globals.get("__name__")).startswith("einsmith."):
            return Verdict.AS_FAST  # Our own planner has chosen NumPy for this step.
        self.follow_threads()
        return Verdict.TAKEN

    def runner(
        self, details: Any, arrays: Sequence[Any], equation: "Equation", axes: list[int], model: Any
    ) -> Callable[..., Any]:
        """`axes` are the result's, from the outermost in memory."""
        from einsmith.ir.layouts import Layout, dense_strides
        from einsmith.runtime.contractions import contract
        from einsmith.runtime.cpu.operands import array_allocator
        from einsmith.runtime.options import Options

        shape, dtype = equation.output_shape, self.common_type(arrays)
        if model is not None and not (
            isinstance(model, ndarray | np.generic) and model.dtype == dtype
        ):
            raise TypeError("the host returns another type")
        layout = Layout(shape, dense_strides(shape, dtype.itemsize, axes[::-1]), dtype)
        allocate: Callable[[], Any] = array_allocator(layout)
        if model is not None and model.flags.owndata:
            new_array: Callable[..., Any] = ndarray
            allocate = partial(new_array, shape, dtype, None, 0, layout.strides)
        subscripts, is_scalar = self.subscripts(details, arrays), isinstance(model, np.generic)
        conjugates, request = self.conjugates(details, len(arrays)), object()

        def run(arrays: Sequence[Any], out: Any) -> Any:
            options = Options(allocate() if out is None else out, conjugates=conjugates)
            result = contract(subscripts, arrays, options, request)
            return result[()] if is_scalar and out is None else result

        return run


def _cuts(equation: "Equation") -> dict[int, int]:
    """Returns each extent's length in a corner. NumPy sorts an intermediate's axes by extent."""
    extents, has_steps = sorted({1, *equation.sizes.values()}), len(equation.inputs) > 2
    return {n: min(at + 1, n if has_steps else 2) for at, n in enumerate(extents)}


class HostTensordot(HostContraction):
    gives_c_order = True

    def read(self, a: Any, b: Any, axes: Any = 2) -> Any:
        if type(axes) not in (int, tuple, list):
            raise TypeError("reading other axes might use them up")
        return repr(axes), (a, b), axes  # The text tells 1 from 1.0, and serves for lists too.

    def subscripts(self, details: Any, arrays: Sequence[Any]) -> "Subscripts":
        from einsmith.frontends.tensordot import tensordot_subscripts

        return tensordot_subscripts(tuple(arrays[0].shape), tuple(arrays[1].shape), details)


def parsed(arguments: Sequence[Any]) -> "Subscripts":
    """Returns the subscripts of einsum's arguments, in either form."""
    from einsmith.frontends.subscripts import parse, split_arguments

    subscripts = split_arguments(arguments)[0]
    return parse(subscripts) if isinstance(subscripts, str) else subscripts


def places_of_operands(arguments: Sequence[Any]) -> slice:
    return slice(1, None) if isinstance(arguments[0], str | bytes) else slice(0, -1, 2)


def text_of(arguments: Sequence[Any]) -> Hashable:
    """Returns what stands for the subscripts among einsum's arguments."""
    if isinstance(arguments[0], str | bytes):
        return arguments[0]
    return repr((arguments[1::2], len(arguments) % 2 and arguments[-1]))


def with_operands(arguments: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    changed = list(arguments)
    changed[places_of_operands(arguments)] = operands
    return changed
