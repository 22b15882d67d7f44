"""cotengra's own `einsum` and `tensordot`, which it and quimb use on NumPy's arrays."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from einsmith.integrations.switch.contractions import HostContraction, HostTensordot, parsed


def _check(backend: Any) -> None:
    if backend not in (None, "numpy"):
        raise ValueError("another library is to do the work")


class _Einsum(HostContraction):
    name = "cotengra.einsum"

    def read(self, eq: str, a: Any, b: Any, *, backend: Any = None) -> Any:
        _check(backend)
        return eq, (a, b), eq

    def subscripts(self, details: Any, arrays: Sequence[Any]) -> Any:
        return parsed((details, *arrays))

    def in_miniature(self, details: Any, arrays: Sequence[Any], corners: Sequence[Any]) -> Any:
        return self.host(details, *corners)


class _Tensordot(HostTensordot):
    name = "cotengra.tensordot"

    def read(self, a: Any, b: Any, axes: Any = 2, *, backend: Any = None) -> Any:
        _check(backend)
        return super().read(a, b, axes)


def hook(module: Any, undo: ExitStack) -> None:
    _Einsum.put_before(getattr(module, "einsum", None), undo)
    _Tensordot.put_before(getattr(module, "tensordot", None), undo)
