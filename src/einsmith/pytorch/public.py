"""The public functions by name, since a graph of Dynamo's can hold a name but not a function."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def traceable(function: F) -> F:
    FUNCTIONS[function.__name__] = function
    return function
