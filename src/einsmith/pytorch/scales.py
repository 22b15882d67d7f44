"""`alpha` and `beta` whose values a trace does not know: symbols, or tensors of rank 0."""

from typing import Any

import torch

from einsmith.runtime.scales import Scales, make_scales


class _Unknown(Scales):
    @property
    def kinds(self) -> tuple[Any, ...]:
        return tuple([_kind(x) for x in self if not is_known_as(x, 0) and not is_known_as(x, 1)])


def _kind(scale: Any) -> type:
    if isinstance(scale, torch.Tensor):
        return complex if scale.is_complex() else float if scale.is_floating_point() else int
    return {torch.SymInt: int, torch.SymFloat: float}.get(type(scale), type(scale))


def _is_unknown(scale: Any) -> bool:
    if isinstance(scale, torch.Tensor):
        return scale.ndim == 0 and not scale.requires_grad
    return isinstance(scale, torch.SymInt | torch.SymFloat)


def traced_scales(alpha: Any, beta: Any) -> Scales:
    """`make_scales`, but what is unknown stays so."""
    given = (alpha, beta)
    checked = make_scales(*[2 if _is_unknown(x) else x for x in given])
    if not any(map(_is_unknown, given)):
        return checked
    return _Unknown(*[x if _is_unknown(x) else y for x, y in zip(given, checked, strict=True)])


def is_known_as(scale: Any, number: int) -> bool:
    return not _is_unknown(scale) and bool(scale == number)


def times_beta(out: Any, beta: Any) -> Any:
    """If `beta` turns out to be 0, a NaN in `out` must not spread."""
    if not _is_unknown(beta):
        return beta * out
    return torch.where(torch.ones_like(out) * beta == 0, 0, beta * out)
