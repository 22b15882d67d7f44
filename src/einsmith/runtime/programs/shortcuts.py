"""Repeated calls of a workload on plain arrays, without the checks that their layouts settle."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

from numpy import ndarray

from einsmith.ir.dtypes import Array
from einsmith.runtime import native, plan_cache, recording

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


def remember(
    key: Hashable,
    given: Sequence[Array],
    names: Sequence[str],
    allocate: Callable[[], tuple[Array, int]],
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

    if (whole := _key_of(key, given)) and not recording.listeners:
        plan_cache.remember(whole, shortcut, 0)  # its tables are counted under an older entry
        plan_cache.offer_shortcut(whole, shortcut)
