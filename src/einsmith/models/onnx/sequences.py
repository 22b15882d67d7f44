"""Reads recurrent layers and attention as their matrix products, with opaque nodes between."""

from math import prod

import numpy as np

from einsmith.models.graph import Graph, GraphLoop, Node, Tensor
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.products import LabelledTensor, contract


def _product(call: OnnxCall, part: str, x: LabelledTensor, w: LabelledTensor, output: str) -> Node:
    product = contract([x, w], output, x.tensor.dtype)
    result = call.temporary(part, product.shapes["y"], x.tensor.dtype)
    return call.node(product, [x.tensor, w.tensor], [result], part)


def recurrent(call: OnnxCall, gates: int) -> list[Node]:
    """Converts a recurrent layer.

    All steps' inputs are projected at once, and the two directions are a batch axis.
    """
    x, w, r = (call.input(at, rank=3).tensor for at in range(3))
    directions, _, hidden = r.shape
    if r.shape[1] != gates * hidden or w.shape != (*r.shape[:2], x.shape[2]):
        raise ValueError(f"weights of shapes {w.shape} and {r.shape} do not fit {x.shape}")
    is_batch_first = call.attribute("layout", 0)
    steps, batch = x.shape[1::-1] if is_batch_first else x.shape[:2]
    labels = "ndk" if is_batch_first else "dnk"
    last = (batch, directions, hidden) if is_batch_first else (directions, batch, hidden)
    every = (batch, steps, directions, hidden) if is_batch_first else (steps, *last)
    shapes = [every, last, last][: 3 if call.kind == "LSTM" else 2]

    def state(role: str) -> list[Tensor]:
        return [call.temporary(f"{role}{at}", shape, x.dtype) for at, shape in enumerate(shapes)]

    rows = LabelledTensor(x, "nk", (steps * batch, x.shape[2]))
    columns = LabelledTensor(w, "mk", (directions * gates * hidden, x.shape[2]))
    projection = _product(call, "input", rows, columns, "nm")
    given = [value.tensor for value in call.inputs[5:7] if value]
    nodes = [projection, call.opaque_part("state", given, state("initial"))]

    counter, before = call.temporary("step", (), np.dtype(np.int64)), state("before")
    others = [value.tensor for at in (3, 4, 7) if (value := call.optional(at))]
    known = [counter, projection.output, *before, *others]
    previous = LabelledTensor(before[1], labels)
    if call.kind == "GRU" and not call.attribute("linear_before_reset"):
        # The candidate's product needs the reset gate, so it comes after the other two.
        both = call.temporary("gate_weights", (directions, 2 * hidden, hidden), x.dtype)
        third = call.temporary("candidate_weights", (directions, hidden, hidden), x.dtype)
        nodes.append(call.opaque_part("split", [r], [both, third]))
        first = _product(call, "recurrence", previous, LabelledTensor(both, "dmk"), "dnm")
        reset = call.temporary("reset", last, x.dtype)
        second = _product(
            call, "candidate", LabelledTensor(reset, labels), LabelledTensor(third, "dmk"), "dnm"
        )
        body = [first, call.opaque_part("reset", [first.output, *known], [reset]), second]
    else:
        body = [_product(call, "recurrence", previous, LabelledTensor(r, "dmk"), "dnm")]
    body.append(call.opaque_part("gates", [*(y.output for y in body), *known], state("after")))
    loop = GraphLoop(range(steps), Graph((counter, *before), tuple(body), body[-1].outputs))
    outputs = [call.output(at, shape, x.dtype) for at, shape in enumerate(shapes)]
    return [*nodes, call.node(loop, nodes[1].outputs, outputs)]


def attention(call: OnnxCall) -> list[Node]:
    """Converts Attention, in which several heads of queries may share one of keys and values."""
    q, k, v = (call.input(at, rank=len(call.input(0).shape)).tensor for at in range(3))
    is_flat = len(q.shape) == 3
    if is_flat:
        heads, shared = call.attribute("q_num_heads", 0), call.attribute("kv_num_heads", 0)
        (batch, queries, _), keys = q.shape, k.shape[1]
    else:
        (batch, heads, queries, _), (_, shared, keys, _) = q.shape, k.shape
    if min(heads, shared) < 1 or heads % shared:
        raise ValueError(f"{heads} heads of queries cannot share {shared} of keys")
    width, depth = (x.shape[-1] // (shared if is_flat else 1) for x in (k, v))
    nodes = []
    past = [value.tensor for value in call.inputs[4:6] if value]
    keys_order, values_order = ("bmhk", "bkhm") if is_flat else ("bhmk", "bhkm")
    axes = (batch, keys, shared) if is_flat else (batch, shared, keys)
    keyed = LabelledTensor(k, keys_order, (*axes, width))
    valued = LabelledTensor(v, values_order, (*axes, depth))
    if (prod(keyed.shape), prod(valued.shape)) != (k.size, v.size):
        raise ValueError(f"keys of shape {k.shape} do not fit values of shape {v.shape}")
    if past or any(call.proto.output[1:3]):
        keys += call.input(4, rank=4).shape[2] if past else 0
        reads = [k, v, *past]
        k = call.output(1, (batch, shared, keys, width), k.dtype)
        v = call.output(2, (batch, shared, keys, depth), v.dtype)
        nodes.append(call.opaque_part("cache", reads, [k, v]))
        if past:
            keyed, valued = LabelledTensor(k, "bhmk"), LabelledTensor(v, "bhkm")
    extents = {"b": batch, "h": shared, "g": heads // shared, "n": queries, "k": width}
    order = "bnhg" if is_flat else "bhgn"
    asked = LabelledTensor(q, f"{order}k", tuple(extents[label] for label in f"{order}k"))
    if prod(asked.shape) != q.size:
        raise ValueError(f"queries of shape {q.shape} do not fit keys of shape {k.shape}")
    scores = _product(call, "scores", asked, keyed, "bhgnm")
    weights = call.temporary("weights", scores.output.shape, q.dtype)
    shown = [call.output(3, (batch, heads, queries, keys), q.dtype)] * any(call.proto.output[3:])
    masks = [value.tensor for at in (3, 6) if (value := call.optional(at))]
    mix = contract([LabelledTensor(weights, "bhgnk"), valued], f"{order}m", q.dtype)
    shape = (batch, queries, heads * depth) if is_flat else (batch, heads, queries, depth)
    softmax = call.opaque_part("softmax", [scores.output, *masks], [weights, *shown])
    values = call.node(mix, [weights, valued.tensor], [call.output(0, shape, q.dtype)], "values")
    return [*nodes, scores, softmax, values]
