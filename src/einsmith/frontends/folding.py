"""Runs many convolutions as one, as `vmap` asks: the mapped axis joins an index that is there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from einsmith.frontends.convolution import Pass

# Each tensor's first two axes, with the groups split off: batch, groups, filters and channels.
_INDICES = {"x": ("n", "gc"), "w": ("gm", "c"), "y": ("n", "gm")}


def joined_index(which: Pass, axes: Sequence[int | None]) -> str:
    """Returns the index that the same tensors have as the mapped axis. None is an unmapped one."""
    *reads, written = which.tensors
    owners = {name for name, axis in zip(reads, axes, strict=True) if axis is not None}
    return {"xy": "n", "wy": "m", "wx": "c", "wxy": "g"}["".join(sorted({*owners, written}))]


class Folding(NamedTuple):
    """The mapped axis goes into this axis of a tensor, just inside so many groups."""

    axis: int
    groups: Any

    @staticmethod
    def of(tensor: str, index: str, groups: Any) -> "Folding":
        axis = int(index in _INDICES[tensor][1])
        return Folding(axis, groups if _INDICES[tensor][axis] == "g" + index else 1)
