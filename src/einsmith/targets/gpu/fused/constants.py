"""The fused kernel's constants, which describe each term, read and result as a type."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from einsmith.ir import Constant
from einsmith.planning.fused_view import FusedProduct
from einsmith.targets.epilogues import joined, name_of_leaf
from einsmith.targets.gpu.declarations import CppType, MemberFunction
from einsmith.targets.gpu.fused.choose import K_BITS, THREADS, TILE_K
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.schedule import Enumerator, Fields
from einsmith.targets.gpu.types import epilogue_text, type_name


def fused_constants(schedule: GpuFusedSchedule) -> Fields:
    problem, view, (threads, own) = schedule.problem, schedule.view, schedule.epilogue_bits
    # The sums that have a tile are numbered first.
    order = list(dict.fromkeys([*problem.tiled_sums, *range(view.sum_count)]))
    first_read, bits = schedule.first_tensors[-1], ", ".join(map(str, (*schedule.bits, K_BITS)))
    results = (
        f"Result<{_tensor(schedule, at).spelling}" + f", {x.is_reduced}, {x.accumulates}>".lower()
        for at, x in enumerate(view.results, first_read + len(view.reads))
    )
    return {
        "Sum": view.sum_type,
        "Accumulator": np.dtype(float) if problem.uses_mma else view.sum_type,
        "Index": np.dtype(np.int64 if schedule.is_wide else np.int32),
        "INSTRUCTION": Enumerator("Instruction", "MMA_FLOAT64" if problem.uses_mma else "FMA"),
        "COPIES_ASYNC": schedule.device.copies_async,
        "THREADS": THREADS,
        "BLOCKS_PER_SM": schedule.resident,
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
        "TILE_POINTS": 1 << sum(schedule.bits),
        "STAGE_ELEMENTS": schedule.stage_rows * TILE_K,
        "BLOCKS_IN_WARP": schedule.warp_blocks,
        "REDUCED_INDICES": _mask(view.reduced),
        "REDUCED_THREADS": _mask(at for at, bit in enumerate(threads) if bit.axis in view.reduced),
        "POINTS_IN_TOTAL": 1 << sum(bit.axis in view.reduced for bit in own),
        "ThreadCodes": _spread(map(schedule.code, threads)),
        "ThreadOffsets": _spread(schedule.tile_offsets[bit] for bit in threads),
        "OwnCodes": _spread(map(schedule.code, own)),
        "OwnOffsets": _spread(schedule.tile_offsets[bit] for bit in own),
        **_numbered("Group", _groups(schedule, order)),
        **_numbered("Term", _terms(schedule)),
        **_numbered("OuterTerm", _outer_terms(schedule, order)),
        "Reads": _list(_tensor(schedule, first_read + x).spelling for x in range(len(view.reads))),
        "Results": _list(results),
        "block_bits": MemberFunction(_BLOCK_BITS.format(bits)),
        "evaluate": _evaluate(schedule, order),
    }


_BLOCK_BITS = """\
static DEVICE int block_bits(int index) {{
    constexpr int BITS[] = {{{}}};
    return BITS[index];
}}"""

_EVALUATE = """\
template <class Call>
static DEVICE void evaluate(const Sum *sums, const Sum *reads, const Call &call, Sum *values) {{
{}}}"""


def _evaluate(schedule: GpuFusedSchedule, order: list[int]) -> MemberFunction:
    renumbered = {f"sums[{old}]": f"sums[{new}]" for new, old in enumerate(order)}
    tests = _tests_of_absence(schedule)
    values = (
        epilogue_text(
            result.value,
            lambda leaf: renumbered.get(name := name_of_leaf(leaf), name),
            lambda leaf: tests[name_of_leaf(leaf)],
        )
        for result in schedule.view.results
    )
    lines = (f"    values[{at}] = {value};\n" for at, value in enumerate(values))
    return MemberFunction(_EVALUATE.format("".join(lines)))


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


def _groups(schedule: GpuFusedSchedule, order: list[int]) -> Iterator[Fields]:
    for group, layout in zip(schedule.problem.groups, schedule.layouts, strict=True):
        rows, columns = (
            _spread(schedule.tile_offsets[x] for x in y) for y in schedule.sides(group)
        )
        sizes = {name.upper(): size for name, size in layout._asdict().items()}
        yield {"TILE": order.index(group.sum), **sizes, "Rows": rows, "Columns": columns}


def _terms(schedule: GpuFusedSchedule) -> Iterator[Fields]:
    for group, product, factors, first in schedule.terms:
        members: Fields = {"GROUP": group, "scale": _scale(product)}
        sides = schedule.sides(schedule.problem.groups[group])
        for name, side, factor in zip("AB", sides, factors, strict=True):
            codes, offsets = zip(*schedule.copy_order(side, product, factor), strict=True)
            members[name] = _tensor(schedule, None if factor is None else first + factor)
            members[f"CodesOf{name}"] = _spread(codes)
            members[f"OffsetsOf{name}"] = _spread(offsets)
        yield members


def _outer_terms(schedule: GpuFusedSchedule, order: list[int]) -> Iterator[Fields]:
    for product, first in zip(schedule.view.products, schedule.first_tensors, strict=False):
        if not product.k_axes:
            yield {
                "SUM": order.index(product.sum),
                "scale": _scale(product),
                "A": _tensor(schedule, first),
                "B": _tensor(schedule, first + 1 if product.factors[1:] else None),
            }


def _numbered(name: str, structs: Iterable[Fields]) -> Fields:
    """Returns the structs under numbered names, and then the list of them."""
    named: Fields = {f"{name}{at}": members for at, members in enumerate(structs)}
    return named | {f"{name}s": _list(named)}


def _list(types: Iterable[str]) -> CppType:
    return CppType(f"List<{', '.join(types)}>")


def _scale(product: FusedProduct) -> MemberFunction:
    value = epilogue_text(Constant(product.scale))
    return MemberFunction(f"static DEVICE Sum scale() {{ return {value}; }}")


def _tensor(schedule: GpuFusedSchedule, number: int | None) -> CppType:
    if number is None:
        return CppType("Tensor<Sum, -1, 0>")
    tensor = schedule.tensors[number]
    return CppType(f"Tensor<{type_name(tensor.dtype)}, {number}, {_mask(tensor.spans):#b}>")


def _spread(places: Iterable[int]) -> CppType:
    return CppType(f"Spread<{', '.join(map(hex, places))}>")


def _mask(numbers: Iterable[int]) -> int:
    return sum(1 << at for at in numbers)
