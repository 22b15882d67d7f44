"""Runs small products of two NumPy arrays with no plan, since few of them would repay one.

A tiny one goes to NumPy's loop. For the others, small/small_call.h reads the subscripts and the
arrays, and runs the kernel that a plan would. That starts once a plan has loaded the kernel.
"""

import ctypes
import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from math import prod
from string import ascii_letters
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API
from numpy._core.multiarray import c_einsum

from einsmith.frontends.equation import bind
from einsmith.frontends.subscripts import parse
from einsmith.ir.dtypes import Array, DType
from einsmith.ir.layouts import Layout
from einsmith.planning import tuned
from einsmith.planning.target import TINY
from einsmith.runtime import plan_cache, recording
from einsmith.runtime.cpu import native
from einsmith.runtime.dispatch import shortcut
from einsmith.runtime.threads import get_num_threads
from einsmith.runtime.work import Place, Work, bytes_in, flops_of
from einsmith.targets.cpu.machine import this_machine
from einsmith.targets.cpu.small.schedule import MOST_CYCLES, TYPES

_PAIR = re.compile(r"([a-zA-Z]*),([a-zA-Z]*)(?:->[a-zA-Z]*)?")
_LOOP_TYPES = TYPES | {np.dtype(code) for code in np.typecodes["AllInteger"]}
# The labels up to 25 are spelled with no look-up, and the last three bytes are punctuation.
_NUMBERS, _LETTERS = bytes(range(26)), ascii_letters.encode().ljust(253) + b",->"
_EMPTY, _RETURN = 184, 76  # These are `PyArray_Empty` and `PyArray_Return` in NumPy's C API.

_tiny_loop = partial(c_einsum, order="C")


def quickly(text: str, a: Array, b: Array, request: Hashable) -> Any:
    """Returns the result of a call that is small or has a shortcut, and else None."""
    entry = (dtype := a.dtype) is b.dtype and shortcut(dtype)
    if entry and (result := entry(text, a, b)) is not None:
        return result
    call = shortcut((request, a.shape, a.strides, dtype, b.shape, b.strides, b.dtype))
    return call(a, b) if call else attempt(text, a, b, request)


@recording.recorded
def attempt(text: str, a: Array, b: Array, request: Hashable) -> Any:
    """Returns None if the call needs its checks and a plan. A shortcut would go under `request`."""
    if (dtype := a.dtype) != b.dtype or dtype not in _LOOP_TYPES:
        return None
    entry = entry_for(dtype)
    if not entry or (result := entry(text, a, b)) is None:
        result = _on_numpy(text, a, b, request)
    if recording.listeners and result is not None:
        layouts = (Layout(x.shape, x.strides, dtype) for x in (a, b))
        recording.running(partial(_work, text, *layouts, get_num_threads()))
    return result


def entry_for(dtype: DType) -> Callable[..., Any] | None:
    """Returns `run_small` for that type if its kernel is loaded, and makes that its shortcut."""
    if (entry := plan_cache.entries.get(dtype)) is None:
        if not (kernel := native.small_kernels.get(dtype)):
            return None
        plan_cache.remember(dtype, entry := _new_entry(kernel, dtype), 0)
    if not recording.listeners:
        plan_cache.offer_shortcut(dtype, entry)
    return entry


def _new_entry(kernel: ctypes.PyDLL, dtype: DType) -> Callable[..., Any]:
    """The words are those of `small_settings`."""
    python, unscaled = ctypes.pythonapi, np.array([1, 0], dtype)
    kind = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    numpy_api = kind(("PyCapsule_GetPointer", python))(_ARRAY_API, None)
    functions = [kernel.prepare, kernel.work, python.PyUnicode_AsUTF8AndSize]
    functions += (python.PyErr_Clear, python.Py_IncRef)
    words = [*map(native.address_of, functions), numpy_api[_EMPTY], numpy_api[_RETURN]]
    words += (id(own := np.dtype(dtype.name)), id(_tiny_loop), native.address_of_data(unscaled))
    words += (dtype.itemsize, 2 if dtype.kind == "c" else 1, TINY, MOST_CYCLES)
    words += (this_machine().costs.threads.least_cycles,)
    words += (get_num_threads(), len(counts := tuned.stored_multiplications()), *counts)
    return native.built_in("run_small", words, (own, unscaled))


