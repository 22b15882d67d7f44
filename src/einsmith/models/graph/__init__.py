"""Whole models: operators, loops and conditionals, whose products hold `ir` statements."""

from einsmith.models.graph.graphs import Branch, Graph, Loop, Node, Sum, Tensor, walk
from einsmith.models.graph.operators import Contraction, Opaque

__all__ = ["Branch", "Contraction", "Graph", "Loop", "Node", "Opaque", "Sum", "Tensor", "walk"]
