"""Finds the dimensions along which all stages can work a tile at a time, and sizes the tiles."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir import Access, Affine, Sizes
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout, Layouts, dense_strides
from einsmith.ir.sizes import Size
from einsmith.planning.groups import is_plain
from einsmith.planning.view import index_strides
from einsmith.targets.cpu.machine import LINE_BYTES, Machine
from einsmith.targets.cpu.nest.stages import Share, Stage
from einsmith.targets.cpu.nest.values import Write

_ROUND_BLOCK = 48  # Most unrollings divide it, of values and of vectors.
_BLOCK_OVER_HALO = 8
_LONG_RUN_BYTES = 4096
_LONG_ROW_BYTES = 32 << 10  # A stencil's rows stay whole up to this length.
_CROWDING_BYTES = 512  # Rows that are a multiple of this apart share few of a cache's sets.
_FEW_TILES = 16
_TILES_PER_THREAD = 8


class Dimension(NamedTuple):
    name: str  # This is the last stage's index for it.
    extent: int
    block: int = 1
    is_serial: bool = False  # It is summed over: a tile takes its blocks in turn. Such come last.


class Reach(NamedTuple):
    """What a tile touches of a tensor: on one axis, the block with both its ends moved."""

    axis: int
    low: int = 0
    high: int = 0


class Array(NamedTuple):
    """A tensor as the loops address it. A thread's own holds only a tile of it."""

    layout: Layout
    is_own: bool = False
    shares: Mapping[int, Share] = {}  # Along these axes it starts where the tile's share does.
    padded_axis: int | None = None  # Whole vectors fit along this one.
    bytes: int = 0


@dataclass(frozen=True)
class NestTiling:
    """`layouts` has every tensor, and `local` names those that never reach memory."""

    stages: tuple[Stage, ...]
    sizes: Sizes
    layouts: Layouts
    local: Collection[str]
    lanes: int
    dimensions: tuple[Dimension, ...] = ()  # The outermost comes first.
    in_parts: frozenset[str] = frozenset()  # Each task reduces into its own copy of these.
    innermost: tuple[tuple[str, int], ...] = ()  # These tensors' tiles have that axis innermost.
    packed: frozenset[str] = frozenset()  # These are copies, otherwise nested as their layouts say.

    @property
    def tiles(self) -> int:
        return prod(ceil_div(int(x.extent), x.block) for x in self.dimensions if not x.is_serial)

    def length(self, stage: Stage, index: str) -> int:
        """Returns how many values of the index the stage takes in a tile."""
        if (share := stage.shares.get(index)) is None:
            return int(self.sizes[index])
        block = self.dimensions[share.dimension].block
        return min(int(self.sizes[index]), block + share.high - share.low)

    def bytes_of(self, stage: Stage, access: Access) -> int:
        """Returns about how much of a tensor an access touches in a tile."""
        points = prod(self.length(stage, index) for index in access.indices)
        whole = prod(map(int, self.layouts[access.tensor].shape))
        return min(points, whole) * access.dtype.itemsize

    @cached_property
    def spacing(self) -> dict[str, float]:
        """How far each index moves in memory, on a mean that is weighed by the tensors' sizes."""
        weighed: dict[str, list[tuple[int, int]]] = {}
        for stage in self.stages:
            for access in (x.access for x in stage.moves):
                layout = self.layouts[access.tensor]
                weight = 1 if access.tensor in self.local else int(layout.bytes)
                for index, step in index_strides(access, layout.strides).items():
                    weighed.setdefault(index, []).append((weight, abs(int(step))))
                for table in access.tables:
                    for index in table.indices:
                        weighed.setdefault(index, []).append((1, weight))
        return {
            index: sum(x * y for x, y in pairs) / sum(x for x, _ in pairs)
            for index, pairs in weighed.items()
        }

    @cached_property
    def arrays(self) -> dict[str, Array]:
        accesses = [x.access for stage in self.stages for x in stage.moves]
        names = [x.tensor for access in accesses for x in (*access.tables, access)]
        arrays = {name: Array(self.layouts[name]) for name in names}
        for stage in self.stages:
            own = (x.access for x in stage.writes if x.access.tensor in self.local)
            arrays |= {access.tensor: self._own_array(stage, access) for access in own}
        return arrays

    @property
    def own_bytes(self) -> int:
        return sum(x.bytes for x in self.arrays.values())

    def _own_array(self, stage: Stage, access: Access) -> Array:
        layout = self.layouts[access.tensor]
        indices = [x.index or "" for x in access.subscripts]
        shares = {axis: stage.shares[x] for axis, x in enumerate(indices) if x in stage.shares}
        shape = list(layout.shape)
        for axis, share in shares.items():
            shape[axis] = self.dimensions[share.dimension].block + share.high - share.low
        first = dict(self.innermost).get(access.tensor)
        spacing = [self.spacing.get(x, 0) for x in indices]
        spacing = list(map(float, layout.strides)) if access.tensor in self.packed else spacing
        nesting = sorted(
            (axis for axis, extent in enumerate(shape) if extent != 1),
            key=lambda axis: (axis != first, spacing[axis], -axis),
        )
        padded = nesting[0] if nesting and shape[nesting[0]] > self.lanes // 2 else None
        if padded is not None:
            # A tile with a halo may start anywhere in a vector.
            is_ragged = isinstance(shape[padded], Size) or any(shares.get(padded, Share(0))[1:])
            spare = self.lanes if is_ragged else -shape[padded] % self.lanes
            shape[padded] += spare
            row = shape[padded] * layout.dtype.itemsize
            is_crowded = not is_ragged and row % _CROWDING_BYTES == 0
            if is_crowded and access.tensor in self.packed and nesting[1:]:
                shape[padded] += LINE_BYTES // layout.dtype.itemsize
        strides = dense_strides(tuple(shape), layout.dtype.itemsize, nesting)
        size = prod(shape) * layout.dtype.itemsize
        return Array(layout._replace(strides=strides), True, shares, padded, size)


