"""Plans a loop program's arena: when each tensor is alive, and which a step may write over."""

from collections.abc import Iterator, Sequence

from einsmith.integers import round_up
from einsmith.micro.program.placement import WORD, Arena, ArenaBlock, Leads, least_bytes, packed
from einsmith.micro.program.steps import (
    ArrayStore,
    Conditional,
    KernelCall,
    Leaf,
    LoopProgram,
    LoopStep,
    Repeat,
    buffers_of,
    parts_of,
)
from einsmith.micro.program.values import (
    ArrayLoad,
    FlatArray,
    IndexedLoad,
    Indices,
    Linear,
    Variable,
    points_in,
)
from einsmith.models.graph.integer import Arithmetic


def _block(buffer: FlatArray, at: int) -> ArenaBlock:
    return ArenaBlock([buffer], at, at, buffer.bits // 8)


def _lifetimes(
    steps: Sequence[LoopStep],
    order: list[Leaf | None],
    blocks: dict[FlatArray, ArenaBlock],
    roles: Sequence[str],
) -> None:
    for step in steps:
        if isinstance(step, Conditional):
            _lifetimes(step.then + step.otherwise, order, blocks, roles)
        elif isinstance(step, Repeat):
            start = len(order)
            _lifetimes(step.steps, order, blocks, roles)
            # What a loop takes from before it, its next round needs again.
            used = {x for inner in order[start:] if inner for x in buffers_of(inner)}
            stores = (x for x in order[start:] if isinstance(x, ArrayStore))
            filled = {x.buffer for x in stores if step.counter in x.address.terms}
            for buffer in used & blocks.keys():
                if buffer in filled:  # Each round adds a part to those of the rounds before.
                    blocks[buffer].first = min(blocks[buffer].first, start - 1)
                if blocks[buffer].first < start:
                    blocks[buffer].last = len(order)
            order.append(None)
        else:
            for buffer in buffers_of(step):
                if buffer.role in roles:
                    block = blocks.setdefault(buffer, _block(buffer, len(order)))
                    block.last = len(order)
                    if isinstance(step, KernelCall):
                        block.alignment, block.is_scratch = WORD, buffer is step.scratch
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


def kernel_lead(call: KernelCall, source: FlatArray) -> int | None:
    """Returns how many bytes before an input a kernel's output must start, if they may overlap."""
    is_broadcast = isinstance(call.node.operator, Arithmetic) and source.size < call.output.size
    is_alike = source in call.inputs and source.bits == call.output.bits
    pairs = zip((*call.inputs, call.output), call.node.inputs + call.node.outputs, strict=True)
    is_partial = bool(call.offsets) and any(x.size != y.size for x, y in pairs)
    return call.kernel.lead if is_alike and not (is_broadcast or is_partial) else None


def _leads(step: ArrayStore | KernelCall, source: FlatArray) -> range:
    if isinstance(step, KernelCall):
        lead = kernel_lead(step, source)
        return range(0) if lead is None else range(lead, lead + 1)
    # A Cortex-M4 loads aligned words faster.
    return range(round_up(lead_over(step, source) * source.bits // 8, WORD), step.buffer.bytes)


def _blocks(
    program: LoopProgram, in_place: bool
) -> tuple[list[Leaf | None], list[ArenaBlock], Leads]:
    """Returns the steps in order, what the arena holds during them, and what may overlap."""
    ports = program.inputs + program.outputs
    order: list[Leaf | None] = []
    # The caller's compiler may swap reading one wide type with writing another.
    are_apart = len({x.bits for x in ports} - {8}) > 1
    blocks = {x: _block(x, -1) for x in (ports if are_apart else program.inputs) if in_place}
    _lifetimes(program.steps, order, blocks, ("arena", *("input", "output") * in_place))
    writes = [
        (at, step, step.buffer if isinstance(step, ArrayStore) else step.output)
        for at, step in enumerate(order)
        if isinstance(step, ArrayStore | KernelCall)
    ]
    for result in program.outputs * in_place:
        blocks[result].last = len(order)

    def spent(at: int, step: Leaf, made: FlatArray) -> list[FlatArray]:
        """Returns the sources that die at a step and have its type, as C's aliasing requires."""
        if made not in blocks or blocks[made].first != at:
            return []
        kept = {made, *(x.buffer for x in parts_of(step) if isinstance(x, IndexedLoad))}
        sources = (x for x in buffers_of(step) if x in blocks and x not in kept)
        return [x for x in sources if blocks[x].last == at and x.bits == made.bits]

    for at, step, made in writes:
        for source in spent(at, step, made):
            if isinstance(step, ArrayStore) and _may_overwrite(step, source):
                shared, own = blocks[source], blocks[made]
                shared.buffers.append(made)
                shared.last, shared.alignment = own.last, max(own.alignment, shared.alignment)
                blocks[made] = shared
                break
    leads = {
        (blocks[made], blocks[source]): _leads(step, source)
        for at, step, made in writes
        for source in spent(at, step, made)
    }
    return order, list(dict.fromkeys(blocks.values())), leads


def plan_arena(program: LoopProgram, in_place: bool) -> Arena:
    """Plans the arena, which in place holds the inputs and the outputs too."""
    return packed(*_blocks(program, in_place)[1:])


def tensor_bytes(program: LoopProgram, in_place: bool, overlaps: bool) -> dict[Leaf, int]:
    """Returns the least arena for each step, without its scratch memory."""
    order, blocks, leads = _blocks(program, in_place)
    sizes = least_bytes([x for x in blocks if not x.is_scratch], leads if overlaps else {})
    return {step: sizes[at] for at, step in enumerate(order) if step}
