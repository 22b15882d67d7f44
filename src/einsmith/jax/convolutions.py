"""`conv` and `conv_transpose` on tracers, as the primitive `einsmith_convolve`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from einsmith.frontends.convolution import Convolution, Pass
from einsmith.frontends.folding import Folding, joined_index
from einsmith.frontends.workload import Workload
from einsmith.ir.dtypes import as_dtype
from einsmith.ir.layouts import Layout, Layouts, Shape
from einsmith.jax.custom_calls import lower_on_cpus
from einsmith.jax.varying import as_operands, result_type
from einsmith.planning.target import Policy
from einsmith.runtime.convolutions import bind_pass, check_operands, run_pass

_convolve = Primitive("einsmith_convolve")


class _Step(NamedTuple):
    """One pass. It takes the two tensors that the pass reads, and perhaps a bias."""

    which: Pass
    convolution: Convolution
    precision: str | None

    def __call__(self, *operands: Any) -> Any:
        return _convolve.bind(*operands, step=self)

    @property
    def shape(self) -> Shape:
        return self.convolution.shape(self.which.tensors[-1])


def convolve(
    which: Pass, describe: Callable[..., Convolution], given: Sequence[Any], precision: str | None
) -> Any:
    x, w, *bias = operands = as_operands(given)
    step = _Step(which, describe(x.shape, w.shape), precision)
    dtypes = [as_dtype(y.dtype) for y in operands]
    check_operands(dtypes, bias[0].shape if bias else None, step.shape[1])
    return step(x, w, *bias) if x.ndim == w.ndim else step(x[None], w, *bias)[0]


def _run(*operands: Any, step: _Step) -> Any:
    first, second, bias = (*map(jnp.asarray, operands), None)[:3]
    return run_pass(step.which, step.convolution, first, second, bias, step.precision, False)


def _described(layouts: list[Layout], step: _Step) -> tuple[Workload, Layouts, Policy]:
    bound = bind_pass(step.which, lambda *_: step.convolution, step.precision, False, layouts)
    return bound.workload, bound.seen, bound.policy


def _along_channels(bias: Any, step: _Step) -> Any:
    return bias[(..., *[None] * (len(step.shape) - 2))]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, step: _Step) -> Any:
    (first, second, *_), terms = primals, []
    for at, tangent in enumerate(tangents):
        if type(tangent) is ad.Zero:
            continue
        if at == 2:
            terms.append(jnp.broadcast_to(_along_channels(tangent, step), step.shape))
        else:
            terms.append(step(first, tangent) if at else step(tangent, second))
    return step(*primals), reduce(add, terms)


def _transposed(cotangent: Any, *operands: Any, step: _Step) -> list[Any]:
    """Each tensor's gradient is the pass that writes that tensor."""
    named = dict(zip(step.which.tensors, (*operands, ad.instantiate_zeros(cotangent)), strict=True))
    wanted = next(name for name, x in named.items() if ad.is_undefined_primal(x))
    which = next(x for x in Pass if x.tensors[-1] == wanted)
    gradient = step._replace(which=which)(*map(named.get, which.tensors[:2]))
    return [gradient if name == wanted else None for name in step.which.tensors[:2]]


def _mapped(operands: Sequence[Any], axes: Sequence[Any], *, step: _Step) -> tuple[Any, int]:
    count = next(x.shape[at] for x, at in zip(operands, axes, strict=True) if at is not None)
    first, second, *bias = (
        x if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(operands, axes, strict=True)
    )
    if not count:
        return jnp.zeros((0, *step.shape), first.dtype), 0
    if axes[0] is axes[1] is None:
        result = step(first, second)[None]
    else:
        result = _as_one(step, (first, second), axes[:2], count)
    if bias:
        result += _along_channels(bias[0].reshape(-1, 1, step.shape[1]), step)
    return result, 0


def _as_one(step: _Step, operands: Sequence[Any], axes: Sequence[Any], count: int) -> Any:
    index, own = joined_index(step.which, axes), step.convolution
    grown = {
        "n": ["batch"],
        "m": ["filters"],
        "c": ["channels"],
        "g": ["filters", "channels", "groups"],
    }
    whole = replace(own, **{name: getattr(own, name) * count for name in grown[index]})

    def grouped(name: str) -> tuple[int, Shape]:
        (at, groups), shape = Folding.of(name, index, own.groups), own.shape(name)
        return at, (*shape[:at], groups, shape[at] // groups, *shape[at + 1 :])

    folded = []
    for name, x, axis in zip(step.which.tensors, operands, axes, strict=False):
        at, shape = grouped(name)
        if axis is not None:
            x = jnp.moveaxis(x.reshape(count, *shape), 0, at + 1).reshape(whole.shape(name))
        folded.append(x)
    at, shape = grouped(step.which.tensors[-1])
    result = step._replace(convolution=whole)(*folded).reshape(
        *shape[: at + 1], count, *shape[at + 1 :]
    )
    return jnp.moveaxis(result, at + 1, 0).reshape(count, *step.shape)


_convolve.def_impl(_run)
_convolve.def_abstract_eval(lambda first, *_, step: result_type(first, step.shape, first.dtype))
lower_on_cpus(_convolve, _described)
ad.primitive_jvps[_convolve] = _jvp
ad.primitive_transposes[_convolve] = _transposed
batching.primitive_batchers[_convolve] = _mapped
