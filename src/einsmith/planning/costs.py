"""What a list of statements costs on a target, by which the planner chooses among rewrites."""

from collections.abc import Sequence
from math import inf, prod

from einsmith.ir import Fused, Sizes, Statement
from einsmith.ir.layouts import Layouts
from einsmith.ir.sizes import guided
from einsmith.ir.statements import Cascade
from einsmith.planning.independence import independent_runs
from einsmith.planning.lowering import Lowered
from einsmith.planning.padding import PaddingChoice, best_padding
from einsmith.planning.target import Target


def cycles_of(lowered: Lowered, target: Target) -> float:
    workload, statements, layouts, sizes = lowered
    if not target.traits.has_fixed_sizes:
        statements, layouts, sizes = guided((statements, layouts, dict(sizes)))
    written = {output.tensor for statement in statements for output in statement.outputs}
    fresh = written - set(workload.arguments)
    mapping = sum(layouts[name].bytes for name in fresh) * target.traits.fresh_byte_cycles
    return mapping + cycles_in_sequence(statements, sizes, layouts, target)


def cycles_in_sequence(
    statements: Sequence[Statement | Fused],
    sizes: Sizes,
    layouts: Layouts,
    target: Target,
    limit: float = inf,
) -> float:
    """Returns infinity as soon as pieces of one statement are seen to pass `limit`."""
    works = [multiplications_in([statement], sizes) for statement in statements]
    launches: dict[int, int] = {}
    total, left, traits = 0.0, sum(works), target.traits
    for at in sorted(range(len(works)), key=lambda at: -works[at]):
        cycles, launches[at], *_ = _alone(statements[at], sizes, layouts, target)
        total, left = total + cycles, left - works[at]
        # No piece runs at a better rate than the largest.
        least_left = left * cycles / max(1, works[at]) if len(launches) == 1 and left else 0
        if total + least_left > limit:
            return inf
    total += sum(launches.values()) * traits.launch_cycles
    if traits.joined_cycles is not None:
        for run in independent_runs(statements, sizes):
            joined = max(0, sum(launches[at] == 1 for at in run) - 1)
            total += joined * (traits.joined_cycles - traits.launch_cycles)
    return total


def multiplications_in(statements: Sequence[Statement | Fused], sizes: Sizes) -> int:
    terms = [term for x in statements if isinstance(x, Statement) for term in x.terms]
    return sum(prod(sizes[index] for index in term.indices) for term in terms)


def _alone(
    statement: Statement | Fused, sizes: Sizes, layouts: Layouts, target: Target
) -> PaddingChoice:
    if isinstance(statement, Cascade):
        return PaddingChoice(statement.cycles)
    if isinstance(statement, Fused):
        return PaddingChoice(target.kernel_cycles(statement, sizes, layouts))
    if not statement.terms:
        return PaddingChoice(target.general_cycles(statement, layouts))
    best = best_padding(statement, sizes, layouts, target)
    return best._replace(cycles=best.cycles + target.wasted_cycles(statement, sizes, layouts))
