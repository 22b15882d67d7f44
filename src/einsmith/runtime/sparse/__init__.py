"""Contracts block-sparse tensors: our own, and symmray's.

The other modules here are not imported until the caller has such a tensor.
"""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

# Each kind has the module and the name of its class, and the module here that contracts it.
_KINDS = (
    ("symmray.common", "SymmrayCommon", f"{__name__}.symmray"),
    (f"{__name__}.tensor", "BlockSparse", f"{__name__}.contractions"),
)

_imported = cache(import_module)


def handler_of(given: Sequence[Any]) -> Any:
    """Returns a module with `contract` and `prepared`, or None if no array is block-sparse."""
    for home, name, handler in _KINDS:
        if home in sys.modules and (kind := getattr(sys.modules[home], name, None)):
            for x in given:
                if isinstance(x, kind):
                    return _imported(handler)
    return None
