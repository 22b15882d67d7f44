"""PyTorch's `einsum`, `tensordot`, convolutions and the layers between them.

A `TorchFunctionMode` would add microseconds to every operator and attribute, see only one thread,
and turn off the fused path of PyTorch's transformer layers. These hooks touch no other call.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, compress
from operator import methodcaller
from typing import Any

import torch

from einsmith.integrations.switch import convolutions, dispatcher, layers
from einsmith.integrations.switch.contractions import (
    HostContraction,
    HostTensordot,
    parsed,
    places_of_operands,
    text_of,
    with_operands,
)
from einsmith.integrations.switch.heap import keep_freed_memory
from einsmith.integrations.switch.hooks import put_before
from einsmith.integrations.switch.ledger import Verdict, count
from einsmith.runtime.threads import follow_host
from einsmith.runtime.torch_state import PLAIN_TYPES, torch_state

_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def _are_saved(tensors: Sequence[Any]) -> list[bool]:
    """Returns whether each tensor is kept for the gradient of another."""
    wanted = torch.is_grad_enabled() and sum(x.requires_grad for x in tensors)
    return [wanted > x.requires_grad for x in tensors]


class _OnTensors(HostContraction):
    method = "THREADED_MATRICES"
    array_types, size_of = PLAIN_TYPES, methodcaller("numel")

    @classmethod
    def put_before(cls, function: Any, undo: ExitStack) -> None:
        put_before(function, lambda host: cls(host).hook, undo)

    def hook(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return None
        if torch_state().is_transforming():
            return count(self.name, Verdict.WATCHED)
        size = 1
        for x in arguments:
            if type(x) in PLAIN_TYPES:
                size *= x.numel()
        if 1 < size < self.small_size:
            self.small.calls += 1
            return None
        return self.by_size(size, arguments, options)

    def traits(self, arrays: Sequence[Any]) -> list[Any] | None:
        traits: list[Any] = []
        for x in arrays:
            if type(x) not in PLAIN_TYPES or not dispatcher.is_dense_on_cpu(x):
                return None
            traits += (x.shape, x.stride(), x.dtype)
        traits += _are_saved(arrays)
        is_seen = torch_state().has_autocast() or torch.overrides.has_torch_function(arrays)
        return None if is_seen else traits

    def strides(self, array: Any) -> Any:
        return array.stride()

    def common_type(self, arrays: Sequence[Any]) -> Any:
        from einsmith.ir.dtypes import as_dtype

        dtype, *others = {x.dtype for x in arrays}
        return as_dtype(dtype) if dtype in _TYPES and not others else None

    def copied_bytes(self, arrays: Sequence[Any]) -> int:
        return sum(x.nbytes for x in compress(arrays, _are_saved(arrays)))

    def follow_threads(self) -> None:
        follow_host(torch.get_num_threads())

    def objection(self, options: dict[str, Any]) -> Verdict:
        # A checkpoint runs a call twice, and both runs must save the same tensors.
        if torch.is_grad_enabled() and torch_state().may_have_saving_hooks():
            return Verdict.WATCHED
        self.follow_threads()
        return Verdict.TAKEN

    def runner(
        self, details: Any, arrays: Sequence[Any], equation: Any, axes: list[int], model: Any
    ) -> Callable[..., Any]:
        from opt_einsum import get_symbol

        from einsmith.api.contractions import einsum

        letters = {label: get_symbol(at) for at, label in enumerate(equation.sizes)}
        every = (*equation.inputs, [equation.output[axis] for axis in axes])
        *inputs, output = ("".join(letters[x] for x in labels) for labels in every)
        text, back = f"{','.join(inputs)}->{output}", [axes.index(x) for x in range(len(axes))]
        are_saved = _are_saved(arrays)

        def run(arrays: Sequence[Any], out: Any) -> Any:
            # PyTorch saves its transposed copies, so a program may go on to change the operands.
            operands = [x.clone() if y else x for x, y in zip(arrays, are_saved, strict=True)]
            result = einsum(text, *operands)
            return result if back == sorted(back) else result.permute(back)

        return run


class _Einsum(_OnTensors):
    name = "torch.einsum"

    def read(self, *arguments: Any) -> Any:
        if isinstance(arguments[0], bytes):
            raise TypeError("PyTorch has its own meaning for bytes")
        return text_of(arguments), arguments[places_of_operands(arguments)], arguments

    def hook(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Given a list of operands, PyTorch calls itself again with them spread out."""
        is_listed = len(arguments) == 2 and type(arguments[0]) is str
        if is_listed and isinstance(arguments[1], list | tuple):
            return None
        return super().hook(arguments, options)

    def subscripts(self, details: Any, arrays: Sequence[Any]) -> Any:
        return parsed(details)

    def in_miniature(self, details: Any, arrays: Sequence[Any], corners: Sequence[Any]) -> Any:
        corners = [x.detach() for x in corners]
        model, search = self.host(*with_operands(details, corners)), torch.backends.opt_einsum
        if len(arrays) < 3 or not (search.enabled and search.is_available()):
            return model
        if not isinstance(text := details[0], str):
            raise ValueError("the order of multiplication is known only for subscripts in letters")
        path = search.get_opt_einsum().contract_path(text, *arrays, optimize=search.strategy)[0]
        return torch.ops.aten.einsum(text, corners, path=list(chain.from_iterable(path)))


class _Tensordot(_OnTensors, HostTensordot):
    name = "torch.tensordot"

    def read(self, a: Any, b: Any, dims: Any = 2) -> Any:
        if type(dims) is not int and not all(isinstance(x, list | tuple) for x in dims):
            raise TypeError("PyTorch refuses a lone axis")
        return super().read(a, b, dims)


def hook(module: Any, undo: ExitStack) -> None:
    try:
        torch_state()
    except RuntimeError:  # This PyTorch is too old, so it keeps all its calls.
        return
    _Einsum.put_before(torch.functional.einsum, undo)
    _Tensordot.put_before(torch.functional.tensordot, undo)
    dispatcher.register((*convolutions.KERNELS, *layers.POOLING), undo)
    dispatcher.once_training(partial(dispatcher.register, layers.BATCH_NORM), undo)
    dispatcher.once_training(keep_freed_memory, undo)
    undo.callback(follow_host)