class Transposition(NamedTuple):
    """A copy between rows in memory and a thread's own tile, whose lanes cross the rows."""

    own: Access
    other: Access
    columns: tuple[str, ...]  # These lie end to end in a row, the fastest first.


def transposition_of(tiling: NestTiling, stage: Stage) -> Transposition | None:
    if not stage.is_copy or not stage.vector:
        return None
    own, other = sorted(
        (stage.roots[0].access, stage.loads[0].access), key=lambda x: x.tensor not in tiling.packed
    )
    varying = replace(other, subscripts=tuple(x for x in other.subscripts if x.terms))
    if own.tensor not in tiling.packed or own.dtype != other.dtype or not is_plain(varying):
        return None
    tile, itemsize = tiling.arrays[own.tensor], own.dtype.itemsize
    steps = index_strides(other, tiling.arrays[other.tensor].layout.strides)
    own_steps = index_strides(own, tile.layout.strides)
    if any(isinstance(x, Size) for x in (*steps.values(), *own_steps.values())):
        return None
    columns, count = list[str](), 1
    for index in sorted((x for x in steps if tiling.sizes[x] != 1), key=steps.__getitem__):
        is_next = steps[index] == count * itemsize and index != stage.vector
        if not is_next or (columns and own_steps[index] != count * own_steps[columns[0]]):
            break
        columns.append(index)
        count *= int(tiling.sizes[index])
        if index in stage.shares or isinstance(tiling.sizes[index], Size):
            break
    axis = tile.padded_axis
    has_room = axis is not None and own.subscripts[axis].index == stage.vector
    is_whole = steps[stage.vector] % itemsize == 0
    return Transposition(own, other, tuple(columns)) if is_whole and has_room and columns else None


def with_dimension(tiling: NestTiling, index: str, may_use_parts: bool) -> NestTiling | None:
    """Follows an index from the last stage to the first. Returns None if tiles would meet."""
    number, stages, in_parts = len(tiling.dimensions), [], set(tiling.in_parts)
    written = {x.access.tensor for stage in tiling.stages for x in stage.writes}
    read = {x.access.tensor for stage in tiling.stages for x in stage.loads}
    reaches: dict[str, Reach | None] = {}  # None stands for the whole tensor.
    extents = []

    def touch(tensor: str, reach: Reach | None) -> None:
        known = reaches.get(tensor, reach)
        is_alike = known and reach and known.axis == reach.axis
        reaches[tensor] = None
        if known and reach and is_alike:
            reaches[tensor] = Reach(
                reach.axis, min(known.low, reach.low), max(known.high, reach.high)
            )

    for stage in reversed(tiling.stages):
        own, share = _share_of(stage, index, number, reaches)
        if own in stage.shares:
            return None
        if own and own not in stage.kept:
            is_shared = any(x.access.tensor in read for x in stage.writes if x in stage.roots)
            if is_shared or not _reduces_last(stage, own):
                own = None
        for write in (x for x in stage.writes if x.access.tensor not in tiling.local):
            tensor, reach = write.access.tensor, _reach_of(write.access, own, share, tiling.sizes)
            if own is None or any(share[1:]):
                return None
            extents.append(tiling.sizes[own])
            if tensor not in read and _is_apart(write, own, tiling.stages):
                continue
            if not reach and may_use_parts and tensor not in read:
                in_parts.add(tensor)
            else:
                touch(tensor, reach)
        for access in (x.access for x in stage.loads if x.access.tensor in written):
            touch(access.tensor, _reach_of(access, own, share, tiling.sizes))
        stages.append(replace(stage, shares=stage.shares | {own: share}) if own else stage)
    is_apart = all(x and not any(x[1:]) for name, x in reaches.items() if name not in tiling.local)
    if not is_apart or not all(_has_parts(name, tiling.stages) for name in in_parts):
        return None
    if any(isinstance(x, Size) for x in extents) and len(set(extents)) > 1:
        return None
    return replace(
        tiling,
        stages=tuple(stages[::-1]),
        dimensions=(*tiling.dimensions, Dimension(index, max(extents), int(max(extents)))),
        in_parts=frozenset(in_parts),
    )


