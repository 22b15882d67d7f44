"""NumPy's `einsum` and `tensordot`, which opt_einsum and many others call."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle
from typing import Any

import numpy as np

from einsmith.integrations.switch.contractions import (
    HostContraction,
    HostTensordot,
    parsed,
    places_of_operands,
    text_of,
    with_operands,
)
from einsmith.integrations.switch.hooks import put_before
from einsmith.runtime.heap import raise_thresholds
from einsmith.runtime.threads import follow_host

# Copying a shorter operand costs NumPy little, so only one such call in so many is looked at.
_SHORT_ELEMENTS, _SAMPLED = 1 << 18, 16


class _Einsum(HostContraction):
    name = "numpy.einsum"

    def without_options(self) -> Any:
        return self.host.__globals__.get("c_einsum", self.host)

    def read(self, *arguments: Any, out: Any = None, **options: Any) -> Any:
        request: Any = text_of(arguments)
        if out is not None:
            if type(out) is not np.ndarray:
                raise TypeError("only NumPy can write there")
            request = request, out.shape, out.strides, out.dtype
        if options:
            request = request, repr(options)
        return request, arguments[places_of_operands(arguments)], (arguments, out, options)

    def subscripts(self, details: Any, arrays: Sequence[Any]) -> Any:
        return parsed(details[0])

    def is_loop(self, options: dict[str, Any]) -> bool:
        return options.get("optimize", False) is False

    def in_miniature(self, details: Any, arrays: Sequence[Any], corners: Sequence[Any]) -> Any:
        arguments, out, options = details
        if options.get("order") in ("A", "a", b"A", b"a"):
            raise ValueError("the corners do not show whether the arrays are contiguous")
        if (dtype := options.get("dtype")) is not None and self.common_type(arrays) != dtype:
            raise ValueError("the sums are to be in another type, which `out` would hide")
        if out is not None:
            if 0 in out.strides:
                raise ValueError("NumPy adds up the elements that share a place")
            if out.shape != self.equation(details, arrays).output_shape:
                raise ValueError("NumPy may broadcast into out")
            shape = self.equation(details, corners).output_shape
            options = options | {"out": np.empty(shape, out.dtype)}
        if (optimize := options.get("optimize", False)) is not False:
            options = options | {"optimize": np.einsum_path(*arguments, optimize=optimize)[0]}
        return self.host(*with_operands(arguments, corners), **options)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """With the host's own parameters, a call that stays takes no loop and no further frame."""
    hook: Any = "_hook"  # `put_before` fills in both.
    host: Any = "_host"
    array_type, small_size, small, rest_of, for_new_sizes = hook
    size = a.size * b.size if type(a) is array_type and type(b) is array_type else 1
    if size < small_size and size > 1:
        small.calls += 1
        return host(a, b, axes)
    for _ in rest_of(size, ()):
        return host(a, b, axes)
    short, turns, rare, by_size = for_new_sizes
    if size > 1 and a.size < short and b.size < short and next(turns):
        rare.calls += 1
    elif (result := by_size(size, (a, b, axes), {})) is not None:
        return result
    return host(a, b, axes)


class _Tensordot(HostTensordot):
    name = "numpy.tensordot"

    @classmethod
    def put_before(cls, function: Any, undo: ExitStack) -> None:
        def make_hook(host: Any) -> Any:
            self = cls(host)
            turns = cycle([True] * (_SAMPLED - 1) + [False])
            for_new_sizes = _SHORT_ELEMENTS, turns, self._rare, self.by_size
            return np.ndarray, self.small_size, self.small, self._rests.get, for_new_sizes

        put_before(function, make_hook, undo, _tensordot)


def hook(numpy: Any, undo: ExitStack) -> None:
    """The hooks are behind `__array_function__`, so other libraries' arrays never reach them."""
    for function, kind in ((numpy.einsum, _Einsum), (numpy.tensordot, _Tensordot)):
        kind.put_before(getattr(function, "_implementation", None), undo)
    undo.callback(follow_host)
    raise_thresholds()
