"""How the blocks of a block-sparse tensor lie in memory."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Layout, Shape

BlockSizes: TypeAlias = tuple[tuple[int, ...], ...]  # Each axis has the extents of its blocks.


class BlockLayout:
    """Each block has a row of `keys`, with its place along each axis, and a row of `table`.

    The table has a block's offset, then its extents and then its strides, all in elements.
    """

    def __init__(self, sizes: BlockSizes, keys: Array, table: Array, elements: int) -> None:
        self.sizes, self.keys, self.table = sizes, keys, table
        self.elements = elements  # The memory has so many.

    @staticmethod
    def packed(sizes: BlockSizes, keys: Array) -> "BlockLayout":
        """Lays C-contiguous blocks end to end, in the order of their keys."""
        extents, rank = _look_up(sizes, keys), len(sizes)
        table = np.ones((len(keys), 2 + 2 * rank), np.int64)
        table[:, 1 : 1 + rank] = extents
        table[:, 2 * rank : rank : -1] = extents[:, ::-1].cumprod(1)
        counts = table[:, 1 + rank]
        table[:, 0] = counts.cumsum() - counts
        return BlockLayout(sizes, keys, np.delete(table, 1 + rank, 1), int(counts.sum()))

    @staticmethod
    def within(dense: Layout, sizes: BlockSizes, keys: Array) -> "BlockLayout":
        """Returns those blocks of a dense array, whose strides must be whole elements."""
        strides, rank = [stride // dense.dtype.itemsize for stride in dense.strides], len(sizes)
        starts = _look_up([(0, *accumulate(x)) for x in sizes], keys)
        table = np.empty((len(keys), 1 + 2 * rank), np.int64)
        table[:, 0] = starts @ np.array(strides, np.int64)
        table[:, 1 : 1 + rank], table[:, 1 + rank :] = _look_up(sizes, keys), strides
        return BlockLayout(sizes, keys, table, dense.bytes // dense.dtype.itemsize)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def offsets(self) -> Array:
        return self.table[:, 0]

    @property
    def extents(self) -> Array:
        return self.table[:, 1 : 1 + len(self.sizes)]

    @property
    def strides(self) -> Array:
        return self.table[:, 1 + len(self.sizes) :]

    @cached_property
    def shape(self) -> Shape:
        return tuple(map(sum, self.sizes))

    @cached_property
    def fingerprint(self) -> bytes:
        """It is equal for packed layouts that are alike. Python hashes it only once."""
        sizes = [size for axis in self.sizes for size in (len(axis), *axis)]
        return np.array([len(self.sizes), len(self), *sizes]).tobytes() + self.keys.tobytes()

    @cached_property
    def places(self) -> dict[tuple[int, ...], tuple[int, Shape]]:
        """Returns each block's offset and shape, by its key."""
        places = zip(self.offsets.tolist(), map(tuple, self.extents.tolist()), strict=True)
        return dict(zip(map(tuple, self.keys.tolist()), places, strict=True))


def _look_up(lists: Sequence[Sequence[int]], keys: Array) -> Array:
    """Each column of `keys` picks from its own list."""
    *firsts, _ = (0, *accumulate(map(len, lists)))
    joined = np.array([value for each in lists for value in each], np.int64)
    return np.asarray(joined[keys + np.array(firsts, np.int64)])
