"""Runs the first layers of an image model a patch at a time, as MCUNetV2 does (Lin et al., 2021).

A patch is a band of whole rows, which is a run of bytes. The layers' own results then never exist
whole, at the cost of computing again the rows that neighbouring patches share.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile, takewhile
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.micro.chips import Chip
from einsmith.micro.layers.schedule import call_of
from einsmith.micro.program.lowering import work_of
from einsmith.micro.program.steps import KernelCall, LoopProgram, LoopStep, buffers_of, leaves
from einsmith.micro.program.values import FlatArray, Linear
from einsmith.models.graph import Node, Tensor, integer
from einsmith.models.graph.integer import steps_of

_MOST_LAYERS, _MOST_PATCHES = 32, 32


class LayerPiece(NamedTuple):
    """One layer's part in one patch, or in one band."""

    call: KernelCall
    node: Node
    reads: range  # These are bytes of each input.
    writes: range


class PatchPlan(NamedTuple):
    calls: Sequence[KernelCall]  # The patches replace these.
    patches: list[list[LayerPiece]]

    @property
    def extra_work(self) -> float:
        """Counts the multiply-adds, or other steps, that are done more than once."""
        done = sum(work_of(piece.node) for patch in self.patches for piece in patch)
        return done - sum(work_of(call.node) for call in self.calls)

    @property
    def least_bytes(self) -> int:
        """Returns a lower bound on the arena while it runs, but for the first layer's input."""
        inner = (len(piece.writes) for patch in self.patches for piece in patch[:-1])
        result = self.calls[-1].output
        return max(inner) + result.bytes * (result.role == "arena")


def _is_padding(node: Node) -> bool:
    if not isinstance(node.operator, integer.Rearrange) or len(node.inputs) > 1:
        return False
    (block,), given, made = node.operator.blocks, node.inputs[0].shape, node.output.shape
    is_whole = block[:3] == (given, 0, steps_of(given)) and block.target_steps == steps_of(made)
    return is_whole and len(made) == 4 and made[0] == 1


def _rows_of(step: LoopStep) -> int:
    """Counts the rows of a step's result that can be made apart, which may be none."""
    if not isinstance(step, KernelCall) or step.output.role == "state":
        return 0
    match layer := (node := step.node).operator:
        case integer.Int8Convolution() | integer.Pool():
            return layer.y.outputs
        case integer.Arithmetic() | integer.LookupTable():
            is_alike = all(x.size == node.output.size for x in node.inputs)
            return (1, *node.output.shape)[-3:][0] * is_alike
    return node.output.shape[1] if _is_padding(node) else 0


def _band(tensor: Tensor, size: int) -> Tensor:
    inner = tensor.shape[2:] if len(tensor.shape) == 4 else ()
    row = steps_of((1, *inner))[0]
    return replace(tensor, shape=(size,) if size % row else (1, size // row, *inner))


def piece_of(call: KernelCall, writes: range) -> LayerPiece | None:
    """Returns the part of a call that makes those bytes, if they are whole rows that read some."""
    node, layer, reads = call.node, call.node.operator, writes
    row = node.output.size // _rows_of(call)
    first, rows = writes.start // row, len(writes) // row
    if writes.start % row or len(writes) % row:
        return None
    if isinstance(layer, integer.Int8Convolution | integer.Pool):
        y, top = layer.y, first * layer.y.stride - layer.y.padding
        start, stop = max(top, 0), min(top + y.span(rows), y.extent)
        layer = replace(layer, y=y._replace(extent=stop - start, outputs=rows, padding=start - top))
        reads = range(*(x * node.inputs[0].size // y.extent for x in (start, stop)))
    elif isinstance(layer, integer.Rearrange):
        (block,), top = layer.blocks, first - layer.blocks[0].target // row
        start, stop = max(top, 0), min(top + rows, block.shape[1])
        shape, target = (
            (1, stop - start, *block.shape[2:]),
            block.target % row + (start - top) * row,
        )
        layer = replace(layer, blocks=(block._replace(shape=shape, target=target),))
        reads = range(*(x * block.source_steps[1] for x in (start, stop)))
    if not reads:
        return None
    inputs, output = (
        tuple(_band(x, len(reads)) for x in node.inputs),
        _band(node.output, len(writes)),
    )
    return LayerPiece(
        call, replace(node, operator=layer, inputs=inputs, outputs=(output,)), reads, writes
    )


def _patch(calls: Sequence[KernelCall], writes: range) -> list[LayerPiece] | None:
    """Works back from some bytes of the last result to the piece of each call that they need."""
    needs, pieces = {calls[-1].output: writes}, []
    for call in reversed(calls):
        if call.output not in needs or not (piece := piece_of(call, needs[call.output])):
            return None
        for source in call.inputs:
            known = needs.get(source, piece.reads)
            needs[source] = range(
                min(known.start, piece.reads.start), max(known.stop, piece.reads.stop)
            )
        pieces.append(piece)
    return pieces[::-1]


def patch_plans(program: LoopProgram) -> Iterator[PatchPlan]:
    """Yields the ways to run some first layers in patches, up to one that alone is read later."""
    steps = takewhile(_rows_of, dropwhile(lambda x: _rows_of(x) < 2, program.steps))
    chain = [x for x in steps if isinstance(x, KernelCall)][:_MOST_LAYERS]
    uses = Counter(x for step in leaves(program.steps) for x in buffers_of(step))
    for count, last in enumerate(chain, 1):
        calls = chain[:count]
        uses.subtract(buffers_of(last))
        if count < 2 or any(uses[x.output] or x.output.role != "arena" for x in calls[:-1]):
            continue
        rows, size = _rows_of(last), last.output.size
        for height in {ceil_div(rows, x) for x in range(2, _MOST_PATCHES + 1)} - {rows}:
            step = height * size // rows
            found = [_patch(calls, range(x, min(x + step, size))) for x in range(0, size, step)]
            if all(found):
                yield PatchPlan(calls, [x for x in found if x])


def in_patches(program: LoopProgram, plan: PatchPlan, chip: Chip) -> LoopProgram:
    steps: list[LoopStep] = []
    for number, patch in enumerate(plan.patches):
        bands: dict[FlatArray, tuple[FlatArray, int]] = {}  # Each has where it starts in the whole.
        for piece in patch:
            call, node, reads, writes = piece
            if piece is not patch[-1]:
                bands[call.output] = replace(call.output, size=len(writes)), writes.start
            *sources, (output, start) = (bands.get(x, (x, 0)) for x in (*call.inputs, call.output))
            node = replace(node, place=f"{node.place}, patch {number}".removeprefix(", "))
            made = call_of(node, tuple(x for x, _ in sources), output, chip, [])
            offsets = (*(reads.start - x for _, x in sources), writes.start - start)
            steps.append(replace(made, offsets=tuple(Linear({}, x) for x in offsets)))
    at = program.steps.index(plan.calls[0])
    return replace(
        program, steps=program.steps[:at] + steps + program.steps[at + len(plan.calls) :]
    )
