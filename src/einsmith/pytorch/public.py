"""Public functions and kernels by name, since a graph of Dynamo's can hold only a name."""

import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
KERNELS: WeakValueDictionary[str, Callable[..., Any]] = WeakValueDictionary()


def traceable(function: F) -> F:
    FUNCTIONS[function.__name__] = function
    return function


def name_for(kernel: Callable[..., Any]) -> str:
    """Returns a name that no other kernel has had, in this process or in a cached graph."""
    KERNELS[name := f"kernel {os.urandom(16).hex()}"] = kernel
    return name
