"""Finds a product that a chain has several times, so that it is computed once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import combinations
from math import prod

from einsmith.ir import Access, Affine, Sizes, Statement, Term
from einsmith.planning.order import Network, Strategy
from einsmith.planning.pairwise import Order, plan_path
from einsmith.planning.rewriting import substitute_in

MOST_FACTORS = 24  # Each repeat costs a search for the order of the rest.

Factors = tuple[Access, ...]
Occurrence = tuple[tuple[int, int], Order]  # It has two factors' places, and the indices kept.


def with_repeats_once(
    factors: Factors,
    output: Access,
    sizes: Sizes,
    strategy: Strategy,
    declare: Callable[[Order], Access],
) -> tuple[list[Statement], Factors]:
    """Returns the repeated products that save arithmetic, and the factors that are then left."""
    if len(factors) > MOST_FACTORS or strategy.steps is not None:
        return [], factors
    # What is read twice cannot be sliced, so it must be no larger than what exists anyway.
    most = max(_points(x.indices, sizes) for x in (*factors, output))
    most = min(most, strategy.memory_limit or most)
    statements, spent = list[Statement](), 0
    options: list[tuple[int, list[Statement], Factors]] = [(0, [], factors)]
    while found := _costliest_repeat(factors, output, sizes, most):
        (places, kept), *_ = found
        term, shared = Term(tuple([factors[at] for at in places])), declare(kept)
        statements = [*statements, Statement(shared, (term,))]
        used = {at for places, _ in found for at in places}
        factors = (
            *(replace(shared, subscripts=tuple(map(Affine.of, own))) for _, own in found),
            *(x for at, x in enumerate(factors) if at not in used),
        )
        options.append((spent := spent + _points(term.indices, sizes), statements, factors))
    if options[1:]:
        options.sort(key=lambda x: x[0] + _multiplications(x[2], output, sizes, strategy))
    return options[0][1:]


def _points(indices: Sequence[str] | frozenset[str], sizes: Sizes) -> int:
    return prod([sizes[index] for index in indices])


def _multiplications(factors: Factors, output: Access, sizes: Sizes, strategy: Strategy) -> int:
    network, path = plan_path(Statement(output, (Term(factors),)), sizes, strategy)
    for pair in path:
        network.join(*pair)
    return sum(_points(network.tensors[x] | network.tensors[y], sizes) for x, y in path)


def _costliest_repeat(
    factors: Factors, output: Access, sizes: Sizes, most_elements: int
) -> list[Occurrence]:
    """Returns pairs of factors that are the same but for their indices' names, and share none."""
    network = Network([frozenset(x.indices) for x in factors], frozenset(output.indices))
    alike: dict[Hashable, list[Occurrence]] = defaultdict(list)
    for pair in combinations(range(len(factors)), 2):
        wanted = network.wanted_beyond(pair)
        if _points(wanted, sizes) > most_elements:
            continue
        for places in (pair, pair[::-1]):
            own = [factors[at] for at in places]
            indices = Term(tuple(own)).indices
            numbered = {index: Affine.of(str(at)) for at, index in enumerate(indices)}
            renamed = [substitute_in(x, numbered) for x in own]
            found = alike[(*renamed, *[(sizes[x], x in wanted) for x in indices])]
            if not any(at in earlier for earlier, _ in found for at in pair):
                found.append((places, tuple([x for x in indices if x in wanted])))

    def saving(found: list[Occurrence]) -> int:
        indices = Term(tuple([factors[at] for at in found[0][0]])).indices
        return (len(found) - 1) * _points(indices, sizes)

    return max((x for x in alike.values() if x[1:]), key=saving, default=[])
