"""Refuses a graph that cannot become a loop program, or that is far too much work."""

import math

from einsmith.micro.loops.formulas import is_plain_product
from einsmith.models.graph import Graph, GraphLoop, GraphSum, walk
from einsmith.models.graph import operators as op
from einsmith.models.graph.places import error_in

MAX_NODE_RUNS = 1_000_000
MAX_OPERATIONS = 2_000_000_000


def check_graph(graph: Graph) -> None:
    runs = operations = 0
    for node, repeats in walk(graph):
        what, work = node.operator, sum(x.size for x in node.outputs)
        if isinstance(what, op.Opaque):
            raise ValueError(f"{node.name}: {what.kind} cannot be quantised")
        if isinstance(what, op.Contraction):
            if not is_plain_product(what.statement):
                raise ValueError(f"{node.name}: {what.statement} cannot be quantised")
            work = what.multiply_adds
        elif isinstance(what, op.MaxPool):
            work *= math.prod(what.window)
        rounds = len(what.rounds) if isinstance(what, GraphLoop | GraphSum) else 1
        runs, operations = runs + repeats * rounds, operations + repeats * work
        if runs > MAX_NODE_RUNS or operations > MAX_OPERATIONS:
            limits = f"{MAX_NODE_RUNS:,} operators or {MAX_OPERATIONS:,} operations"
            raise error_in(node.place, f"one inference runs over {limits}, which is the limit")
