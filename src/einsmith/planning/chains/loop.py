"""Builds the parallel loop of a chain whose tiles have been chosen."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir import Affine, Fused, Statement, Term
from einsmith.planning.loops import LoopBuilder, Tile, tile_of
from einsmith.planning.plan import PlanNode, in_order
from einsmith.planning.rewriting import clearing, substitute, substituted
from einsmith.planning.temporaries import Tensors
from einsmith.planning.view import index_strides

Arrange = Callable[[list[Statement | Fused]], PlanNode]


class ChainTiling(NamedTuple):
    """Every statement of a chain has the tiled indices, and its `own` tensors hold just one tile.

    A result that sums over a tiled index is made in parts, each by one thread from the tiles in one
    span. A last step adds up the parts in a fixed order.
    """

    own: Collection[str]
    blocks: Mapping[str, int]
    spans: Mapping[str, int]  # A thread claims so much of each index at a time.


def as_loop(
    chain: list[Statement], tiling: ChainTiling, loops: LoopBuilder, arrange: Arrange
) -> PlanNode:
    tensors, (own, blocks, spans) = loops.tensors, tiling
    chain, totals = _in_parts(chain, spans, tensors)

    def span_body(span: Tile) -> PlanNode:
        parts = {_part(x): Affine((), span[x].offset // spans[x]) for x in spans}
        within = [(name, blocks[x]) for x in spans for name, _ in span[x].terms]
        inner = {name: block for name, block in within if tensors.sizes[name] > block}
        statements = [substituted(statement, parts) for statement in chain]
        sums = [x.output for x in statements if inner and x.output.tensor in totals]
        statements = [replace(x, accumulates=True) if x.output in sums else x for x in statements]

        def tile_body(tile: Tile) -> PlanNode:
            tile = {index: substitute(subscript, tile) for index, subscript in span.items()}
            return arrange([*tile_of(statements, tile, own, tensors)])

        start = arrange([substituted(clearing(x), span) for x in sums])
        return in_order([start, loops.in_order(inner, tile_body)])

    return in_order([loops.parallel(spans, span_body), arrange([*totals.values()])])


def _in_parts(
    chain: list[Statement], spans: Mapping[str, int], tensors: Tensors
) -> tuple[list[Statement], dict[str, Statement]]:
    """Sends each sum over a tiled index to parts. Returns too the statement that adds up each."""
    statements, totals = [], {}
    for statement in chain:
        output = statement.output
        if summed := [index for index in spans if index not in output.indices]:
            tensors.sizes.update({_part(x): ceil_div(tensors.sizes[x], spans[x]) for x in summed})
            steps = index_strides(output, tensors.layouts[output.tensor].strides)
            kept = [index for index in output.indices if index in statement.terms[0].indices]
            kept.sort(key=lambda index: -abs(steps[index]))
            parts = tensors.nested([*map(_part, summed), *kept], output, "parts")
            totals[parts.tensor] = replace(statement, terms=(Term((parts,)),))
            statement = Statement(parts, statement.terms)
        statements.append(statement)
    return statements, totals


def _part(index: str) -> str:
    return f"{index}'part"