def with_dimensions(tiling: NestTiling, dimensions: Sequence[Dimension]) -> NestTiling | None:
    """Cuts the indices into those blocks, if every one allows it."""
    for dimension in dimensions:
        if not dimension.is_serial:
            cut = with_dimension(tiling, dimension.name, False)
        else:
            # The stage that sums goes on adding to its result, and later stages wait for that.
            end = max(at for at, x in enumerate(tiling.stages, 1) if x.reductions)
            first, later = tiling.stages[:end], tiling.stages[end:]
            local = set(tiling.local) - {x.access.tensor for x in first[-1].writes}
            cut = with_dimension(replace(tiling, stages=first, local=local), dimension.name, True)
            cut = cut and replace(tiling, stages=cut.stages + later)
        if cut is None:
            return None
        tiling = replace(cut, dimensions=(*tiling.dimensions, dimension))
    return tiling


def _share_of(
    stage: Stage, index: str, number: int, reaches: Mapping[str, Reach | None]
) -> tuple[str | None, Share]:
    """Returns the stage's own name for the dimension, and the part of it that its readers need."""
    wanted = [
        (x.access, reaches[x.access.tensor]) for x in stage.writes if x.access.tensor in reaches
    ]
    if not wanted:
        return index if index in stage.indices else None, Share(number)
    names = {reach and access.subscripts[reach.axis].index for access, reach in wanted}
    known = [reach for _, reach in wanted if reach]
    if len(names) > 1 or not known:
        return None, Share(number)
    return names.pop() or None, Share(number, min(x.low for x in known), max(x.high for x in known))


def _reach_of(access: Access, index: str | None, share: Share, sizes: Sizes) -> Reach | None:
    irregular = access.periodic.union(x.axis for x in access.lookups)
    for axis, subscript in enumerate(access.subscripts):
        if (index, 1) in subscript.terms and axis not in irregular:
            rest = Affine(tuple(x for x in subscript.terms if x[0] != index), subscript.offset)
            low, high = rest.range(sizes)
            if not isinstance(low, Size) and not isinstance(high, Size):
                return Reach(axis, share.low + low, share.high + high)
    return None


def _is_apart(write: Write, index: str, stages: Sequence[Stage]) -> bool:
    """Whether all writes of the tensor have one subscript, which differs for each of the values."""
    access = write.access
    others = [x.access for y in stages for x in y.writes if x.access.tensor == access.tensor]
    irregular = access.periodic.union(x.axis for x in access.lookups)
    return len(others) == 1 and any(
        [x for x, _ in subscript.terms] == [index] and axis not in irregular
        for axis, subscript in enumerate(access.subscripts)
    )


def _reduces_last(stage: Stage, index: str) -> bool:
    """Whether each result is a reduction over the index, and nothing else reduces over it."""
    last = {root.arguments[0] for root in stage.roots}
    over = {x for x in stage.reductions if index in x.over}
    is_joined = all(
        x.join in (None, getattr(x.arguments[0], "operator", None)) for x in stage.roots
    )
    is_inner = any(x in last and not isinstance(y, Write) for x, y, _ in stage.uses)
    return last == over and is_joined and not is_inner


def operator_of(write: Write) -> str | None:
    """Returns the reduction that would join the parts of a result."""
    return write.join or getattr(write.arguments[0], "operator", None)


def _has_parts(tensor: str, stages: Sequence[Stage]) -> bool:
    writes = [(x, y) for y in stages for x in y.writes if x.access.tensor == tensor]
    (write, stage), *others = writes
    return not others and write in stage.roots and bool(operator_of(write))


