"""Routes PySCF's `lib.einsum`, its matrix products and its (T) corrections through einsmith.

Dozens of PySCF's modules bind `lib.einsum` as they load, so replacing that name would miss them.
The function looks up its pytblis backend on every call, however, and this module takes that place.
"""

from contextlib import ExitStack
from importlib import import_module
from typing import Any

__all__ = ["install", "uninstall"]

_users: set[str] = set()  # `install` and `accelerate` come and go in any order.
_undo = ExitStack()


def _add_user(user: str) -> None:
    from einsmith.integrations.switch import for_pyscf

    if not _users:
        for_pyscf.hook(import_module("pyscf.lib"), _undo)
    _users.add(user)


def _remove_user(user: str) -> None:
    _users.discard(user)
    if not _users:
        _undo.close()


def install() -> None:
    """From now on PySCF contracts through einsmith, in modules that are already loaded too."""
    if not hasattr(import_module("pyscf.lib.numpy_helper"), "EINSUM_BACKEND"):
        raise RuntimeError("this PySCF has no einsum backend to replace; version 2.15 has one")
    _add_user("install")


def uninstall() -> None:
    """Gives PySCF back its own functions, unless `accelerate` still has them."""
    _remove_user("install")


def hook(lib: Any, undo: ExitStack) -> None:
    """This is how `accelerate` installs."""
    if hasattr(lib.numpy_helper, "EINSUM_BACKEND"):
        _add_user("accelerate")
        undo.callback(_remove_user, "accelerate")
