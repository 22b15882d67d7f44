"""Decides where each index of a product is cut into blocks."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod

from einsmith.integers import ceil_div

Chunks = tuple[int, ...]  # These are the extents along one axis.
ChunkGrid = dict[str, Chunks]  # The keys are indices.

_ENOUGH_RESULTS = 64
_SMALL_RESULT_BYTES = 4 << 20


def agreed_grid(axes: Iterable[tuple[str, Chunks]]) -> ChunkGrid:
    """Cuts each index wherever any of its axes is cut, so that no block straddles two chunks."""
    edges: dict[str, set[int]] = {}
    for index, chunks in axes:
        edges.setdefault(index, {0}).update(accumulate(chunks))
    return {
        index: tuple(stop - start for start, stop in pairwise(sorted(own)))
        for index, own in edges.items()
    }


def count_blocks(grid: Mapping[str, Chunks], indices: Iterable[str]) -> int:
    return prod(len(grid[index]) for index in indices)


def largest_block(grid: Mapping[str, Chunks], indices: Iterable[str]) -> int:
    return prod(max(grid[index]) for index in indices)


def with_bounded_results(
    grid: ChunkGrid, output: Sequence[str], itemsize: int, operand_bytes: int, most_bytes: int
) -> ChunkGrid:
    """Cuts the output's indices further, where small chunks would multiply into a large one.

    No result need be smaller than `operand_bytes`, the operands' largest chunk. Above that, none
    exceeds `most_bytes`, and they are smaller still if there would be too few to share out.
    """
    share = prod(sum(grid[index]) for index in output) * itemsize // _ENOUGH_RESULTS
    limit = max(operand_bytes, min(max(share, _SMALL_RESULT_BYTES), most_bytes), itemsize)
    longest = {index: max(grid[index]) for index in output}
    while prod(longest.values()) * itemsize > limit:
        index = max(longest, key=longest.__getitem__)
        longest[index] = ceil_div(longest[index], 2)
    return grid | {
        index: tuple(part for chunk in grid[index] for part in even_parts(chunk, most))
        for index, most in longest.items()
    }


def even_parts(total: int, most: int) -> list[int]:
    """Splits `total` into as few nearly equal parts as can be, of at most `most` each."""
    count = ceil_div(total, most)
    return [total // count + (at < total % count) for at in range(count)]


def locate(blocks: Chunks, chunks: Chunks) -> list[tuple[int, slice]]:
    """Returns, for each block, the chunk that holds it and its slice of that chunk."""
    starts = [0, *accumulate(chunks)]
    places = []
    for start, stop in pairwise([0, *accumulate(blocks)]):
        at = bisect_right(starts, start) - 1
        is_whole = stop - start == chunks[at]
        places.append(
            (at, slice(None) if is_whole else slice(start - starts[at], stop - starts[at]))
        )
    return places
