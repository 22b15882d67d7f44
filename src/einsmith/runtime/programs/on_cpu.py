"""A prepared workload as launches of the CPU's kernels."""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from einsmith.ir import Access, Affine, Fused, Sizes, Statement, Term
from einsmith.ir.layouts import Layout
from einsmith.planning.absence import ZERO, Absence
from einsmith.planning.guards import Region, regions_of
from einsmith.planning.independence import independent_runs
from einsmith.planning.rewriting import map_accesses
from einsmith.planning.view import index_strides
from einsmith.runtime import native, recording
from einsmith.runtime.memory import check_fits
from einsmith.runtime.programs.guards import guarding
from einsmith.runtime.programs.launches import Launcher, allocator, joined
from einsmith.runtime.programs.padding import (
    Padded,
    adds_up_apart,
    apart,
    pad,
    reading_slabs,
    slab_blocks,
)
from einsmith.runtime.programs.plans import Prepared
from einsmith.runtime.programs.prices import has_windows, multiplications_in, route
from einsmith.runtime.programs.steps import (
    Action,
    Addresses,
    in_sequence,
    minding_absence,
    noting_absence,
)
from einsmith.runtime.work import Place, ProgramRuns
from einsmith.targets.cpu.machine import LINE_BYTES
from einsmith.targets.cpu.source import can_write

# On each axis of a slab: where the operand starts, and its length.
_Box = tuple[tuple[int, int], ...]


def _zeros(size: int) -> tuple[Any, int]:
    memory = np.zeros(size, np.uint8)
    return memory, native.address_of_data(memory)


_ZERO_MEMORY, _ZERO_ADDRESS = _zeros(LINE_BYTES)


