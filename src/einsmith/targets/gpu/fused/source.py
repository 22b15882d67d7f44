"""Prints what is particular to one fused kernel: its constants, and a struct for each part."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from einsmith.ir import Constant
from einsmith.planning.fused_view import FusedProduct
from einsmith.targets.epilogues import expression_text, joined, name_of_leaf
from einsmith.targets.gpu.fused.choose import K_BITS, THREADS, TILE_K
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.schedule import Enumerator, Fields
from einsmith.targets.gpu.types import INFINITY, type_name


def constants_of(schedule: GpuFusedSchedule) -> Fields:
    candidate, view = schedule.candidate, schedule.view
    problem, (threads, own) = candidate.problem, schedule.epilogue_bits
    return {
        "Sum": view.sum_type,
        "Accumulator": np.dtype(float) if problem.uses_mma else view.sum_type,
        "Index": np.dtype(np.int64 if schedule.is_wide else np.int32),
        "INSTRUCTION": Enumerator("Instruction", "MMA_FLOAT64" if problem.uses_mma else "FMA"),
        "COPIES_ASYNC": schedule.device.copies_async,
        "THREADS": THREADS,
        "BLOCKS_PER_SM": candidate.resident,
        "RANK": len(view.indices),
        "K_RANK": schedule.k_rank,
        "TENSORS": len(schedule.tensors),
        "GROUPS": len(problem.groups),
        "TERMS": len(schedule.terms),
        "OUTER_TERMS": len(problem.outer),
        "SUMS": view.sum_count,
        "READS": len(view.reads),
        "RESULTS": len(view.results),
        "TILES": len(problem.tiled_sums),
        "TILE_POINTS": 1 << sum(candidate.bits),
        "STAGE_ELEMENTS": candidate.stage_rows * TILE_K,
        "BLOCKS_IN_WARP": candidate.warp_blocks,
        "REDUCED_INDICES": _mask(view.reduced),
        "REDUCED_THREADS": _mask(at for at, bit in enumerate(threads) if bit.axis in view.reduced),
        "POINTS_IN_TOTAL": 1 << sum(bit.axis in view.reduced for bit in own),
    }


def structure_of(schedule: GpuFusedSchedule) -> str:
    """Prints the terms, reads and results. The sums that have a tile are numbered first."""
    candidate, view = schedule.candidate, schedule.view
    order = list(dict.fromkeys([*candidate.problem.tiled_sums, *range(view.sum_count)]))
    threads, own = schedule.epilogue_bits
    lines = [
        "/* This kernel's structure. */",
        "DEVICE int block_bits(int index) {",
        f"    constexpr int BITS[] = {{{', '.join(map(str, (*candidate.bits, K_BITS)))}}};",
        "    return BITS[index];",
        "}",
        "",
    ]
    for name, bits in (("Thread", threads), ("Own", own)):
        lines.append(f"using {name}Codes = {_spread(map(schedule.code, bits))};")
        lines.append(
            f"using {name}Offsets = {_spread(schedule.tile_offsets[bit] for bit in bits)};"
        )
    lines += [
        "",
        *_groups(schedule, order),
        *_terms(schedule, order),
        *_reads_and_results(schedule),
    ]

    renumbered = {f"sums[{old}]": f"sums[{new}]" for new, old in enumerate(order)}
    lines += [
        "",
        "DEVICE void evaluate([[maybe_unused]] const Sum *sums, [[maybe_unused]] const Sum *reads,",
        "                     [[maybe_unused]] const Call &call, Sum *values) {",
    ]
    tests = _tests_of_absence(schedule)
    for at, result in enumerate(view.results):
        value = expression_text(
            result.value,
            INFINITY,
            lambda leaf: renumbered.get(name := name_of_leaf(leaf), name),
            lambda leaf: tests[name_of_leaf(leaf)],
        )
        lines.append(f"    values[{at}] = {value};")
    return "\n".join([*lines, "}", ""])


def _tests_of_absence(schedule: GpuFusedSchedule) -> dict[str, str]:
    view, (*firsts, first_read) = schedule.view, schedule.first_tensors
    terms = defaultdict(list)
    for product, first in zip(view.products, firsts, strict=True):
        factors = [f"!call.tensors[{first + at}]" for at in range(len(product.factors))]
        terms[f"sums[{product.sum}]"].append(joined(True, factors))
    reads = {f"reads[{at}]": f"!call.tensors[{first_read + at}]" for at in range(len(view.reads))}
    return reads | {
        name: joined(False, each) if each[1:] else each[0] for name, each in terms.items()
    }


def _groups(schedule: GpuFusedSchedule, order: list[int]) -> Iterable[str]:
    candidate = schedule.candidate
    for at, (group, layout) in enumerate(
        zip(candidate.problem.groups, candidate.layouts, strict=True)
    ):
        rows, columns = (
            _spread(schedule.tile_offsets[bit] for bit in x) for x in schedule.sides(group)
        )
        numbers = {"tile": order.index(group.sum), **layout._asdict()}
        yield from _struct(
            f"TermGroup<{at}>",
            "static constexpr int "
            + ", ".join(f"{x.upper()} = {n}" for x, n in numbers.items())
            + ";",
            f"using Rows = {rows};",
            f"using Columns = {columns};",
        )


def _terms(schedule: GpuFusedSchedule, order: list[int]) -> Iterable[str]:
    for at, (group, product, factors, first) in enumerate(schedule.terms):
        members = [f"static constexpr int GROUP = {group};", _scale(product)]
        sides = schedule.sides(schedule.candidate.problem.groups[group])
        for name, side, factor in zip("AB", sides, factors, strict=True):
            codes, offsets = zip(*schedule.copy_order(side, product, factor), strict=True)
            members += [
                f"using {name} = {_tensor(schedule, None if factor is None else first + factor)};",
                f"using CodesOf{name} = {_spread(codes)};",
                f"using OffsetsOf{name} = {_spread(offsets)};",
            ]
        yield from _struct(f"Term<{at}>", *members)
    products = zip(schedule.view.products, schedule.first_tensors, strict=False)
    for at, (product, first) in enumerate(x for x in products if not x[0].depth):
        yield from _struct(
            f"Outer<{at}>",
            f"static constexpr int SUM = {order.index(product.sum)};",
            _scale(product),
            f"using A = {_tensor(schedule, first)};",
            f"using B = {_tensor(schedule, first + 1 if product.factors[1:] else None)};",
        )


def _reads_and_results(schedule: GpuFusedSchedule) -> Iterable[str]:
    view, first = schedule.view, schedule.first_tensors[-1]
    for at in range(len(view.reads)):
        yield f"template <> struct Read<{at}> : {_tensor(schedule, first + at)} {{}};"
    for at, result in enumerate(view.results):
        flags = f"IS_REDUCED = {result.is_reduced}, ACCUMULATES = {result.accumulates}"
        yield from _struct(
            f"Written<{at}> : {_tensor(schedule, first + len(view.reads) + at)}",
            f"static constexpr bool {flags.replace('True', 'true').replace('False', 'false')};",
        )


def _struct(head: str, *members: str) -> list[str]:
    return [f"template <> struct {head} {{", *(f"    {member}" for member in members), "};"]


def _scale(product: FusedProduct) -> str:
    value = expression_text(Constant(product.scale), INFINITY)
    return f"static DEVICE Sum scale() {{ return {value}; }}"


def _tensor(schedule: GpuFusedSchedule, number: int | None) -> str:
    if number is None:
        return "Tensor<Sum, -1, 0>"
    tensor = schedule.tensors[number]
    return f"Tensor<{type_name(tensor.dtype)}, {number}, {_mask(tensor.spans):#b}>"


def _spread(tile_offsets: Iterable[int]) -> str:
    return f"Spread<{', '.join(map(hex, tile_offsets))}>"


def _mask(numbers: Iterable[int]) -> int:
    return sum(1 << at for at in numbers)
