"""Works out which of the kernel library's paths an export's steps can take.

Each answer must hold for any run-time extents, for absent inputs, and for any vectors that are no
wider than the planned ones. The analysis reads the plans as the C does.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeAlias

from einsmith.export.trimming.folding import Assumptions
from einsmith.integers import ceil_div
from einsmith.ir.dtypes import name_of
from einsmith.ir.sizes import Size
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule, TermSide
from einsmith.targets.cpu.machine import InstructionSet
from einsmith.targets.cpu.schedule import AxisGroup, CpuSchedule, OperandAccess, RowLayout
from einsmith.targets.cpu.source import KernelKey, formulas, sum_type_for

AnyCpuSchedule: TypeAlias = CpuSchedule | CpuFusedSchedule

_ELEMENT_TYPES = {"BOOL", "FLOAT16", "BFLOAT16", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128"}
_ELEMENT_TYPES |= {f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}

# These members of a plan switch a path on or off. If all plans agree on one, it is a constant.
_SWITCHES = """packs_a stages_c prefetches_scratch non_temporal interleaves_prefetch conjugates
prefetches along_k access shares_b packs_one_period is_wide packs_b""".split()  # noqa: SIM905


class _Span(NamedTuple):
    """One axis of a block, in one tensor."""

    extent: int
    block: int
    stride: int = 0  # This counts elements.

    @property
    def sizes(self) -> set[int]:
        """Returns how many values a block may have. With a run-time extent, that is any number."""
        if isinstance(self.extent, Size) or not 0 < self.block <= self.extent:
            return set(range(1, self.block + 1))
        return {self.block, self.extent % self.block or self.block}


def _counts(spans: Sequence[_Span]) -> set[int]:
    """Returns how many positions a block of these axes may have."""
    counts = {1}
    for span in spans:
        counts = {x * y for x, y in product(counts, span.sizes)}
    return counts


class _VectorTable(NamedTuple):
    """What `make_vectors` in tables.h is given."""

    run: list[_Span]
    beyond: list[_Span]
    lanes: int
    overlaps: bool = True
    steps: Sequence[_Span] = ()  # These are given if the tensor is packed.

    @property
    def is_scattered(self) -> bool:
        expected: int | None = 1
        for span in self.run:
            if span.block > 1:
                if span.stride != expected:
                    return True
                expected = span.stride * span.block if len(span.sizes) == 1 else None
        return False

    @property
    def is_partial(self) -> bool:
        return any(x < self.lanes if self.overlaps else x % self.lanes for x in _counts(self.run))

    @property
    def first_stride(self) -> int:
        return next((span.stride for span in self.run if span.block > 1), 1)


class _Accesses(NamedTuple):
    """The tables through which one launch moves vectors."""

    packed: list[_VectorTable]
    read: list[_VectorTable]
    written: list[_VectorTable]


def _in_elements(stride: int, itemsize: int) -> int:
    """A stride that is known only at run time becomes one that matches no fast path."""
    return -1 if isinstance(stride, Size) or stride % itemsize else stride // itemsize


def _lanes(key: KernelKey, isa: InstructionSet) -> int:
    return isa.vector_bytes // sum_type_for(key.dtypes[C]).itemsize


def _product_accesses(schedule: CpuSchedule) -> _Accesses:
    dtypes, groups = (*schedule.view.dtypes, *schedule.view.extra_dtypes), schedule.groups
    lanes, along = _lanes(schedule.key, schedule.machine.isa), groups[schedule.vector_group]

    def spans(tensor: int, *own: AxisGroup) -> list[_Span]:
        return [
            _Span(x.extent, block, _in_elements((x.strides + x.extra_strides)[tensor], size))
            for size in [dtypes[tensor].itemsize]
            for group in own
            for x, block in zip(group.axes, group.blocks, strict=True)
        ]

    def table(tensor: int, group: AxisGroup, steps: Sequence[AxisGroup] = ()) -> _VectorTable:
        own = spans(tensor, group, *groups[: schedule.family == "gemm"])
        run, beyond = own[: group.run_rank], own[group.run_rank :]
        return _VectorTable(run, beyond, lanes, group.name != "k", spans(tensor, *steps))

    operands = zip(schedule.tensors, schedule.access, (groups[1], along), strict=False)
    steps = [groups[0 if along.name == "k" else -1]]
    packed = [
        table(tensor, group if schedule.family == "gemm" else along, steps)
        for at, (tensor, access, group) in enumerate(operands)
        if access == OperandAccess.PACKED and not (schedule.halo and at == A)
    ]
    if along.name == "k":  # Results are written singly, and only the vectors' widths count.
        return _Accesses(packed, [_VectorTable([], [], lanes)], [])
    extras = [table(tensor, along) for tensor in range(C + 1, len(dtypes))]
    if schedule.stages_c:  # A staged block is written in runs of C, which may be short.
        anywhere = [_VectorTable([_Span(2, 2, -1)], [], lanes)] * bool(extras)
        return _Accesses(packed, anywhere, [_VectorTable([], [], lanes)])
    return _Accesses(packed, [x for x in extras if any(y.stride for y in x.run)], [table(C, along)])


def _fused_sides(schedule: CpuFusedSchedule, term: dict[str, Any], operand: int) -> list[_Span]:
    view, side = schedule.view, (TermSide.ROW, TermSide.COLUMN)[operand]
    size = schedule.key.dtypes[operand].itemsize
    return [
        _Span(view.extents[at], schedule.blocks[at], _in_elements(stride, size))
        for at, own, stride in zip(
            schedule.order, term["sides"], *term["operands"][operand], strict=True
        )
        if own == side
    ]


def _fused_accesses(schedule: CpuFusedSchedule) -> _Accesses:
    view, fields, along = schedule.view, schedule.fields(), schedule.order[0]
    lanes, packed = _lanes(schedule.key, schedule.machine.isa), []
    for term, operand in product(fields["terms"][: len(view.products)], (A, B)):
        own, (first, rank, *_) = _fused_sides(schedule, term, operand), term["k"]
        steps = [
            _Span(extent, block, _in_elements(x[operand], schedule.key.dtypes[operand].itemsize))
            for extent, block, x in fields["axes"][first : first + rank]
        ]
        end = len(own) if operand == A else 1
        packed.append(_VectorTable(own[:end], own[end:], lanes, operand == A, steps))

    def table(tensor: Any) -> _VectorTable:
        stride = _in_elements(tensor.strides[along], tensor.dtype.itemsize)
        return _VectorTable([_Span(2, 2, stride)], [], lanes)

    written = [table(x.tensor) for x in view.results if not x.is_reduced]
    read = [x for x in map(table, view.reads) if x.first_stride]
    return _Accesses(packed, read + written * any(x.accumulates for x in view.results), written)


def _all_spans(schedule: AnyCpuSchedule) -> Iterator[_Span]:
    yield from (_Span(extent, block) for extent, block, _ in schedule.fields()["axes"])
    if isinstance(schedule, CpuFusedSchedule):
        yield from map(_Span, schedule.view.extents, schedule.blocks)


def _has_fixed_extents(schedule: AnyCpuSchedule) -> bool:
    return all(
        not isinstance(x.extent, Size) and 0 < x.block <= x.extent for x in _all_spans(schedule)
    )


def _interleaves_prefetch(schedule: CpuSchedule) -> bool:
    own = schedule.interleaves_prefetch if schedule.family == "gemm" else (True,)
    return any(own) and any(schedule.prefetches)


def _c(value: object) -> str:
    return str(bool(value)).lower()


def _flat(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def shared_assumptions(schedules: Sequence[AnyCpuSchedule], adds: bool) -> Assumptions:
    """Returns what holds for all of an export's kernels, so that they can share their helpers."""
    accesses = [
        _product_accesses(x) if isinstance(x, CpuSchedule) else _fused_accesses(x)
        for x in schedules
    ]
    packed, read, written = ([x for own in accesses for x in own[at]] for at in range(3))
    products = [x for x in schedules if isinstance(x, CpuSchedule)]
    every, fits = packed + read + written, not all(map(_has_fixed_extents, schedules))
    scattered = [x for x in every if x.is_scattered]
    # The streaming kernel takes the widths of an operand's vectors from C's table.
    is_partial = fits or any(x.is_partial for x in every)
    macros = {
        "PREFETCHES": any(any(_flat(x.fields()["prefetches"])) for x in schedules),
        "INTERLEAVES_PREFETCH": any(map(_interleaves_prefetch, products)),
        "GATHERS": any(x.is_scattered for x in packed + read),
        "SCATTERS": any(x.is_scattered for x in written),
        "STORES_PARTIAL": fits or any(x.is_partial for x in written),
        "PACKS_FEW_STEPS": any(min(_counts([y for y in x.steps if y.stride])) < 4 for x in packed),
        "HAS_RAGGED_AXES": fits or any(len(y.sizes) > 1 for x in schedules for y in _all_spans(x)),
        "FITS_EXTENTS": fits,
    }
    members, never = {}, set()
    if not scattered:
        never.add("SCATTERED")
    if not is_partial:
        never.add("PARTIAL")
        members["width"] = "LANES"
    if not fits and not any(y % x.lanes for x in every if x.overlaps for y in _counts(x.run)):
        members["repeated"] = "0"
    if not macros["SCATTERS"] and not macros["STORES_PARTIAL"]:
        members |= {"all_plain": "true", "runs_are_adjacent": "true"}
    if not any(y.stride == 1 and y.block > 1 for x in scattered for y in x.beyond):
        never.add("CHAINED")
        members |= dict.fromkeys(("chain_gap", "chain_count", "chained_vectors"), "0")
    if not any(x.first_stride == 2 for x in scattered):
        members["alternates"] = "false"
    if not any(x.first_stride == 1 for x in scattered):
        members |= {"split": "0", "by_lane128": "false"}
    transposes = any(y.stride == 1 and y.block > 1 for x in packed for y in x.steps)
    if not transposes and not any(x.stages_c for x in products):
        members |= {"adjacent": "1", "has_transposes": "false"}
    if not adds:
        members |= {"reads_result": "false", "is_unscaled": "true", "accumulates": "false"}
    if not any(x.packs_one_period != (False, False) for x in products):
        macros["PACKS_ONE_PERIOD"] = False

    keys = {schedule.key for schedule in schedules}
    types = [
        x for key in keys for x in (*key.dtypes, *key.extra_dtypes, sum_type_for(key.dtypes[C]))
    ]
    never |= _ELEMENT_TYPES - {name_of(dtype).upper() for dtype in types}
    if not any(key.isa.vector_bytes == 64 for key in keys):
        macros |= {"HAS_AVX512": False, "PARTIAL_IS_PLAIN": False}
        members["split"] = "0"
    if not any(x.family == "stream" and OperandAccess.PACKED in x.access for x in products):
        macros["PACKS_DISTINCT"] = False
    return Assumptions({name: _c(x) for name, x in macros.items()}, members, frozenset(never))