def with_blocks(
    tiling: NestTiling, machine: Machine, threads: int, across: int | None
) -> NestTiling:
    """Cuts the outer dimensions first, until a tile stays in a cache and all threads have work.

    Vectors will lie along the dimension that is `across`, so its block holds one at least.
    """
    count = len(tiling.dimensions)
    least = [tiling.lanes if at == across else 1 for at in range(count)]
    halos = [_halo(tiling, at) for at in range(count)]

    def cut(tiling: NestTiling, at: int, block: int) -> NestTiling:
        dimensions, extent = list(tiling.dimensions), int(tiling.dimensions[at].extent)
        rounded = block - block % _ROUND_BLOCK or 1 << max(block, 1).bit_length() - 1
        # What a last, short tile leaves over is not unrolled, which matters if the tiles are few.
        even = (x for x in range(rounded, rounded // 2, -tiling.lanes) if extent % x == 0)
        rounded = next(even, rounded) if extent < _FEW_TILES * rounded else rounded
        dimensions[at] = dimensions[at]._replace(block=min(extent, max(rounded, least[at])))
        return replace(tiling, dimensions=tuple(dimensions))

    is_reused, narrow = list[bool](), tiling
    for at in range(count):
        is_reused.append(_is_reused(narrow, at, machine.l1_bytes // 2))
        narrow = cut(narrow, at, _ROUND_BLOCK if is_reused[at] else 1)
    room = machine.l2_bytes // 2 if any(halos) or any(is_reused) else machine.l1_bytes * 3 // 4

    def footprint(tiling: NestTiling) -> int:
        own, given = dict[str, int](), dict[str, int]()
        for stage in tiling.stages:
            for access in (x.access for x in stage.moves):
                if access.tensor in tiling.local or not stage.shares.keys().isdisjoint(
                    access.indices
                ):
                    sizes = own if access.tensor in tiling.local else given
                    size = tiling.bytes_of(stage, access)
                    sizes[access.tensor] = max(sizes.get(access.tensor, 0), size)
        # One stage needs only the planes that its window covers.
        block = tiling.dimensions[0].block
        planes = min(block, halos[0] + 1) if halos[0] and len(tiling.stages) == 1 else block
        return sum(own.values()) + sum(given.values()) * planes // block

    def shrunk(
        tiling: NestTiling, floors: Sequence[int], is_done: Callable[[NestTiling], bool]
    ) -> NestTiling:
        for at, floor in enumerate(floors):
            while not is_done(tiling) and (block := tiling.dimensions[at].block) > max(
                floor, least[at]
            ):
                tiling = cut(tiling, at, max(floor, block // 2))
        return tiling

    run = _LONG_ROW_BYTES if any(halos) else _LONG_RUN_BYTES
    runs = [ceil_div(run, int(tiling.spacing.get(x.name) or run)) for x in tiling.dimensions]
    runs[:1] = [1] * bool(runs)  # Each tile goes on where the last one ended.
    floors = [
        max(run, _BLOCK_OVER_HALO * halo, _ROUND_BLOCK * reused)
        for run, halo, reused in zip(runs, halos, is_reused, strict=True)
    ]
    tiling = shrunk(tiling, floors, lambda x: footprint(x) <= room)
    for share in (2, 4, 8, 16, 1 << 20):
        lower = [x // share for x in floors[:-1]] + [x // max(1, share // 2) for x in floors[-1:]]
        tiling = shrunk(tiling, lower, lambda x: x.own_bytes <= machine.l2_bytes * 3 // 4)
    for share in (1, 2, 4, 8, 1 << 20) if threads > 1 else ():
        lower = [max(x // share, tiling.lanes) for x in floors] if share < 16 else least
        wanted = _TILES_PER_THREAD * threads if share < 16 else threads
        tiling = shrunk(tiling, lower, lambda x, wanted=wanted: x.tiles >= wanted)  # type: ignore[misc]
    return tiling


def _own_indices(tiling: NestTiling, dimension: int) -> list[tuple[Stage, str]]:
    shares = ((stage, *pair) for stage in tiling.stages for pair in stage.shares.items())
    return [(stage, index) for stage, index, share in shares if share.dimension == dimension]


def _halo(tiling: NestTiling, dimension: int) -> int:
    """Returns how many more values than its own a tile reads along a dimension."""
    halo = 0
    for stage, index in _own_indices(tiling, dimension):
        ends: dict[str, list[int]] = {}
        for access in (x.access for x in stage.loads):
            reach = _reach_of(
                replace(access, periodic=frozenset()), index, stage.shares[index], tiling.sizes
            )
            ends.setdefault(access.tensor, []).extend(reach[1:] if reach else ())
        halo = max([halo, *(max(x) - min(x) for x in ends.values() if x)])
    return halo


def _is_reused(tiling: NestTiling, dimension: int, least_bytes: int) -> bool:
    """Whether all the values of a dimension read the same large tensor."""
    return any(
        index not in x.indices and tiling.bytes_of(stage, x.access) > least_bytes
        for stage, index in _own_indices(tiling, dimension)
        for x in stage.loads
    )


def whole_access(name: str, shape: Sequence[int], dtype: DType, sizes: dict[str, int]) -> Access:
    """Returns an access to every element, through indices that it adds to `sizes`."""
    indices = [f"{name}'{axis}" for axis in range(len(shape))]
    sizes.update(zip(indices, shape, strict=True))
    return Access(name, tuple(map(Affine.of, indices)), dtype)
