"""Rescales sums of exponentials, as in ProtoNN, whose terms may all be too small for integers.

Taking the largest exponent from each scales all the scores alike, and so changes no label.
"""

from dataclasses import replace
from math import inf

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.evaluate import in_floats
from einsmith.micro.program.lowering import lower
from einsmith.models.graph import Graph, GraphLoop, GraphSum, Node, Tensor
from einsmith.models.graph import operators as op

# A row under this share of the greatest score has too few bits to rank its classes.
_FAINT = 2.0**-9
_FAINT_ROWS = 0.005
_LEAST_PEAK = -128.0  # Below this, exp is zero in float32 too.


def scores_of(graph: Graph) -> Tensor | None:
    """Returns the tensor that the graph's label is taken from, if there is one."""
    deciding = (x for x in graph.nodes if x.operator in (op.ArgMax(), op.Elementwise("positive")))
    return next((x.inputs[0] for x in deciding if x.outputs == graph.outputs), None)


def from_the_peak(graph: Graph, rows: Array) -> Graph | None:
    """Subtracts the largest exponent, or returns None if the rows do not need that second pass."""
    scores = scores_of(graph)
    total = next((node for node in graph.nodes if scores in node.outputs), None)
    if not (total and isinstance(total.operator, GraphSum)):
        return None
    exponential = _common_factor(total.operator.body)
    if not exponential or graph.reads.count(total.output) > 1:
        return None
    peaks = abs(in_floats(lower(replace(graph, outputs=total.outputs)), rows)).max(axis=1)
    if np.mean(peaks < _FAINT * peaks.max()) <= _FAINT_ROWS:
        return None
    at = graph.nodes.index(total)
    passes = _two_passes(total, total.operator, exponential)
    return replace(graph, nodes=(*graph.nodes[:at], *passes, *graph.nodes[at + 1 :]))


def _common_factor(body: Graph) -> Node | None:
    """Returns the `exp` of one number, if the body's result is a product that has it once."""
    writers = {x: node for node in body.nodes for x in node.outputs}
    factors = list(body.outputs)
    while factors:
        node = writers.get(tensor := factors.pop())
        if not node or body.reads.count(tensor) > 1:
            continue
        if node.operator == op.Elementwise("exp") and tensor.size == 1:
            return node
        if isinstance(node.operator, op.Contraction) or node.operator == op.Elementwise("*"):
            factors += node.inputs
    return None


def _two_passes(total: Node, summing: GraphSum, exponential: Node) -> list[Node]:
    (exponent,), body = exponential.inputs, summing.body
    at = body.nodes.index(exponential)

    def step(name: str, what: op.Elementwise | op.Clip, *inputs: Tensor) -> Node:
        return Node(name, what, inputs, (Tensor(name, exponent.shape),), exponential.place)

    so_far, peak = Tensor("peak", exponent.shape), Tensor("peak", exponent.shape)
    start = replace(peak, values=np.full(exponent.shape, _LEAST_PEAK))
    above = step("above", op.Elementwise("-"), exponent, so_far)
    gain = step("gain", op.Clip(0, inf), above.output)
    higher = step("peak", op.Elementwise("+"), so_far, gain.output)
    nodes = (*body.nodes[:at], above, gain, higher)
    finding = GraphLoop(summing.rounds, Graph((*body.inputs, so_far), nodes, higher.outputs))

    below = step("below", op.Elementwise("-"), exponent, peak)
    lowered = replace(exponential, inputs=below.outputs)
    nodes = (*body.nodes[:at], below, lowered, *body.nodes[at + 1 :])
    return [
        Node("peak", finding, (start,), (peak,), total.place),
        replace(total, operator=replace(summing, body=replace(body, nodes=nodes))),
    ]
