"""What the operators share: their library, and how their rules reach PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from einsmith.pytorch import is_compiling, untraced
from einsmith.runtime.tensors import address_of
from einsmith.runtime.torch_state import PLAIN_TYPES, torch_state

_state = torch_state()
_library = torch.library.Library("einsmith", "DEF")

PrecisionArgument = bool | str  # It is an operator's last: whether TF32 is allowed, or a name.


def register(name: str, schema: str, rules: Any) -> Callable[..., Any]:
    """`rules` has `run`, `fake`, `mapped`, `flops`, and an `autograd.Function`'s methods.

    An operator's own derivative serves neither `torch.func` nor forward mode, so what is returned
    calls it through a `Function`. A recorded graph holds the bare operator, with the same rules.
    The dispatcher costs more than a small call, so it is left out where it would add nothing.
    """
    run, backward = _kept_from_dynamo(rules.run), _kept_from_dynamo(rules.backward)
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet = getattr(torch.ops.einsmith, name)
    operator = bare = packet.default
    own = rules
    if schema.endswith("Tensor[]"):
        own, operator = _ListRules(rules), partial(_with_list, bare)
    _library.impl(name, _kept_from_dynamo(torch.no_grad()(own.run)), "CompositeExplicitAutograd")
    torch.library.register_fake(bare, own.fake, lib=_library)
    torch.library.register_vmap(bare, partial(own.mapped, operator), lib=_library)
    torch.library.register_autograd(
        bare, _kept_from_dynamo(own.backward), setup_context=own.setup_context, lib=_library
    )

    def count_flops(*arguments: Any, out_val: Any = None) -> Any:
        return own.flops(*arguments)

    register_flop_formula(packet, get_raw=True)(count_flops)

    def run_and_save(ctx: Any, *arguments: Any) -> Any:
        rules.setup_context(ctx, arguments, None)
        return run(*arguments)

    direct = _function(name, forward=run_and_save, backward=backward, jvp=rules.jvp)
    dispatched = _function(
        name,
        forward=lambda *arguments: operator(*arguments),
        setup_context=rules.setup_context,
        backward=backward,
        jvp=rules.jvp,
        vmap=lambda *arguments: rules.mapped(call, *arguments),
    )

    def call(*arguments: Any) -> Any:
        if _needs_dispatcher(arguments):
            for formulas in _state.flop_formulas_in_use():  # it may be older than the operator
                formulas.setdefault(packet, count_flops)
            return (operator if _is_functionalized() else dispatched)(*arguments)
        if torch.is_grad_enabled() or _state.is_in_forward_mode():
            return direct(*arguments)
        return run(*arguments)

    return call


def register_by_precision(name: str, parameters: str, rules: Any) -> Callable[..., Any]:
    """Saved programs fix the first operator's schema, whose flag cannot carry other precisions."""
    with_flag = register(name, f"({parameters}, bool tf32) -> Tensor", rules)
    with_name = register(f"{name}_in", f"({parameters}, str precision) -> Tensor", rules)
    return lambda *given: (with_name if type(given[-1]) is str else with_flag)(*given)


def as_argument(precision: str | None) -> PrecisionArgument:
    return precision == "tf32" or precision or False


def precision_in(argument: PrecisionArgument) -> str | None:
    return "tf32" if argument is True else argument or None


class _ListRules:
    """The rules of an operator whose last argument and whose result are lists of tensors.

    A `Function` sees no tensor in a list, so the rules that it wraps take them one by one.
    """

    def __init__(self, rules: Any) -> None:
        self._rules = rules

    def run(self, *arguments: Any) -> list[Any]:
        return list(self._rules.run(*_spread(arguments)))

    def fake(self, *arguments: Any) -> list[Any]:
        return list(self._rules.fake(*_spread(arguments)))

    def flops(self, *arguments: Any) -> Any:
        return self._rules.flops(*_spread(arguments))

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        self._rules.setup_context(ctx, _spread(inputs), output)

    def backward(self, ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
        """PyTorch takes any empty list for one of tensors, and wants an empty list back."""
        others: list[Any] = [[] if x == [] else None for x in ctx.needs_input_grad[:-1]]
        return *others, list(self._rules.backward(ctx, *gradients)[len(others) :])

    def mapped(self, call: Any, info: Any, axes: Any, *arguments: Any) -> tuple[Any, Any]:
        results, places = self._rules.mapped(call, info, _spread(axes), *_spread(arguments))
        return list(results), list(places)


def _spread(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return *arguments[:-1], *arguments[-1]


def _with_list(operator: Any, *arguments: Any) -> tuple[Any, ...]:
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    return tuple(operator(*arguments[: -len(tensors)], tensors))


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(name.title(), (torch.autograd.Function,), members)
    return function.apply


def _needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether something watches operators, or a tensor's values are not simply in its memory."""
    if _state.is_transforming() or _state.is_profiling():
        return True
    for x in arguments:
        if isinstance(x, torch.Tensor) and not (type(x) in PLAIN_TYPES and address_of(x)):
            return True
    return False


def _is_functionalized() -> bool:
    """That transform takes no `Function`, and the bare operator would drop a tangent."""
    transforms = _state.transforms()
    if "Functionalize" not in transforms:
        return False
    if not transforms.isdisjoint(("Grad", "Jvp")) or _state.is_in_forward_mode():
        raise TypeError(
            "under torch.func.functionalize, einsmith's gradients come only from backward(), "
            "not from torch.func or forward mode"
        )
    return True


def _kept_from_dynamo(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo reads whatever Python runs under a compiled function, such as its `backward()`.

    `torch.compiler.disable` would do, but it imports Dynamo, which takes seconds.
    """
    return lambda *arguments: untraced(rule, *arguments) if is_compiling() else rule(*arguments)


def check_one_device(*tensors: Any) -> None:
    """One tensor on the meta device is enough to choose the fake kernel, which computes nothing."""
    first, *others = (x.device for x in tensors if x is not None)
    for other in others:
        if other != first:
            raise TypeError(f"the tensors are on {first} and on {other}; move them to one device")


def save_factors(ctx: Any, first: Any, second: Any) -> None:
    """A factor is kept for the backward pass only if its partner needs a gradient."""
    ctx.set_materialize_grads(False)
    ctx.save_for_forward(first, second)
    ctx.save_for_backward(
        first if second is not None and second.requires_grad else None,
        second if first.requires_grad else None,
    )


@contextmanager
def primals(ctx: Any) -> Iterator[Sequence[Any]]:
    """The saved tensors without their tangents, for a `jvp` to work with.

    PyTorch turns forward mode off inside `jvp`, which would lose an outer `jvp`'s tangents.
    """
    with _state.forward_mode_enabled():
        yield [x if x is None else forward_ad.unpack_dual(x, level=0)[0] for x in ctx.saved_tensors]


@contextmanager
def product_rule(ctx: Any, first_tangent: Any, second_tangent: Any) -> Iterator[Sequence[Any]]:
    """The pairs of factors whose products add up to the result's tangent."""
    with primals(ctx) as (first, second):
        pairs = [(first_tangent, second)] * (first_tangent is not None)
        yield pairs + [(first, second_tangent)] * (second_tangent is not None)