def kernel_assumptions(
    key: KernelKey, schedules: Sequence[AnyCpuSchedule], shared: Assumptions
) -> Assumptions:
    """Adds what holds for one kernel, whose launches have these schedules."""
    plans = [schedule.fields() for schedule in schedules]
    macros, members, never = (
        {**shared.macros, **formulas(key)},
        dict(shared.members),
        set(shared.never),
    )
    for name in _SWITCHES:
        values = [_flat(plan[name]) for plan in plans if name in plan]
        if values and not any(map(any, values)) and name != "access":
            members[name] = "false"
        for tensor, own in zip("ABC", zip(*values, strict=True), strict=False):
            if len(set(own)) == 1:
                text = own[0].name if isinstance(own[0], OperandAccess) else _c(own[0])
                members[name + f"[{tensor}]" * (len(values[0]) > 1)] = text
    macros["SPLITS_K"] = _c(key.family != "fused" and any(x.k_splits > 1 for x in schedules))
    macros["SCALES_TERMS"] = _c(
        any(x["scale"] != [1, 0] for y in plans for x in y.get("terms", ()))
    )
    products = [x for x in schedules if isinstance(x, CpuSchedule)]
    macros["BLOCKS_BATCH"] = _c(any(prod(x.groups[0].blocks) > 1 for x in products))
    if key.fusion and not any(is_reduced for _, is_reduced in key.fusion.results):
        members |= {"is_reduced": "0", "totals_bytes": "0"}
    if key.family == "stream":
        never |= {x.name for x in OperandAccess if all(x not in y.access for y in products)}
        never.discard("IN_PLACE")  # The inner loops read a packed copy in place.
        members |= {"runs_share_b": "false"} if members.get("shares_b") == "false" else {}
        members |= {"runs_repeat": "false"} if members.get("packs_one_period") == "false" else {}
    if halos := [x.halo for x in products if x.halo]:
        # A single row of an interleaved copy is copied as a scattered one.
        never |= {x.name for x in RowLayout if all(x != y.layout for y in halos)} - {
            "SCATTERED_ROW"
        }
        members |= {"phases": str(halos[0].phases)} if len({x.phases for x in halos}) == 1 else {}
        members |= {"sliding_taps": "1"} if all(x.sliding_taps == 1 for x in halos) else {}
    if key.epilogue != TOTAL or "is_unscaled" in members:
        members["is_identity"] = _c(key.epilogue == TOTAL)
    if members.get("is_identity") == "true" and members.get("non_temporal") == "false":
        members["stores_directly"] = "true"
    if members.get("non_temporal") == "true":
        del members["non_temporal"]  # A call turns it off if C does not start on a cache line.
    if members.get("packs_a") == "false":
        members["unrolled_kc"] = "0"
    if macros["SPLITS_K"] == "false" and products:
        members["part_bytes"] = "0"
    k_axes = [
        _Span(*y)
        for x in products
        for y in zip((z.extent for z in x.groups[-1].axes), x.groups[-1].blocks, strict=True)
    ]
    if products and all(x.extent == x.block for x in k_axes):
        members |= {"resumes": "false", "is_last_k": "true", "partial_block": "0"}
    return Assumptions({**macros, "EXPORT": "static"}, members, frozenset(never))


