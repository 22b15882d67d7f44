"""Lists the other good orders in which to multiply a few operands."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import TypeAlias

from einsmith.ir import Statement, Term
from einsmith.planning.order import Strategy, as_steps
from einsmith.planning.ordering.trees import Path
from einsmith.planning.pairwise import split_into_pairs
from einsmith.planning.temporaries import Tensors

MOST_OPERANDS = 6
ELEMENT_COST = 12  # An intermediate's element that stays in cache costs so many multiply-adds.
_SLACK = 1.6  # The kernels' efficiency can make up for this many times the least cost.

_Tree: TypeAlias = "int | tuple[_Tree, _Tree]"


def other_orders(
    pairs: Sequence[Statement], tensors: Tensors, count: int
) -> Iterator[list[Statement]]:
    """Yields those of the `count` cheapest ways to make the product that are not `pairs`."""
    made, output = {x.output.tensor for x in pairs}, pairs[-1].output
    factors = tuple(x for pair in pairs for x in pair.factors if x.tensor not in made)
    product = Statement(output, (Term(factors),))
    strides = {x.tensor: tensors.layouts[x.tensor].strides for x in (*factors, output)}
    trees = _cheapest_trees(product, tensors, count)
    for cost, tree in trees:
        if cost <= _SLACK * trees[0][0]:
            _add_steps(tree, path := Path(), len(factors))
            strategy = Strategy(steps=tuple(as_steps(path, len(factors))))
            order = split_into_pairs(
                product, tensors.sizes, strides, strategy, lambda x: tensors.nested(x, output)
            )
            if _spaces(order) != _spaces(pairs):
                yield order


def _spaces(statements: Sequence[Statement]) -> set[frozenset[str]]:
    return {frozenset(statement.terms[0].indices) for statement in statements}


def _cheapest_trees(product: Statement, tensors: Tensors, count: int) -> list[tuple[int, _Tree]]:
    """Keeps the cheapest few trees of each subset of the operands."""
    unions, output = [frozenset[str]()], frozenset(product.output.indices)
    for factor in product.factors:
        unions += [union.union(factor.indices) for union in unions]
    whole, extent = len(unions) - 1, tensors.sizes.__getitem__
    kept = [union & (unions[whole ^ at] | output) for at, union in enumerate(unions)]
    trees: dict[int, list[tuple[int, _Tree]]] = {}
    for subset in range(1, whole + 1):
        first = others = subset & (subset - 1)  # The lowest member stays in the second part.
        storage = ELEMENT_COST * prod(map(extent, kept[subset]))
        options: list[tuple[int, _Tree]] = [] if others else [(0, subset.bit_length() - 1)]
        while first:
            left, right = trees[subset ^ first], trees[first]
            cost = storage + prod(map(extent, kept[first] | kept[subset ^ first]))
            options += [(cost + x + y, (a, b)) for x, a in left for y, b in right]
            first = (first - 1) & others
        trees[subset] = sorted(options, key=lambda option: option[0])[:count]
    return trees[whole]


def _add_steps(tree: _Tree, path: Path, operands: int) -> int:
    """Returns the number of the tree's result."""
    if isinstance(tree, int):
        return tree
    path.append((_add_steps(tree[0], path, operands), _add_steps(tree[1], path, operands)))
    return operands + len(path) - 1
