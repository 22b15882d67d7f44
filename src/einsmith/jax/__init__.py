"""The JAX adapter: `jit`, `grad` and `vmap` on a CPU.

A call on tracers becomes one of two primitives, whose derivatives and batched forms are again those
two. This file says when a call needs that, and imports nothing of JAX's.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any


def is_traced(given: Iterable[Any]) -> bool:
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", None)
    return tracer is not None and any(isinstance(x, tracer) for x in given)


def with_weak_types_resolved(given: Sequence[Any]) -> Sequence[Any]:
    """Beside JAX's floats a Python number takes their type, as does an array made from one."""
    jax = sys.modules.get("jax")
    if not any(isinstance(x, getattr(jax, "Array", ())) for x in given):
        return given
    are_weak = [type(x) in (int, float, complex) or getattr(x, "weak_type", False) for x in given]
    if all(are_weak) or not any(are_weak) or not all(map(_is_typed, given)):
        return given
    jnp = sys.modules["jax.numpy"]
    if not jnp.issubdtype(dtype := jnp.result_type(*given), jnp.inexact):
        return given
    return [jnp.asarray(x, dtype) if weak else x for x, weak in zip(given, are_weak, strict=True)]


def _is_typed(given: Any) -> bool:
    return isinstance(given, int | float | complex | sys.modules["jax"].Array)
