"""Packs buffers into one block of RAM, from when each is alive and which may overlap."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from einsmith.micro.program.values import FlatArray

WORD = 4  # This is in bytes.
_BREAKS, _WORTH_A_SEARCH = 6, 1024


class Arena(NamedTuple):
    offsets: dict[FlatArray, int]  # They are in bytes.
    bytes: int


@dataclass(eq=False)
class ArenaBlock:
    """Buffers that share an address, and the steps from the first use of any to the last."""

    buffers: list[FlatArray]
    first: int
    last: int
    alignment: int
    is_scratch: bool = False

    @property
    def bytes(self) -> int:
        return self.buffers[0].bytes

    @property
    def life(self) -> range:
        return range(self.first, self.last + 1)


# The key is a step's result, and a source that it is the last to read. The value has the distances
# in bytes by which the result may start before that source, although they then overlap.
Leads: TypeAlias = Mapping[tuple[ArenaBlock, ArenaBlock], range]


def _clashes(block: ArenaBlock, rival: ArenaBlock, leads: Leads) -> Iterator[tuple[int, int]]:
    """Yields the spans in which the block must not start, counted from its rival's start."""
    start, end = 1 - block.bytes, rival.bytes
    if lead := leads.get((block, rival)):
        yield from ((start, min(end, -lead[-1])), (max(start, 1 - lead[0]), end))
    elif lead := leads.get((rival, block)):
        yield from ((start, min(end, lead[0])), (max(start, 1 + lead[-1]), end))
    else:
        yield start, end


def _lowest(offset: int, clashes: list[tuple[int, int]], alignment: int) -> int:
    """Returns the first clear offset from that one up."""
    for start, end in sorted(clashes):
        if start <= offset < end:
            offset = end + -end % alignment
    return offset


def _highest(offset: int, clashes: list[tuple[int, int]], alignment: int) -> int:
    mirrored = [(1 - end, 1 - start) for start, end in clashes]
    return -_lowest(offset % alignment - offset, mirrored, alignment)


def _placed(blocks: Sequence[ArenaBlock], leads: Leads, grows_both_ways: bool) -> Arena:
    """Places each block as low as it may go, or as high if that adds less to the arena."""
    offsets: dict[ArenaBlock, int] = {}
    alive: dict[int, list[ArenaBlock]] = defaultdict(list)
    alignment, bottom, top = max((x.alignment for x in blocks), default=1), 0, 0
    for block in blocks:
        clashes = [
            (offsets[rival] + start, offsets[rival] + end)
            for rival in {x for at in block.life for x in alive[at]}
            for start, end in _clashes(block, rival, leads)
        ]
        offset = _lowest(bottom, clashes, block.alignment)
        if grows_both_ways:
            other = _highest(top - block.bytes, clashes, block.alignment)
            if max(0, bottom - other) < offset + block.bytes - top:
                offset = other
        offsets[block] = offset
        bottom, top = min(bottom, offset - offset % alignment), max(top, offset + block.bytes)
        for at in block.life:
            alive[at].append(block)
    places = {x: offset - bottom for block, offset in offsets.items() for x in block.buffers}
    return Arena(places, top + -top % alignment - bottom)


_ORDERS: tuple[Callable[[ArenaBlock], tuple[int, ...]], ...] = (
    lambda x: (-x.bytes, x.first),
    lambda x: (x.is_scratch, x.first),
    lambda x: (x.is_scratch, -x.last),
    lambda x: (-x.bytes * len(x.life),),
    lambda x: (x.is_scratch, -x.first),
    lambda x: (-x.bytes, -x.first),
)


def least_bytes(blocks: Sequence[ArenaBlock], leads: Leads) -> Counter[int]:
    """Returns the bytes that each step needs, however the blocks are placed."""
    alive, saved = Counter[int](), Counter[int]()
    for block in blocks:
        alive.update(dict.fromkeys(block.life, block.bytes))
    for (made, source), lead in leads.items():
        if lead and made is not source:
            saved[source.last] = max(saved[source.last], min(made.bytes - lead[0], source.bytes))
    return alive - saved


def packed(blocks: Sequence[ArenaBlock], leads: Leads) -> Arena:
    """Returns the least of several packings. Overlaps can block a layout, so some have none."""

    def best(ways: Iterable[tuple[Leads, bool]]) -> Arena:
        tries = (_placed(sorted(blocks, key=order), *way) for way in ways for order in _ORDERS)
        return min(tries, key=lambda x: x.bytes)

    found = best([({}, False), (leads, False), (leads, True)])
    least = max(least_bytes(blocks, leads).values(), default=0)
    # A chain of overlaps drifts down the arena, and one break in it may let it start again.
    for broken in sorted(leads, key=lambda x: -x[0].bytes)[:_BREAKS]:
        if found.bytes - least > max(_WORTH_A_SEARCH, least // 16):
            fewer = {pair: lead for pair, lead in leads.items() if pair != broken}
            found = min(found, best([(fewer, True)]), key=lambda x: x.bytes)
    return found
