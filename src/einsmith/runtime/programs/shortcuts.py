"""Repeated calls of a workload on plain arrays, without the checks that their layouts settle."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

from numpy import ndarray

from einsmith.ir.dtypes import Array
from einsmith.runtime import native, plan_cache, recording, tensors

Runner = Callable[[dict[str, int], dict[str, Any]], None]  # given addresses and arrays


def _key_of(key: Hashable, given: Iterable[Any]) -> tuple[Any, ...] | None:
    whole: tuple[Any, ...] = (key,)
    for x in given:
        if type(x) is not ndarray:
            return None
        whole += (x.shape, x.strides, x.dtype)
    return whole


def result_by_shortcut(key: Hashable, given: Collection[Any]) -> "Array | None":
    """None if no call like this one has been remembered."""
    shortcut = plan_cache.shortcuts.get(_key_of(key, given))
    return shortcut(given) if shortcut else None


def tensor_by_shortcut(key: Hashable, given: Collection[Any]) -> Any:
    """The same for tensors, which nothing of PyTorch's may be watching."""
    described = tensors.traits_of(given)
    shortcut = described and plan_cache.shortcuts.get((key, described[0]))
    return shortcut(given, described[1]) if described and shortcut else None


def remember(
    key: Hashable,
    given: Sequence[Any],
    names: Sequence[str],
    allocate: Callable[[], tuple[Any, int]],
    run: Runner,
) -> None:
    """`names` are those of the given arrays, and then of the one result."""
    *inputs, output = names
    address_of = native.address_of_data

    def shortcut(arrays: Collection[Array]) -> Array:
        named = dict(zip(inputs, arrays, strict=True))
        addresses = {name: address_of(x) for name, x in named.items()}
        named[output], addresses[output] = allocate()
        run(addresses, named)
        return named[output]

    def tensor_shortcut(operands: Collection[Any], starts: list[int]) -> Any:
        named = dict(zip(inputs, operands, strict=True))
        addresses = dict(zip(inputs, starts, strict=True))
        named[output], addresses[output] = allocate()
        run(addresses, named)
        return named[output]

    described = tensors.traits_of(given)
    whole = (key, described[0]) if described else _key_of(key, given)
    if whole and not recording.listeners:
        call = tensor_shortcut if described else shortcut
        plan_cache.remember(whole, call, 0)  # its tables are counted under an older entry
        plan_cache.offer_shortcut(whole, call)
