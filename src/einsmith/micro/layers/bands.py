"""Lets a convolution take turns with the loop nest that reads it, a band of rows at a time.

A kernel stores its result, where a fused loop would pass each element straight on to a pool or a
residual sum. In bands, only a few rows of that result exist at once, and none is computed twice.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.micro.chips import Chip
from einsmith.micro.layers.patches import LayerPiece, piece_of
from einsmith.micro.layers.schedule import call_of
from einsmith.micro.program.steps import (
    ArrayStore,
    KernelCall,
    LoopProgram,
    LoopStep,
    Repeat,
    buffers_of,
    leaves,
)
from einsmith.micro.program.values import (
    ArrayLoad,
    FlatArray,
    IndexedLoad,
    Linear,
    ScalarExpr,
    Variable,
    substituted,
)
from einsmith.models.graph.integer import Int8Convolution

_LEAST_PIXELS = 16  # With fewer, calls and part-filled tiles cost much of a band's time.
_TILE_PIXELS = 4


class BandPlan(NamedTuple):
    call: KernelCall
    reader: ArrayStore
    steps: list[LoopStep]  # They replace those two.


def _row_index(call: KernelCall, reader: ArrayStore, row_bytes: int) -> tuple[Variable, int] | None:
    """Returns the index whose every value reads rows of its own, and the bytes of those rows."""
    kinds = (x for x in reader.value.parts() if isinstance(x, ArrayLoad | IndexedLoad))
    match [x for x in kinds if x.buffer is call.output]:
        case [ArrayLoad(_, address)] if reader.over and reader.buffer not in call.inputs:
            index = max(reader.over, key=address.step)
            step, (low, high) = address.step(index), address.without(index).bounds
            if 0 <= low <= high < step and not (step % row_bytes or index.low):
                return index, step
    return None


def _reader_of(
    reader: ArrayStore,
    index: Variable,
    first: Linear,
    count: int,
    whole: FlatArray,
    band: FlatArray,
) -> ArrayStore:
    """Returns the nest for so many values of the index, from `first`, which reads the band."""
    own = Variable(index.name, 0, count - 1)

    def moved(address: Linear, start: Linear) -> Linear:
        return address.without(index) + (start + Linear.of(own)) * address.step(index)

    def rule(part: ScalarExpr) -> ScalarExpr | None:
        if isinstance(part, ArrayLoad) and part.buffer is whole:
            return ArrayLoad(band, moved(part.address, Linear()))
        if isinstance(part, ArrayLoad) and index in part.variables:
            return ArrayLoad(part.buffer, moved(part.address, first))
        return None

    over = tuple(own if x is index else x for x in reader.over if x is not index or count > 1)
    address, value = moved(reader.address, first), substituted(reader.value, rule)
    return replace(reader, over=over, address=address, value=value)


def _in_bands(call: KernelCall, reader: ArrayStore, chip: Chip) -> list[LoopStep] | None:
    layer, whole = call.node.operator, call.output
    if not isinstance(layer, Int8Convolution):
        return None
    if not (found := _row_index(call, reader, whole.size // layer.y.outputs)):
        return None
    index, step = found
    least = ceil_div(_LEAST_PIXELS, pixels := step // layer.filters)
    height = min(range(least, least + _TILE_PIXELS), key=lambda x: x * pixels % _TILE_PIXELS > 0)
    size, end = height * step, index.count * step
    pieces = [piece_of(call, range(x, min(x + size, end))) for x in range(0, end, size)]
    if len(pieces) < 2 or end > whole.size or not all(pieces):
        return None
    band, steps = replace(whole, size=size), list[LoopStep]()

    def window(piece: LayerPiece) -> object:
        assert isinstance(piece.node.operator, Int8Convolution)
        return piece.node.operator.y

    # The bands that meet no padding are alike, and make one loop.
    for _, group in groupby(filter(None, pieces), window):
        first, *others = group
        counter = Variable("band", 0, len(others))
        advance = others[0].reads.start - first.reads.start if others else 0
        start = Linear.of(counter) * advance + first.reads.start
        made = replace(call_of(first.node, call.inputs, band, chip, []), offsets=(start, Linear()))
        top = Linear.of(counter) * height + first.writes.start // step
        part = _reader_of(reader, index, top, len(first.writes) // step, whole, band)
        if index in part.value.variables:  # A test against some padding depends on the row.
            return None
        steps += [Repeat(counter, [made, part])] if others else [made, part]
    return steps


def band_plans(program: LoopProgram, chip: Chip) -> Iterator[BandPlan]:
    """Yields a plan for each convolution that only the next step reads, if that goes by rows."""
    uses = Counter(x for step in leaves(program.steps) for x in buffers_of(step))
    for call, reader in pairwise(program.steps):
        if not (isinstance(call, KernelCall) and isinstance(reader, ArrayStore)):
            continue
        is_private = call.output.role == "arena" and uses[call.output] == 2
        if is_private and (steps := _in_bands(call, reader, chip)):
            yield BandPlan(call, reader, steps)


def in_bands(program: LoopProgram, plan: BandPlan) -> LoopProgram:
    at = program.steps.index(plan.call)
    return replace(program, steps=program.steps[:at] + plan.steps + program.steps[at + 2 :])
