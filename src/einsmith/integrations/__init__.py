"""Hooks that route other libraries' contractions through einsmith."""

from einsmith.integrations import pyscf

__all__ = ["pyscf"]
