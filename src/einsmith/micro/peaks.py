"""Rescales sums of exponentials, as in ProtoNN, whose terms may all be too small for integers.

Taking the largest exponent from each scales all the scores alike, and so changes no label.
"""

from dataclasses import replace
from math import inf

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.builds import with_scores
from einsmith.micro.loops.evaluate import Interpreter, run
from einsmith.micro.loops.lowering import lower
from einsmith.models.graph import Graph, GraphLoop, GraphSum, Node, Tensor
from einsmith.models.graph import operators as op

# A row under this share of the greatest score has too few bits to rank its classes.
_FAINT = 2.0**-9
_FAINT_ROWS = 0.005
_LEAST_PEAK = -128.0  # Below this, exp is zero in float32 too.


def from_the_peak(graph: Graph, rows: Array) -> Graph | None:
    """Subtracts the largest exponent, or returns None if the rows do not need that second pass."""
    label = next((node for node in graph.nodes if graph.outputs[0] in node.outputs), None)
    if not label or label.operator not in (op.ArgMax(), op.Elementwise("positive")):
        return None
    total = next((node for node in graph.nodes if label.inputs[0] in node.outputs), None)
    if (
        not total
        or not isinstance(total.operator, GraphSum)
        or not _is_read_once(graph, total.output)
    ):
        return None
    if not (exponential := _common_factor(total.operator.body)):
        return None
    scores = np.abs(run(Interpreter(np.float64), lower(with_scores(graph)), rows)).max(axis=1)
    if np.mean(scores < _FAINT * scores.max()) <= _FAINT_ROWS:
        return None
    at = graph.nodes.index(total)
    passes = _two_passes(total, total.operator, exponential)
    return replace(graph, nodes=(*graph.nodes[:at], *passes, *graph.nodes[at + 1 :]))


def _reads(graph: Graph) -> list[Tensor]:
    inner = [x for node in graph.nodes for body in node.bodies for x in _reads(body)]
    return [*graph.outputs, *inner, *(x for node in graph.nodes for x in node.inputs)]


def _is_read_once(graph: Graph, tensor: Tensor) -> bool:
    return _reads(graph).count(tensor) == 1


def _common_factor(body: Graph) -> Node | None:
    """Returns the `exp` of one number, if the body's result is a product that has it once."""
    writers = {x: node for node in body.nodes for x in node.outputs}
    factors = list(body.outputs)
    while factors:
        node = writers.get(tensor := factors.pop())
        if not node or not _is_read_once(body, tensor):
            continue
        if node.operator == op.Elementwise("exp") and tensor.size == 1:
            return node
        is_product = isinstance(node.operator, op.Contraction) or node.operator == op.Elementwise(
            "*"
        )
        factors += node.inputs if is_product else ()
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
    nodes = (
        *body.nodes[:at],
        below,
        replace(exponential, inputs=below.outputs),
        *body.nodes[at + 1 :],
    )
    return [
        Node("peak", finding, (start,), (peak,), total.place),
        replace(total, operator=replace(summing, body=replace(body, nodes=nodes))),
    ]
