"""Explains a fused step, on any target."""

from collections.abc import Iterable, Sequence

from einsmith.ir import Fused
from einsmith.planning.fused_view import FusedView
from einsmith.reports.explanation.report import Lines, prediction_lines, verdict
from einsmith.reports.facts import Facts


def fused_facts(
    fused: Fused,
    view: FusedView,
    blocks: Sequence[int],
    groups: Iterable[tuple[Iterable[int], Sequence[int]]],
) -> Facts:
    """Each of `groups` has the indices of its rows, and its terms by number."""
    terms = [(each.output.tensor, term) for each in fused.sums for term in each.terms]
    described = []
    for rows, numbers in groups:
        own = [view.indices[at] for at in sorted(rows)]
        described.append(
            {
                "sum": terms[numbers[0]][0],
                "rows": own,
                "columns": [
                    x for x, n in zip(view.indices, blocks, strict=True) if x not in own and n > 1
                ],
                "k": sum(view.products[at].k_extent for at in numbers),
                "terms": [" * ".join(x.tensor for x in terms[at][1].factors) for at in numbers],
            }
        )
    return {
        "kernel": "fused",
        "tile": {
            index: [n, extent]
            for index, n, extent in zip(view.indices, blocks, view.extents, strict=True)
        },
        "groups": described,
        "flops": view.multiply_adds * (8 if view.sum_type.kind == "c" else 2),
    }


def fused_lines(step: Facts) -> Lines:
    yield "route", f"our fused kernel, on {step['machine']}"
    yield "tile", " x ".join(f"{x} {block}/{extent}" for x, (block, extent) in step["tile"].items())
    for at, group in enumerate(step["groups"]):
        sides = " by ".join(",".join(group[side]) or "1" for side in ("rows", "columns"))
        text = f"{group['sum']}: {sides}, K of {group['k']}: {', '.join(group['terms'])}"
        yield "" if at else "groups", text
    yield from step["choices"].items()
    yield from prediction_lines(step)
    for at, other in enumerate(step["rejected"]):
        yield "" if at else "rejected", f"{other['idea']}: {verdict(other, step)}"
