"""Gives memory that lasts from call to call to each launch that packs a constant.

The set-up only clears it. The kernel packs each block there when it first needs that block.
"""

from dataclasses import replace

from einsmith.ir import Access
from einsmith.ir.dtypes import as_dtype
from einsmith.ir.layouts import Layout
from einsmith.planning.loops import LoopBuilder
from einsmith.planning.pad_view import make_pad_view
from einsmith.planning.plan import Launch, PlanNode, map_children
from einsmith.planning.rewriting import clearing

_BYTE = as_dtype("uint8")


def with_packed_constants(node: PlanNode, loops: LoopBuilder) -> PlanNode:
    if not isinstance(node, Launch) or not getattr(node.schedule, "kept_bytes", 0):
        return map_children(node, lambda child: with_packed_constants(child, loops))
    tensors, shape = loops.tensors, (node.schedule.kept_bytes,)
    constant = node.accesses[not node.schedule.swapped].tensor
    name = tensors.declare(constant, Layout.contiguous(shape, _BYTE), "packed")
    kept = Access(name, tensors.sizes.spanning(shape), _BYTE)
    box = make_pad_view(clearing(kept), tensors.sizes, tensors.layouts)
    assert box
    loops.set_up(Launch(clearing(kept), loops.target.pad(box)), name)
    return replace(node, prepared=(kept,))
