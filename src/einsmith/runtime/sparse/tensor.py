"""`BlockSparse`: a tensor that stores only some of its blocks."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from numbers import Number
from typing import Any

import numpy as np

from einsmith.frontends.subscripts import MAX_RANK
from einsmith.ir.blocks import BlockLayout, BlockSizes
from einsmith.ir.dtypes import Array, DType, as_dtype, common_type, convert, name_of
from einsmith.ir.layouts import Layout, Shape
from einsmith.runtime import arrays
from einsmith.runtime.memory import check_fits

Key = tuple[int, ...]


class BlockSparse:
    """A tensor whose axes are cut into blocks. The blocks that it lacks are zero.

    `sizes` has, for each axis, the extents of its blocks. A key of `blocks` has a block's number
    along each axis. The blocks are copied, end to end in the order of their keys, into `data`.
    """

    __slots__ = ("_data", "_layout")
    __array_priority__ = 1  # Otherwise a NumPy scalar on the left would make the tensor dense.

    def __init__(
        self, blocks: Mapping[Any, Any], sizes: Sequence[Sequence[int]], *, dtype: Any = None
    ) -> None:
        cuts = _checked_sizes(sizes)
        if not isinstance(blocks, Mapping):
            raise TypeError(f"blocks must map keys to arrays, not be {type(blocks).__name__}")
        given = {_checked_key(key, cuts): block for key, block in blocks.items()}
        if len(given) < len(blocks):
            raise ValueError("two keys of blocks name the same block")
        every = {key: _checked_block(key, given[key], cuts) for key in sorted(given)}
        types = [x.dtype for x in every.values()] if dtype is None else [as_dtype(dtype)]
        own = common_type(list(set(types))) if types else np.dtype(float)
        held = {key: convert(block, own) for key, block in every.items() if block.size}
        keys = np.array(list(held), np.int64).reshape(len(held), len(cuts))
        self._layout = BlockLayout.packed(cuts, keys)
        self._data = np.concatenate([np.empty(0, own), *held.values()], axis=None)

    @classmethod
    def _of(cls, layout: BlockLayout, data: Array) -> "BlockSparse":
        tensor = object.__new__(cls)
        tensor._layout, tensor._data = layout, data
        return tensor

    @property
    def sizes(self) -> list[list[int]]:
        return list(map(list, self._layout.sizes))

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self._layout.sizes)

    @property
    def dtype(self) -> DType:
        return self._data.dtype

    @property
    def data(self) -> Array:
        """All the stored elements, as one vector."""
        return self._data

    @property
    def blocks(self) -> Mapping[Key, Array]:
        """The stored blocks by their keys, as views of `data`."""
        return _BlockViews(self._layout, self._data)

    def with_data(self, data: Any) -> "BlockSparse":
        """Returns a tensor with the same blocks, whose elements are those of that vector."""
        vector = arrays.adopt(arrays.resolved(data), "data").array
        if vector.shape != self._data.shape:
            raise ValueError(f"data must have shape {self._data.shape}, not {vector.shape}")
        return self._of(self._layout, np.ascontiguousarray(vector))

    def conj(self) -> "BlockSparse":
        return self._of(self._layout, np.conjugate(self._data))

    def __mul__(self, scale: Any) -> "BlockSparse":
        return self.with_data(self._data * scale) if isinstance(scale, Number) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, scale: Any) -> "BlockSparse":
        return self.with_data(self._data / scale) if isinstance(scale, Number) else NotImplemented

    def to_dense(self) -> Array:
        check_fits(Layout.contiguous(self.shape, self.dtype), "the dense tensor")
        dense = np.zeros(self.shape, self.dtype)
        ends = [(0, *accumulate(sizes)) for sizes in self._layout.sizes]
        for key, block in self.blocks.items():
            dense[tuple([slice(*x[at : at + 2]) for x, at in zip(ends, key, strict=True)])] = block
        return dense

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a BlockSparse has no dense array to share")
        return np.asarray(self.to_dense(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds only the public arguments, so that later releases can read it."""
        return _restored, (dict(self.blocks), self.sizes, self.dtype)

    def __repr__(self) -> str:
        blocks = f"{len(self._layout):,} of {prod(map(len, self._layout.sizes)):,} blocks"
        return f"<einsmith.BlockSparse {self.shape} {name_of(self.dtype)}, {blocks}>"


def _restored(blocks: Mapping[Key, Array], sizes: BlockSizes, dtype: DType) -> BlockSparse:
    return BlockSparse(blocks, sizes, dtype=dtype)


class _BlockViews(Mapping[Key, Array]):
    """A view is made only when it is asked for. A stored block may be assigned to."""

    def __init__(self, layout: BlockLayout, data: Array) -> None:
        self._layout, self._data = layout, data

    def __getitem__(self, key: Key) -> Array:
        offset, shape = self._layout.places[key if isinstance(key, tuple) else (key,)]
        return self._data[offset : offset + prod(shape)].reshape(shape)

    def __setitem__(self, key: Key, block: Any) -> None:
        if key not in self:
            raise KeyError(f"block {key} is not stored; make a new BlockSparse to add it")
        np.copyto(self[key], block)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._layout.places)

    def __len__(self) -> int:
        return len(self._layout)

    def __repr__(self) -> str:
        return repr(dict(self))


def _checked_sizes(sizes: Any) -> BlockSizes:
    try:
        cuts = tuple([tuple(map(operator.index, axis)) for axis in sizes])
    except TypeError:
        raise TypeError(
            f"sizes must have a list of integers for each axis, not be {sizes!r:.80}"
        ) from None
    if len(cuts) > MAX_RANK:
        raise ValueError(f"sizes has more than {MAX_RANK} axes, which is the limit")
    for axis, own in enumerate(cuts):
        if min(own, default=0) < 0 or sum(own) >> 62:
            raise ValueError(f"axis {axis} cannot have blocks of sizes {list(own)!r:.80}")
    return cuts


def _checked_key(given: Any, sizes: BlockSizes) -> Key:
    try:
        key = tuple(map(operator.index, given if isinstance(given, tuple) else [given]))
    except TypeError:
        raise TypeError(f"a block's key must be a tuple of integers, not {given!r:.80}") from None
    if len(key) != len(sizes):
        raise ValueError(f"key {key} must have a number for each of the {len(sizes)} axes")
    for axis, (at, own) in enumerate(zip(key, sizes, strict=True)):
        if not 0 <= at < len(own):
            raise ValueError(
                f"key {key} is out of range on axis {axis}, whose {len(own)} blocks count from 0"
            )
    return key


def _checked_block(key: Key, given: Any, sizes: BlockSizes) -> Array:
    block = arrays.adopt(arrays.resolved(given), f"block {key}").array
    shape = tuple(map(operator.getitem, sizes, key))
    if block.shape != shape:
        message = f"block {key} has shape {block.shape}, but sizes gives it {shape}"
        wrong = [at for at, x in enumerate(shape) if block.shape[at : at + 1] != (x,)]
        raise ValueError(message + (f": they differ on axis {wrong[0]}" if wrong else ""))
    return block
