"""Lowers a primitive to a custom call, which XLA makes with no Python (handler.c)."""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from einsmith.frontends.workload import Workload
from einsmith.ir.dtypes import as_dtype
from einsmith.ir.layouts import Layout, Layouts
from einsmith.planning.planner import make_plan
from einsmith.planning.target import Policy
from einsmith.runtime.cpu import native
from einsmith.runtime.cpu.executor import CpuExecutor
from einsmith.runtime.targets import this_cpu
from einsmith.targets.cpu.machine import this_machine
from einsmith.toolchain.libraries import load_library

Describe = Callable[..., tuple[Workload, Layouts, Policy]]

_TARGET = "einsmith_run"
# A compiled program may run at any time, so its plan is kept for ever.
_kept: dict[int, tuple[CpuExecutor, Any]] = {}


def lower_on_cpus(primitive: Primitive, describe: Describe) -> None:
    """`describe` takes the operands' layouts and the primitive's parameters."""
    mlir.register_lowering(primitive, partial(_lowering, describe), platform="cpu")


def _lowering(describe: Describe, context: Any, *operands: Any, **parameters: Any) -> Any:
    layouts = [Layout.contiguous(x.shape, as_dtype(x.dtype)) for x in context.avals_in]
    fingerprint = _registered(*describe(layouts, **parameters))
    return jax.ffi.ffi_lowering(_TARGET)(context, *operands, plan=np.uint64(fingerprint))


def _registered(workload: Workload, layouts: Layouts, policy: Policy) -> int:
    target = this_cpu()
    text = repr(
        (workload.program, workload.sizes, workload.layouts(layouts), policy, target.threads)
    )
    fingerprint = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1
    if fingerprint not in _kept:
        executor = CpuExecutor(make_plan(workload, layouts, target, policy._replace(tiny=0)))
        entry = (ctypes.c_uint64 * 4)(fingerprint, *native.without_lock(executor.run))
        if _kept.setdefault(fingerprint, (executor, entry))[1] is entry:
            _handler().add_plan(entry)
    return fingerprint


@cache
def _handler() -> ctypes.PyDLL:
    # The version is in the source, so that another JAX's header gets a build of its own.
    source = f"/* JAX {jax.__version__} */\n" + (files(__package__) / "handler.c").read_text()
    library = load_library(source, ["-I", jax.ffi.include_dir()], this_machine().name)
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.handle), platform="cpu")
    return library
