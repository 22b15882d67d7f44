"""Routes `pyscf.lib.einsum` through einsmith.

Dozens of PySCF's modules bind `lib.einsum` as they load, so replacing that name would miss them.
The function looks up its pytblis backend on every call, however, and this module takes that place.
"""

from types import SimpleNamespace
from typing import Any

import einsmith

__all__ = ["install", "uninstall"]

_HINTS = ("_contract", "DEBUG")  # These are for PySCF's own implementation.
_replaced: dict[str, Any] = {}


def _einsum(subscripts: str, *operands: Any, **options: Any) -> Any:
    if options.keys() <= {"optimize"}:
        return einsmith.einsum(subscripts, *operands, **options)
    for hint in _HINTS:
        options.pop(hint, None)
    if options.get("out") is None:
        options.pop("beta", None)  # PySCF ignores it then
    return einsmith.contract(subscripts, *operands, **options)


def install() -> None:
    """From now on PySCF contracts through einsmith, in modules that are already loaded too."""
    from pyscf.lib import numpy_helper

    if not hasattr(numpy_helper, "EINSUM_BACKEND"):
        raise RuntimeError("this PySCF has no einsum backend to replace; version 2.15 has one")
    ours = {
        "pytblis": SimpleNamespace(einsum=_einsum, contract=_einsum),
        "EINSUM_BACKEND": "pytblis",
    }
    for name, value in ours.items():
        _replaced.setdefault(name, getattr(numpy_helper, name, None))
        setattr(numpy_helper, name, value)


def uninstall() -> None:
    """Gives PySCF back the backend that it had."""
    from pyscf.lib import numpy_helper

    while _replaced:
        setattr(numpy_helper, *_replaced.popitem())