class OnCpuKernels:
    """Raises BuildError if a kernel cannot be built."""

    def __init__(self, prepared: Prepared, threads: int) -> None:
        self._threads, self._layouts, self._sizes = threads, dict(prepared.layouts), prepared.sizes
        workload, statements, launcher = prepared.workload, prepared.statements, Launcher(threads)
        self._plain = launcher.action
        for name in {x.tensor: 0 for statement in statements for x in statement.outputs}:
            check_fits(self._layouts[name], "an intermediate result" if "'" in name else name)
        absence = prepared.absence()
        actions = [
            x for region in regions_of(statements) for x in self._region(prepared, absence, region)
        ]
        self._zeros = {x: _ZERO_ADDRESS for x in prepared.layouts if x.startswith(ZERO)}
        given = (*workload.inputs, *workload.program.outputs, *self._zeros)
        self._start = noting_absence(
            absence, in_sequence(actions, self._layouts, given, allocator).run
        )
        self._runs = ProgramRuns(prepared, "+".join(launcher.routes), Place(threads))
        self.table_bytes = launcher.table_bytes

    def run(self, addresses: Addresses) -> None:
        if recording.listeners:
            recording.running(self._runs.given(addresses))
        self._start(addresses | self._zeros if self._zeros else addresses)

    def _region(self, prepared: Prepared, absence: Absence, region: Region) -> list[Action]:
        (positions, guard), threads = region, self._threads
        statements, actions = [prepared.statements[at] for at in positions], []
        for run in independent_runs(statements, self._sizes):
            alone = zip(run, self._actions([statements[at] for at in run]), strict=True)
            minding = [
                minding_absence(prepared, absence, positions[at], x, _zeros) for at, x in alone
            ]
            actions += joined(minding, threads)
        if not guard or guard.tensors <= prepared.workload.finite:
            return actions
        own = {x.tensor for y in statements for x in y.outputs} - {guard.source[0].output.tensor}
        outer = [name for action in actions for name in action.tensors if name not in own]
        rewrite, reads = (
            in_sequence(actions, self._layouts, outer, allocator),
            absence.reads[positions.start],
        )
        return [
            guarding(prepared, guard, reads, rewrite, lambda x: OnCpuKernels(x, threads)._start)
        ]

    def _actions(self, independent: list[Statement | Fused]) -> Iterator[Action]:
        """A piece that is less than a thread's share is better left whole."""
        works = [multiplications_in([statement], self._sizes) for statement in independent]
        for statement, work in zip(independent, works, strict=True):
            yield self._action(statement, splits_sums=work * self._threads >= sum(works))

    def _action(self, statement: Statement | Fused, splits_sums: bool) -> Action:
        sizes, layouts = self._sizes, self._layouts
        if isinstance(statement, Statement) and has_windows(statement):
            if windowed := route(statement, sizes, layouts, self._threads).windowed:
                return self._plain(windowed, sizes, layouts)
            if any(factor.bounded for factor in statement.factors):
                blocks = slab_blocks(statement, sizes, layouts, self._threads)
                return (self._in_two if adds_up_apart(statement, blocks) else self._padded)(
                    statement, blocks
                )
        return self._plain(statement, sizes, layouts, splits_sums=splits_sums)

    def _in_two(self, statement: Statement, blocks: dict[str, int]) -> Action:
        given = list(self._layouts)
        summing, finishing = apart(statement, f"total'apart{len(given)}")
        total = summing.output
        shape = tuple(self._sizes[index] for index in total.indices)
        self._layouts[total.tensor] = Layout.contiguous(shape, total.dtype)
        actions = [
            self._padded(summing, blocks),
            self._plain(finishing, self._sizes, self._layouts),
        ]
        return in_sequence(actions, self._layouts, given, allocator)

    def _padded(self, statement: Statement, blocks: dict[str, int]) -> Action:
        padded = pad(statement, self._sizes, self._layouts, blocks)
        layouts = self._layouts | padded.layouts
        summed = [index for index in blocks if index not in statement.output.indices]
        direct = [x for x in (*statement.reads, statement.output) if not x.bounded]
        # One tensor may be read through several subscripts, which move apart from slab to slab.
        aliases = {
            access: replace(access, tensor=f"{access.tensor}'moved{at}")
            for at, access in enumerate(direct)
        }
        layouts |= {alias.tensor: layouts[access.tensor] for access, alias in aliases.items()}
        aliased = map_accesses(statement, lambda access: aliases.get(access, access))
        strides = {x: index_strides(x, layouts[x.tensor].strides) for x in aliases}

        kernels: dict[Any, Action] = {}
        copies: dict[Any, Action] = {}
        boxes: dict[str, _Box] = {}
        visits = []
        for firsts in product(*(range(0, self._sizes[x], block) for x, block in blocks.items())):
            starts = dict(zip(blocks, firsts, strict=True))
            lengths = {x: min(block, self._sizes[x] - starts[x]) for x, block in blocks.items()}
            sizes, adds = (
                self._sizes | lengths,
                statement.accumulates or any(starts[x] for x in summed),
            )
            if (key := (*lengths.values(), adds)) not in kernels:
                inner = replace(reading_slabs(aliased, padded.slabs, sizes), accumulates=adds)
                kernels[key] = self._plain(inner, sizes, layouts)
            fills = [
                self._fill(padded, slab, starts, sizes, boxes, copies) for slab in padded.slabs
            ]
            moves = [
                (
                    alias.tensor,
                    access.tensor,
                    sum(strides[access].get(x, 0) * starts[x] for x in starts),
                )
                for access, alias in aliases.items()
            ]
            visits.append((fills, moves, kernels[key].run))

        def run(addresses: Addresses) -> None:
            for fills, moves, kernel in visits:
                for fill in fills:
                    fill(addresses)
                kernel(addresses | {alias: addresses[name] + by for alias, name, by in moves})

        names = [access.tensor for access in (*statement.reads, statement.output)]
        return in_sequence([Action(run, [*names, *padded.slabs])], layouts, names, allocator)

    def _fill(
        self,
        padded: Padded,
        slab: str,
        starts: dict[str, int],
        sizes: Sizes,
        boxes: dict[str, _Box],
        copies: dict[Any, Action],
    ) -> Callable[[Addresses], None]:
        """`boxes` says what each slab held last; where that has not moved, its zeros stand."""
        access, layout = padded.slabs[slab], padded.layouts[slab]
        source = self._layouts[access.tensor]
        box, source_offset = [], 0
        for subscript, extent, stride in zip(
            access.subscripts, source.shape, source.strides, strict=True
        ):
            shift = sum(step * starts.get(index, 0) for index, step in subscript.terms)
            low, high = (end + shift for end in subscript.range(sizes))
            box.append((max(0, -low), max(0, min(high + 1, extent) - max(low, 0))))
            source_offset += max(low, 0) * stride
        shape = tuple(length for _, length in box)
        zeroed = layout.bytes if boxes.get(slab) != tuple(box) else 0
        boxes[slab] = tuple(box)
        slab_offset = sum(
            start * stride for (start, _), stride in zip(box, layout.strides, strict=True)
        )
        if (slab, shape) not in copies and 0 not in shape:
            indices = {f"i{axis}": extent for axis, extent in enumerate(shape)}
            dtype = access.dtype if can_write(access.dtype) else np.dtype(np.uint8)  # for booleans
            to, of = (Access(x, tuple(map(Affine.of, indices)), dtype) for x in ("to", "from"))
            copy = Statement(to, (Term((of,)),))
            copies[slab, shape] = self._plain(
                copy, indices, {"to": layout, "from": source}, is_listed=False
            )
        action = copies.get((slab, shape))

        def fill(addresses: Addresses) -> None:
            if zeroed:
                ctypes.memset(addresses[slab], 0, zeroed)
            if action:
                action.run(
                    {
                        "to": addresses[slab] + slab_offset,
                        "from": addresses[access.tensor] + source_offset,
                    }
                )

        return fill
