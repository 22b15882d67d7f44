"""What the two operators share: their library, and how their rules reach PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from einsmith.pytorch import is_compiling, untraced

_library = torch.library.Library("einsmith", "DEF")


def register(name: str, schema: str, rules: Any) -> Callable[..., Any]:
    """`rules` has `run`, `fake`, `mapped`, and an `autograd.Function`'s methods for derivatives.

    An operator's own derivative serves neither `torch.func` nor forward mode, so what is returned
    calls it through a `Function`. A recorded graph holds the bare operator, with the same rules.
    """
    run, backward = _kept_from_dynamo(torch.no_grad()(rules.run)), _kept_from_dynamo(rules.backward)
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.einsmith, name).default
    torch.library.register_fake(operator, rules.fake, lib=_library)
    torch.library.register_vmap(operator, partial(rules.mapped, operator), lib=_library)
    torch.library.register_autograd(
        operator, backward, setup_context=rules.setup_context, lib=_library
    )
    methods = {
        "forward": lambda *arguments: operator(*arguments),
        "setup_context": rules.setup_context,
        "backward": backward,
        "jvp": rules.jvp,
        "vmap": lambda *arguments: rules.mapped(apply, *arguments),
    }
    members = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(name.title(), (torch.autograd.Function,), members)
    apply: Callable[..., Any] = function.apply
    return apply


def _kept_from_dynamo(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo reads whatever Python runs under a compiled function, such as its `backward()`.

    `torch.compiler.disable` would do, but it imports Dynamo, which takes seconds.
    """
    return lambda *arguments: untraced(rule, *arguments) if is_compiling() else rule(*arguments)


def save_factors(ctx: Any, first: Any, second: Any) -> None:
    """A factor is kept for the backward pass only if its partner needs a gradient."""
    ctx.set_materialize_grads(False)
    ctx.save_for_forward(first, second)
    ctx.save_for_backward(
        first if second is not None and second.requires_grad else None,
        second if first.requires_grad else None,
    )


@contextmanager
def saved_primals(ctx: Any) -> Iterator[Sequence[Any]]:
    """PyTorch turns forward mode off inside `jvp`, which would lose an outer `jvp`'s tangents."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [x if x is None else forward_ad.unpack_dual(x, level=0)[0] for x in ctx.saved_tensors]
