"""Works out which of the kernel library's paths an export's steps can take.

The names are the library's own: the macros of kernels/features.h, the members of its structs, and
its enumerators. A path stays unless an assumption here rules it out.
"""

from collections.abc import Iterable, Sequence
from math import prod

from einsmith.export.cpu_accesses import (
    AnyCpuSchedule,
    accesses_of,
    all_axes,
    has_unit_stride,
    is_fixed,
    position_counts,
)
from einsmith.export.trimming.folding import Assumptions
from einsmith.ir.dtypes import name_of
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import C
from einsmith.targets.cpu.microkernels import MOST_SHORT_STEPS
from einsmith.targets.cpu.schedule import CpuSchedule, OperandAccess, RowLayout
from einsmith.targets.cpu.source import KernelKey, formulas, sum_type_for

_ELEMENT_TYPES = {"BOOL", "FLOAT16", "BFLOAT16", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128"}
_ELEMENT_TYPES |= {f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}

# These members of a plan each choose a path. One on which all plans agree is a constant.
_SWITCHES = ["access", "along_k", "conjugates", "interleaves_prefetch", "is_wide", "packs_a"]
_SWITCHES += ["packs_b", "prefetches", "prefetches_scratch", "stages_c"]


def _in_c(value: object) -> str:
    return value.name if isinstance(value, OperandAccess) else str(bool(value)).lower()


def _listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _interleaves_prefetch(schedule: CpuSchedule) -> bool:
    is_wanted = schedule.family != "gemm" or any(schedule.interleaves_prefetch)
    return is_wanted and any(schedule.prefetches)


def shared_assumptions(
    schedules: Sequence[AnyCpuSchedule], adds: bool, scales: bool
) -> Assumptions:
    """Returns what holds for all of an export's kernels, so that they can share their helpers.

    `adds` says whether any step adds to its result, and `scales` whether one takes alpha and beta.
    """
    accesses = list(map(accesses_of, schedules))
    packed, read, written = ([x for own in accesses for x in own[at]] for at in range(3))
    products = [x for x in schedules if isinstance(x, CpuSchedule)]
    streams = [x for x in products if x.family == "stream"]
    every, fits = packed + read + written, not all(map(is_fixed, schedules))
    scattered = [x for x in every if x.is_scattered]
    least_steps = (min(position_counts([y for y in x.steps if y.stride])) for x in packed)
    macros = {
        "FITS_EXTENTS": fits,
        "MAY_SCALE": scales,
        "PREFETCHES": any(any(_listed(x.prefetches)) for x in schedules),
        "INTERLEAVES_PREFETCH": any(map(_interleaves_prefetch, products)),
        "GATHERS": any(x.is_scattered for x in packed + read),
        "SCATTERS": any(x.is_scattered for x in written),
        "STORES_PARTIAL": fits or any(x.is_partial for x in written),
        "PACKS_FEW_STEPS": any(count < 4 for count in least_steps),
        "PACKS_DISTINCT": any(OperandAccess.PACKED in x.access for x in streams),
        "PACKS_ONE_PERIOD": any(any(x.packs_one_period) for x in streams),
        "HAS_RAGGED_AXES": fits or any(len(y.sizes) > 1 for x in schedules for y in all_axes(x)),
    }
    has_extras = any(x.view.extra_dtypes for x in products)
    has_odd_stores = macros["SCATTERS"] or macros["STORES_PARTIAL"]
    macros["TESTS_PLAIN"] = bool(products) and (has_odd_stores or has_extras)
    members, never = {}, set()
    if not any(x.machine.isa.vector_bytes == 64 for x in schedules):
        macros |= {"HAS_AVX512": False, "PARTIAL_IS_PLAIN": False}
        members["split"] = "0"
    if not scattered:
        never.add("SCATTERED")
    if not fits and not any(x.is_partial for x in every):
        never.add("PARTIAL")
        members["width"] = "LANES"
    if not fits and not any(x.overlaps and x.is_uneven for x in every):
        members["repeated"] = "0"
    if not has_odd_stores and not (has_extras and any(x.is_scattered for x in read)):
        members |= {"all_plain": "true", "runs_are_adjacent": "true"}
    if not any(has_unit_stride(x.beyond) for x in scattered):
        never.add("CHAINED")
        members |= dict.fromkeys(("chain_gap", "chain_count", "chained_vectors"), "0")
    if not any(x.first_stride == 2 for x in scattered):
        members["alternates"] = "false"
    if not any(x.first_stride == 1 for x in scattered):
        members |= {"split": "0", "by_lane128": "false"}
    if not any(has_unit_stride(x.steps) for x in packed) and not any(x.stages_c for x in products):
        members |= {"adjacent": "1", "has_transposes": "false"}
    if not adds and not scales:
        members |= {"reads_result": "false", "is_unscaled": "true", "accumulates": "false"}
    types = {x for y in schedules for x in (*y.key.dtypes, *y.key.extra_dtypes)}
    types |= {sum_type_for(schedule.key.dtypes[C]) for schedule in schedules}
    in_lanes = [x for y in products if y.microkernel for x in y.microkernel.lanes or ()]
    never |= types_other_than([*map(name_of, types), *in_lanes])
    return Assumptions({name: _in_c(x) for name, x in macros.items()}, members, frozenset(never))


def types_other_than(names: Iterable[str]) -> frozenset[str]:
    """Returns the enumerators of the element types that are not among those."""
    return frozenset(_ELEMENT_TYPES).difference(name.upper() for name in names)


def kernel_assumptions(
    key: KernelKey, schedules: Sequence[AnyCpuSchedule], shared: Assumptions
) -> Assumptions:
    """Adds what holds for one kernel, whose launches have these schedules."""
    plans = [schedule.fields() for schedule in schedules]
    macros = {**shared.macros, **formulas(key), "EXPORT": "static", "SHARES_B": "false"}
    members, never = {**shared.members, **_agreed(plans)}, set(shared.never)
    if key.fusion:
        scales = [term["scale"] for plan in plans for term in plan["terms"]]
        macros["SCALES_TERMS"] = _in_c(any(scale != [1, 0] for scale in scales))
        if not any(is_reduced for _, is_reduced in key.fusion.results):
            members |= {"is_reduced": "0", "totals_bytes": "0"}
        return Assumptions(macros, members, frozenset(never))

    products = [x for x in schedules if isinstance(x, CpuSchedule)]
    sums = (prod(int(axis.extent) for axis in x.groups[-1].axes) for x in products)
    macros["SHORT_SUMS"] = _in_c(min(sums) <= MOST_SHORT_STEPS)
    macros["SHARES_B"] = _in_c(any(x.shared_bytes for x in products))
    macros["L3_CORES"] = str(products[0].machine.l3_cores)
    macros["BLOCKS_BATCH"] = _in_c(any(prod(x.groups[0].blocks) > 1 for x in products))
    macros["SPLITS_K"] = _in_c(splits_k := any(x.k_splits > 1 for x in products))
    if not splits_k:
        members["part_bytes"] = "0"
    if all(tuple(y.extent for y in x.groups[-1].axes) == x.groups[-1].blocks for x in products):
        members |= {"resumes": "false", "is_last_k": "true", "partial_block": "0"}
    if key.epilogue != TOTAL or "is_unscaled" in members:
        members["is_identity"] = _in_c(key.epilogue == TOTAL)
    if key.family == "gemm":
        if not any(x.non_temporal for x in products):
            members["non_temporal"] = "false"
            if members.get("is_identity") == "true":
                members["stores_directly"] = "true"
        if not any(any(x.next_tile) for x in products):
            members["next_tile"] = "0"
        if members.get("stages_c") == "true":
            members["stores_directly"] = "true"
        if members.get("interleaves_prefetch") == "false":
            members["is_half_fetched"] = "false"
        if members.get("packs_a") == "false":
            members["unrolled_kc"] = "0"
    elif key.family == "stream":
        # The inner loops read a packed copy in place.
        taken = {OperandAccess.IN_PLACE, *(how for x in products for how in x.access)}
        never |= {how.name for how in OperandAccess if how not in taken}
        if not any(x.shares_b for x in products):
            members["runs_share_b"] = "false"
        if not any(any(x.packs_one_period) for x in products):
            members |= {"packs_one_period": "false", "runs_repeat": "false"}
    else:
        halos = [x.halo for x in products if x.halo]
        # A lone row of an interleaved copy is copied as a scattered one.
        layouts = {RowLayout.SCATTERED_ROW, *(halo.layout for halo in halos)}
        never |= {layout.name for layout in RowLayout if layout not in layouts}
        if len({halo.phases for halo in halos}) == 1:
            members["phases"] = str(halos[0].phases)
        if all(halo.sliding_taps == 1 for halo in halos):
            members["sliding_taps"] = "1"
    return Assumptions(macros, members, frozenset(never))


def _agreed(plans: Sequence[dict[str, object]]) -> dict[str, str]:
    """Returns the switches, and their elements, that have one value in all the plans."""
    members = {}
    for name in (name for name in _SWITCHES if name in plans[0]):
        values = [set(map(_in_c, x)) for x in zip(*(_listed(y[name]) for y in plans), strict=True)]
        if len(every := set[str]().union(*values)) == 1:
            members[name] = every.pop()
        elif len(values) > 1:
            by_tensor = zip("ABC", values, strict=False)
            members |= {f"{name}[{tensor}]": x.pop() for tensor, x in by_tensor if len(x) == 1}
    return members
