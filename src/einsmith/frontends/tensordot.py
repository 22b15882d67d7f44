"""Turns `tensordot`'s axes into subscripts."""

import operator
from functools import lru_cache
from typing import Any

import numpy as np

from einsmith.frontends.equation import check_extents_known
from einsmith.frontends.subscripts import Subscripts, from_sublists
from einsmith.ir.layouts import Shape


def tensordot_subscripts(a_shape: Shape, b_shape: Shape, axes: Any) -> Subscripts:
    try:
        if np.iterable(axes):
            a_axes, b_axes = map(_as_axes, axes)
        else:
            count = operator.index(axes)
            a_axes, b_axes = tuple(range(-min(count, 65), 0)), tuple(range(min(count, 65)))
            if count < 0:
                raise ValueError
    except TypeError:
        raise TypeError(f"axes must be a count or two lists of axes, not {axes!r:.80}") from None
    except ValueError:
        raise ValueError(f"axes must be a count or two lists of axes, not {axes!r:.80}") from None
    return _pair_axes(a_shape, b_shape, a_axes, b_axes)


def _as_axes(given: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, given if np.iterable(given) else [given]))


@lru_cache(maxsize=1024)
def _pair_axes(
    a_shape: Shape, b_shape: Shape, a_axes: tuple[int, ...], b_axes: tuple[int, ...]
) -> Subscripts:
    check_extents_known(0, a_shape)
    check_extents_known(1, b_shape)
    if len(a_axes) != len(b_axes):
        raise ValueError(f"cannot pair axes {a_axes} of operand 0 with {b_axes} of operand 1")
    a_axes, b_axes = _normalise(0, a_shape, a_axes), _normalise(1, b_shape, b_axes)
    a_labels = list(range(len(a_shape)))
    b_labels = [len(a_shape) + axis for axis in range(len(b_shape))]
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        if a_shape[a_axis] != b_shape[b_axis]:  # Unlike einsum, tensordot does not broadcast.
            raise ValueError(
                f"axis {a_axis} of operand 0 has extent {a_shape[a_axis]}, "
                f"but axis {b_axis} of operand 1 has {b_shape[b_axis]}"
            )
        b_labels[b_axis] = a_axis
    return from_sublists([a_labels, b_labels], None)


def _normalise(operand: int, shape: Shape, axes: tuple[int, ...]) -> tuple[int, ...]:
    for axis in axes:
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"operand {operand}, of shape {shape}, has no axis {axis}")
    normal = tuple(axis % len(shape) for axis in axes)
    if len(set(normal)) < len(normal):
        raise ValueError(f"axes {axes} name an axis of operand {operand} twice")
    return normal
