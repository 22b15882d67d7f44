"""Plans a loop program's arena: when each tensor is alive, and which a step may write over."""

from collections.abc import Iterator, Sequence

from einsmith.integers import round_up
from einsmith.micro.loops.placement import WORD, Arena, ArenaBlock, packed
from einsmith.micro.loops.steps import (
    ArrayStore,
    Conditional,
    Leaf,
    LoopProgram,
    LoopStep,
    Repeat,
    buffers_of,
)
from einsmith.micro.loops.values import ArrayLoad, FlatArray, Indices, Linear, Variable, points_in


def _block(buffer: FlatArray, at: int) -> ArenaBlock:
    return ArenaBlock([buffer], at, at, buffer.bits // 8)


def _lifetimes(
    steps: Sequence[LoopStep], order: list[Leaf | None], blocks: dict[FlatArray, ArenaBlock]
) -> None:
    for step in steps:
        if isinstance(step, Conditional):
            _lifetimes(step.then + step.otherwise, order, blocks)
        elif isinstance(step, Repeat):
            start = len(order)
            _lifetimes(step.steps, order, blocks)
            # What a loop takes from before it, its next round needs again.
            used = {x for inner in order[start:] if inner for x in buffers_of(inner)}
            for buffer in used & blocks.keys():
                if blocks[buffer].first < start:
                    blocks[buffer].last = len(order)
            order.append(None)
        else:
            for buffer in buffers_of(step):
                if buffer.role == "arena" or buffer in blocks:
                    blocks.setdefault(buffer, _block(buffer, len(order))).last = len(order)
            order.append(step)


def _addresses(step: ArrayStore, source: FlatArray) -> list[Linear]:
    loads = (x for x in step.value.parts() if isinstance(x, ArrayLoad))
    return [x.address for x in loads if x.buffer is source]


def _may_overwrite(step: ArrayStore, source: FlatArray) -> bool:
    """Tells whether a step reads each element of a source only to write the same one."""
    is_whole = source.size == points_in(step.over)
    return is_whole and all(x.key == step.address.key for x in _addresses(step, source))


def _overshoots(over: Indices, write: Linear, read: Linear) -> Iterator[int]:
    """Yields, for each loop, how far an address written can pass one that a later round reads."""
    for at, index in enumerate(over):
        later = {x: Variable(x.name, x.low, x.high) for x in over[at:]}
        ahead = write + Linear({later.get(x, x): -y for x, y in read.terms.items()}, -read.offset)
        rest = ahead.without(index, later[index]).bounds[1]
        low, high = index.low, index.high
        # It is linear in the two rounds, so it is greatest at a corner of their triangle.
        for now, then in [(low, low + 1), (low, high), (high - 1, high)] * (low < high):
            yield rest + write.step(index) * now - read.step(index) * then


def lead_over(step: ArrayStore, source: FlatArray) -> int:
    """Returns how many elements before a source the result must start, to spare later reads."""
    reads = _addresses(step, source)
    overshoots = (x for read in reads for x in _overshoots(step.over, step.address, read))
    return max(0, 1 + max(overshoots, default=-1))


def _spent(step: ArrayStore, at: int, blocks: dict[FlatArray, ArenaBlock]) -> list[FlatArray]:
    """Returns the sources that die at this step and have its type, as C's aliasing requires."""
    if step.buffer not in blocks or blocks[step.buffer].first != at:
        return []
    sources = (x for x in buffers_of(step) if x in blocks and x is not step.buffer)
    return [x for x in sources if blocks[x].last == at and x.bits == step.buffer.bits]


def plan_arena(program: LoopProgram, in_place: bool) -> Arena:
    """Plans the arena, which in place holds the input and the output too."""
    given, result = program.input, program.output
    order: list[Leaf | None] = []
    blocks = {x: _block(x, -1) for x in (given, result) if in_place}
    _lifetimes(program.steps, order, blocks)
    stores = [(at, step) for at, step in enumerate(order) if isinstance(step, ArrayStore)]
    if in_place:
        blocks[result].last = len(order)
        # The caller's compiler may swap reading one wide type with writing another.
        if given.bits == result.bits or 8 in (given.bits, result.bits):
            blocks[result].first = next(at for at, step in stores if step.buffer is result)

    for at, step in stores:
        if source := next((x for x in _spent(step, at, blocks) if _may_overwrite(step, x)), None):
            shared = blocks[source]
            shared.buffers.append(step.buffer)
            shared.last, blocks[step.buffer] = blocks[step.buffer].last, shared
    leads = {}
    for at, step in stores:
        for source in _spent(step, at, blocks):
            # A Cortex-M4 loads aligned words faster.
            lead = round_up(lead_over(step, source) * source.bits // 8, WORD)
            if lead < step.buffer.bytes:
                leads[blocks[step.buffer], blocks[source]] = range(lead, step.buffer.bytes)
    return packed(list(dict.fromkeys(blocks.values())), leads)