def _tile_sizes(counts: set[int], largest: int) -> set[int]:
    """Returns the sizes of the tiles that `make_tiling` in blocks.h covers these counts with."""
    tiles = {count: ceil_div(count, largest) for count in counts if count}
    return {size for x, y in tiles.items() for size in (x // y, ceil_div(x, y))}


def microkernels(
    schedules: Sequence[AnyCpuSchedule], isa: InstructionSet
) -> tuple[list[tuple[int, int]], list[int]]:
    """Returns the tiles that the steps can take, and the heights of the direct kernel's others."""
    tiles, heights = set(), set()
    for schedule in schedules:
        lanes, is_fixed = _lanes(schedule.key, isa), _has_fixed_extents(schedule)
        for (mr, nv), rows, run, beyond in _tilings(schedule):
            if isinstance(schedule, CpuSchedule) and schedule.halo and not schedule.is_wide:
                heights |= _tile_sizes(_counts(rows), mr)
                continue
            nv = min(nv, isa.widest_tile)
            mr = min(mr, isa.accumulators // nv)
            if is_fixed:
                vectors = {
                    ceil_div(x, lanes) * y for x, y in product(_counts(run), _counts(beyond))
                }
                tiles |= set(product(_tile_sizes(_counts(rows), mr), _tile_sizes(vectors, nv)))
            else:
                tiles |= set(product(range(1, mr + 1), range(1, nv + 1)))
    return sorted(tiles), sorted(heights)


def _tilings(
    schedule: AnyCpuSchedule,
) -> Iterator[tuple[tuple[int, int], list[_Span], list[_Span], list[_Span]]]:
    """Yields each planned tile, with the axes of its rows, of its vectors' run, and beyond that."""
    if isinstance(schedule, CpuFusedSchedule):
        for term in schedule.fields()["terms"][: len(schedule.view.products)]:
            rows, columns = (_fused_sides(schedule, term, operand) for operand in (A, B))
            yield (term["mr"], term["nv"]), rows, columns[:1], columns[1:]
        return
    groups = [
        [_Span(x.extent, y) for x, y in zip(g.axes, g.blocks, strict=True)] for g in schedule.groups
    ]
    if schedule.halo:
        yield schedule.tile, groups[0][1:2], groups[0][:1], groups[0][2:3]
    elif schedule.family == "gemm":
        end = schedule.groups[2].run_rank
        yield schedule.tile, groups[1], groups[2][:end], groups[2][end:]
