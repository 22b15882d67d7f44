"""Keeps track of the mesh axes along which an array varies, inside `jax.shard_map`.

JAX reads them to know which gradients it must sum over the devices.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from einsmith.ir.layouts import Shape


def as_operands(given: Iterable[Any]) -> list[Any]:
    """Returns arrays that all vary along the same axes."""
    arrays = list(map(jnp.asarray, given))
    every = frozenset().union(*[_varying_axes(x.aval) for x in arrays])
    missing = [tuple(sorted(every - _varying_axes(x.aval), key=str)) for x in arrays]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(arrays, missing, strict=True)
    ]


def result_type(operand: Any, shape: Shape, dtype: Any) -> Any:
    """Returns the type of an array that varies as the operand does."""
    if not _varying_axes(operand):
        return jax.core.ShapedArray(shape, dtype)
    whole = jax.sharding.NamedSharding(operand.sharding.mesh, jax.sharding.PartitionSpec())
    return operand.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)


def _varying_axes(aval: Any) -> frozenset[Any]:
    """Older versions of JAX call them `vma`."""
    if hasattr(aval, "manual_axis_type"):
        return frozenset(aval.manual_axis_type.varying)
    return getattr(aval, "vma", frozenset())
