"""Write the tensor expression; get the fastest code for your hardware.

The names in `__all__`, `einsmith.shapes` and `einsmith.integrations.pyscf` are public, and so is
importing `einsmith.pytorch.operators`. Everything else is private.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from einsmith.runtime.threadpools import register_when_imported
from einsmith.version import __version__ as __version__

if TYPE_CHECKING:
    from einsmith.api.contractions import (
        contract,
        einsum,
        einsum_path,
        explain,
        tensordot,
        transpose,
    )
    from einsmith.api.convolutions import conv, conv_transpose
    from einsmith.api.kernel import Kernel, compile
    from einsmith.integrations.switch.block import accelerate
    from einsmith.mapper.api import map
    from einsmith.micro.model import QuantizedModel, quantize
    from einsmith.reports.profiling.report import profile
    from einsmith.runtime.sparse.tensor import BlockSparse
    from einsmith.runtime.threads import get_num_threads, set_num_threads


__all__ = [
    "BlockSparse",
    "Kernel",
    "QuantizedModel",
    "accelerate",
    "compile",
    "contract",
    "conv",
    "conv_transpose",
    "einsum",
    "einsum_path",
    "explain",
    "get_num_threads",
    "map",
    "profile",
    "quantize",
    "set_num_threads",
    "tensordot",
    "transpose",
]

_HOMES = {
    "api.contractions": ("contract", "einsum", "einsum_path", "explain", "tensordot", "transpose"),
    "api.convolutions": ("conv", "conv_transpose"),
    "api.kernel": ("Kernel", "compile"),
    "integrations.switch.block": ("accelerate",),
    "mapper.api": ("map",),
    "reports.profiling.report": ("profile",),
    "micro.model": ("QuantizedModel", "quantize"),
    "runtime.sparse.tensor": ("BlockSparse",),
    "runtime.threads": ("get_num_threads", "set_num_threads"),
}
_FOR_AUTORAY = ("abs", "array", "log10", "max", "stack")

if sys.platform == "win32":
    raise ImportError("einsmith needs a POSIX system. On Windows, install and run it inside WSL.")

register_when_imported(__version__)


def __getattr__(name: str) -> Any:
    """Imports each part on first use, so that a program pays only for the parts that it uses."""
    if name in ("integrations", "shapes"):
        return import_module(f"{__name__}.{name}")
    if name in _FOR_AUTORAY and "autoray" in sys.modules:
        return getattr(import_module(f"{__name__}.integrations.autoray"), name)
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "integrations", "shapes"]
