"""What cotengra and quimb ask of the backend "einsmith" beside contractions.

They strip exponents and gather slices through autoray, which looks these names up on the package.
einsmith has no arrays of its own, so each goes back to the library that the arrays belong to.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

_do = import_module("autoray").do


def abs(values: Any) -> Any:
    return _do("abs", values)


def max(values: Any) -> Any:
    return _do("max", values)


def log10(values: Any) -> Any:
    return _do("log10", values)


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return _do("stack", arrays, axis, like=arrays[0])


def array(values: Any) -> Any:
    """Converts to the backend's arrays, and all arrays are that already."""
    return values
