"""The JAX adapter: `jit`, `grad` and `vmap` on a CPU.

A call on tracers becomes one of two primitives, whose derivatives and batched forms are again those
two. This file says when a call needs that, and imports nothing of JAX's.
"""

import sys
from collections.abc import Iterable
from typing import Any


def is_traced(given: Iterable[Any]) -> bool:
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", None)
    return tracer is not None and any(isinstance(x, tracer) for x in given)
