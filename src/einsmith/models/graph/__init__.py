"""Defines a model's operators, loops and conditionals, whose products hold `ir` statements."""

from einsmith.models.graph.graphs import (
    Branch,
    Graph,
    GraphLoop,
    GraphSum,
    Node,
    State,
    Tensor,
    walk,
)
from einsmith.models.graph.operators import Contraction, Opaque

__all__ = [
    "Branch",
    "Contraction",
    "Graph",
    "GraphLoop",
    "GraphSum",
    "Node",
    "Opaque",
    "State",
    "Tensor",
    "walk",
]