def _on_numpy(text: str, a: Array, b: Array, request: Hashable) -> Any:
    if a.size > TINY or b.size > TINY or not (match := _PAIR.fullmatch(text.replace(" ", ""))):
        return None
    letters, shapes = match[1] + match[2], a.shape + b.shape
    sizes = dict(zip(letters, shapes, strict=False))
    if tuple(map(sizes.get, letters)) != shapes or not 0 < prod(sizes.values()) <= TINY:
        return None
    try:
        result = _tiny_loop(text, a, b)
    except ValueError:  # The checks will name the cause.
        return None
    if not recording.listeners:
        key = (request, a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype)
        plan_cache.remember_shortcut(key, partial(_tiny_loop, text))
    return result


@lru_cache(maxsize=1024)
def _work(text: str, a: Layout, b: Layout, threads: int) -> Work:
    equation, dtype = bind(parse(text), (a.shape, b.shape)), a.dtype
    (title, shapes, sizes), points = equation.caption(), prod(equation.sizes.values())
    size = bytes_in((a, b, Layout.contiguous(equation.output_shape, dtype)))
    route = "numpy" if points <= TINY else "small"
    return Work(title, sizes, shapes, dtype, route, Place(threads), flops_of(points, dtype), size)


# These return subscripts in letters, or an empty string if anything is unusual or wrong.


def text_of_sublists(a: tuple[Any, ...], b: tuple[Any, ...], output: Any = None) -> str:
    """Raises a TypeError if a label cannot be a key."""
    try:
        numbers = bytes((*a, 253, *b) if output is None else (*a, 253, *b, 254, 255, *output))
    except (TypeError, ValueError):
        return _renumbered(a, b, output)
    is_spelled = len(numbers.translate(None, _NUMBERS)) == (1 if output is None else 3)
    return numbers.translate(_LETTERS).decode() if is_spelled else _renumbered(a, b, output)


@lru_cache(maxsize=4096)
def _renumbered(a: tuple[Any, ...], b: tuple[Any, ...], output: Any = None) -> str:
    labels = dict.fromkeys(a + b)
    if not all(isinstance(x, int | np.integer) and x >= 0 for x in chain(labels, output or ())):
        return ""
    if output is None:
        output = sorted([x for x in labels if (a + b).count(x) == 1])
    return _in_letters(labels, a, b, output)


@lru_cache(maxsize=4096)
def text_of_axes(a_rank: int, b_rank: int, axes: Any) -> str:
    """The axes are those of `tensordot`."""
    a, b = list(range(a_rank)), list(range(a_rank, a_rank + b_rank))
    with suppress(TypeError, ValueError, IndexError):
        if type(axes) is int and axes >= 0:
            axes = range(-axes, 0), range(axes)
        a_axes, b_axes = ((x,) if type(x) is int else x for x in axes)
        for x, y in zip(a_axes, b_axes, strict=True):
            b[y] = a[x]
        output = sorted(set(a).symmetric_difference(b))
        if len(output) == a_rank + b_rank - 2 * len(a_axes) and len(set(b)) == b_rank:
            return _in_letters(dict.fromkeys(a + b), a, b, output)
    return ""


def _in_letters(labels: Iterable[int], *tensors: Iterable[int]) -> str:
    letters = dict(zip(labels, ascii_letters, strict=False)).__getitem__
    with suppress(KeyError):
        return "{},{}->{}".format(*["".join(map(letters, x)) for x in tensors])
    return ""
