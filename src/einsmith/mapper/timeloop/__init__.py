"""Reads Timeloop's files and Accelergy's energies, and writes mappings for Timeloop."""

from collections.abc import Mapping
from typing import Any

from einsmith.frontends.documents import plain
from einsmith.mapper.timeloop.directives import CONSTRAINT_KEYS
from einsmith.mapper.timeloop.files import read_file
from einsmith.mapper.timeloop.hierarchy import LAYOUT_KEYS
from einsmith.mapper.timeloop.levels import read_timeloop_architecture
from einsmith.mapper.timeloop.mapping import read_timeloop_mapping

__all__ = [
    "has_architecture",
    "is_timeloop",
    "problem_only",
    "read_file",
    "read_timeloop_architecture",
    "read_timeloop_mapping",
]

_OWN_KEYS = (*CONSTRAINT_KEYS, "problem", "ert", "compound_components", "variables", "mapper")


def is_timeloop(document: Any) -> bool:
    """Tells whether this is any of the files over which a Timeloop design is spread."""
    top = {plain(key): x for key, x in document.items()} if isinstance(document, dict) else {}
    tree = top.get("architecture", top.get("arch"))
    return (
        (isinstance(tree, dict) and any(plain(key) in (*LAYOUT_KEYS, "version") for key in tree))
        or isinstance(top.get("mapping"), list)
        or any(key in top for key in (*_OWN_KEYS, "sparse_optimizations"))
    )


def has_architecture(document: Mapping[str, Any]) -> bool:
    return any(plain(key) in ("architecture", "arch") for key in document)


def problem_only(document: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a file says of its problem, without its design."""
    return {key: x for key, x in document.items() if plain(key) in ("problem", "variables")}
