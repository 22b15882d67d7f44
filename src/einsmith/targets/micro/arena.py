"""Places every intermediate tensor in one block of RAM, from when each is alive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from einsmith.targets.micro.steps import Choose, Leaf, Program, Repeat, Step, Store, buffers_of
from einsmith.targets.micro.values import Buffer, Load, points_in


class Arena(NamedTuple):
    offsets: dict[Buffer, int]  # in bytes
    bytes: int


@dataclass
class _Block:
    """Buffers that share an address, and the steps from the first use of any to the last."""

    buffers: list[Buffer]
    first: int
    last: int

    @property
    def bytes(self) -> int:
        return self.buffers[0].bytes


def _lifetimes(
    steps: Sequence[Step], order: list[Leaf | None], blocks: dict[Buffer, _Block]
) -> None:
    for step in steps:
        if isinstance(step, Choose):
            _lifetimes(step.then + step.otherwise, order, blocks)
        elif isinstance(step, Repeat):
            start = len(order)
            _lifetimes(step.steps, order, blocks)
            # What a loop takes from before it, its next round needs again.
            for buffer in {
                x for inner in order[start:] if inner for x in buffers_of(inner)
            } & blocks.keys():
                if blocks[buffer].first < start:
                    blocks[buffer].last = len(order)
            order.append(None)
        else:
            for buffer in buffers_of(step):
                if buffer.role == "arena":
                    blocks.setdefault(buffer, _Block([buffer], len(order), 0)).last = len(order)
            order.append(step)


def _may_overwrite(step: Store, source: Buffer) -> bool:
    """Whether it reads each element only to write the same one."""
    loads = (x for x in step.value.parts() if isinstance(x, Load) and x.buffer is source)
    is_alike = (source.size, source.bits) == (points_in(step.over), step.buffer.bits)
    return is_alike and all(load.address.key == step.address.key for load in loads)


def _blocks(program: Program) -> list[_Block]:
    order: list[Leaf | None] = []
    blocks: dict[Buffer, _Block] = {}
    _lifetimes(program.steps, order, blocks)
    for at, step in enumerate(order):
        if isinstance(step, Store) and (written := blocks.get(step.buffer)) and written.first == at:
            for source in buffers_of(step):
                read = blocks.get(source)
                if (
                    read
                    and read is not written
                    and read.last == at
                    and _may_overwrite(step, source)
                ):
                    read.buffers.append(step.buffer)
                    read.last, blocks[step.buffer] = written.last, read
                    break
    return list({id(block): block for block in blocks.values()}.values())


def _placed(blocks: list[_Block]) -> Arena:
    """Each goes to the lowest address that is free for all its life."""
    offsets: dict[Buffer, int] = {}
    alive: dict[int, list[tuple[int, int]]] = {}
    for block in blocks:
        life, alignment, offset = range(block.first, block.last + 1), block.buffers[0].bits // 8, 0
        for start, end in sorted({span for at in life for span in alive.get(at, ())}):
            if offset + block.bytes > start:
                offset = max(offset, end + -end % alignment)
        for at in life:
            alive.setdefault(at, []).append((offset, offset + block.bytes))
        offsets |= dict.fromkeys(block.buffers, offset)
    end = max((offset + buffer.bytes for buffer, offset in offsets.items()), default=0)
    return Arena(offsets, end + -end % max((x.bits // 8 for x in offsets), default=1))


_ORDERS: tuple[Callable[[_Block], int], ...] = (
    lambda block: -block.bytes,
    lambda block: block.first,
    lambda block: -block.last,
    lambda block: -block.bytes * (block.last - block.first + 1),
)


def plan_arena(program: Program) -> Arena:
    blocks = _blocks(program)
    return min((_placed(sorted(blocks, key=order)) for order in _ORDERS), key=lambda x: x.bytes)
