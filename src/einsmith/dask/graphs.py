"""Builds the task graph of one statement, which has one factor or two."""

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.utils import parse_bytes

from einsmith.dask import grids
from einsmith.dask.chains import Sharing, share_out
from einsmith.dask.grids import ChunkGrid, Chunks, count_blocks, largest_block
from einsmith.dask.tasks import Cut, Ending, Product, Reading, add_products, add_totals
from einsmith.frontends.subscripts import Subscripts
from einsmith.ir import Access
from einsmith.ir.dtypes import DType

MAX_PRODUCTS = 10_000_000

# A task fetches the whole chunk of each block. Where that is wasteful, Dask cuts the chunks first.
_MOST_BLOCKS_IN_A_CHUNK = 4
_SMALL_CHUNK_BYTES = 1 << 20

AxisIndices = tuple[str | None, ...]  # Each axis has an index, unless its extent is 1.
BlockRef = tuple[TaskRef, Cut]


def axes_of(access: Access) -> AxisIndices:
    return tuple(x.terms[0][0] if x.terms else None for x in access.subscripts)


def _named(axes: AxisIndices) -> tuple[str, ...]:
    return tuple(index for index in axes if index is not None)


class DaskFactor(NamedTuple):
    array: da.Array
    axes: AxisIndices
    reading: Reading

    @property
    def indices(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_named(self.axes)))

    @property
    def chunks(self) -> list[tuple[str, Chunks]]:
        return [(x, own) for x, own in zip(self.axes, self.array.chunks, strict=True) if x]

    @property
    def chunk_bytes(self) -> int:
        return int(prod(self.array.chunksize) * self.array.itemsize)


def multiply(
    factors: Sequence[DaskFactor], output: AxisIndices, alpha: Any, sum_type: DType, dtype: DType
) -> da.Array:
    kept = _named(output)
    grid = grids.agreed_grid(axis for factor in factors for axis in factor.chunks)
    _check_size(grid)
    largest = max(factor.chunk_bytes for factor in factors)
    factors = [_cut_if_wasteful(factor, grid) for factor in factors]
    most_bytes = parse_bytes(dask.config.get("array.chunk-size"))
    grid = grids.with_bounded_results(grid, kept, sum_type.itemsize, largest, most_bytes)
    _check_size(grid)

    subscripts = Subscripts(tuple(_named(factor.axes) for factor in factors), kept)
    product = Product(subscripts, tuple(factor.reading for factor in factors), sum_type, alpha)
    ending = Ending(dtype, tuple(at for at, index in enumerate(output) if index is None))
    summed = [index for index in grid if index not in kept]
    sharing = share_out(
        count_blocks(grid, summed),
        count_blocks(grid, kept),
        sum(largest_block(grid, x.indices) * x.array.itemsize for x in factors),
        largest_block(grid, kept) * sum_type.itemsize,
        largest_block(grid, grid) * sum_type.itemsize,
    )
    arrays = [factor.array for factor in factors]
    token = tokenize([(x.array.name, x.axes) for x in factors], repr((product, ending, grid)))
    layer = _TaskLayer(token, product, ending, sharing)

    blocks = [(factor.indices, _blocks_of(factor, grid)) for factor in factors]
    for place in _places(grid, kept):
        layer.add_sum(
            [0 if index is None else place[index] for index in output],
            (
                [own[tuple([at[x] for x in indices])] for indices, own in blocks]
                for at in map(place.__or__, _places(grid, summed))
            ),
        )
    return da.Array(
        HighLevelGraph.from_collections(layer.name, layer.tasks, dependencies=arrays),
        layer.name,
        tuple((1,) if index is None else grid[index] for index in output),
        meta=np.empty((0,) * len(output), dtype),
    )


def _check_size(grid: ChunkGrid) -> None:
    if (count := count_blocks(grid, grid)) > MAX_PRODUCTS:
        counts = ", ".join(f"{len(chunks):,} along {index!r}" for index, chunks in grid.items())
        raise ValueError(
            f"these chunks make {count:,} products ({counts}), and the limit is "
            f"{MAX_PRODUCTS:,}: rechunk the operands into larger chunks that agree"
        )


def _cut_if_wasteful(factor: DaskFactor, grid: ChunkGrid) -> DaskFactor:
    # Most of a diagonal's blocks would go unused.
    has_diagonal = len(factor.indices) < len(factor.chunks)
    has_many = (
        count_blocks(grid, factor.indices) > _MOST_BLOCKS_IN_A_CHUNK * factor.array.npartitions
    )
    if has_diagonal or not has_many or factor.chunk_bytes <= _SMALL_CHUNK_BYTES:
        return factor
    chunks = tuple((1,) if index is None else grid[index] for index in factor.axes)
    return factor._replace(array=factor.array.rechunk(chunks, method="tasks"))


def _places(grid: ChunkGrid, indices: Sequence[str]) -> Iterator[dict[str, int]]:
    """Yields each block, as its number along each index."""
    for numbers in itertools.product(*(range(len(grid[index])) for index in indices)):
        yield dict(zip(indices, numbers, strict=True))


def _blocks_of(factor: DaskFactor, grid: ChunkGrid) -> dict[tuple[int, ...], BlockRef]:
    located = [
        grids.locate(grid[index], chunks) if index else [(chunks.index(1), 0)]
        for index, chunks in zip(factor.axes, factor.array.chunks, strict=True)
    ]
    blocks, name = {}, factor.array.name
    for place in _places(grid, factor.indices):
        found = [own[place[x] if x else 0] for x, own in zip(factor.axes, located, strict=True)]
        chunk = TaskRef((name, *(number for number, _ in found)))
        blocks[tuple(place.values())] = chunk, (*(span for _, span in found), ...)
    return blocks


class _TaskLayer:
    def __init__(self, token: str, product: Product, ending: Ending, sharing: Sharing) -> None:
        self.name, self._token = f"einsum-{token}", token
        self.tasks: dict[Any, Task] = {}
        self._product, self._ending, self._sharing = product, ending, sharing

    def add_sum(self, place: Sequence[int], products: Iterator[list[BlockRef]]) -> None:
        """Adds the tasks of one chunk of the result."""
        chains, added_at_once = self._sharing
        last = (self.name, *place), self._ending

        def inner(kind: str) -> tuple[Any, None]:
            return (f"einsum-{kind}-{self._token}", *place, len(self.tasks)), None

        totals = []
        for chain in chains:
            total = None
            for at, length in enumerate(chain, 1):
                key, ending = last if len(chains) == 1 and at == len(chain) else inner("link")
                blocks = itertools.chain.from_iterable(itertools.islice(products, length))
                chunks, cuts = zip(*blocks, strict=True)
                total = self._add(key, add_products, self._product, cuts, ending, total, *chunks)
            totals.append(total)
        while len(totals) > 1:
            groups = [
                totals[at : at + added_at_once] for at in range(0, len(totals), added_at_once)
            ]
            totals = []
            for group in groups:
                key, ending = last if len(groups) == 1 else inner("total")
                totals.append(self._add(key, add_totals, ending, *group) if group[1:] else group[0])

    def _add(self, key: Any, *call: Any) -> TaskRef:
        self.tasks[key] = Task(key, *call)
        return TaskRef(key)
