"""Lays a constant out, once, in the order that its kernel reads fastest."""

from typing import Any

import numpy as np

from einsmith.frontends.workload import Workload
from einsmith.ir.layouts import Layout
from einsmith.planning.costs import cycles_of
from einsmith.planning.planner import best_lowering
from einsmith.planning.target import ALWAYS_KERNELS, Target
from einsmith.planning.view import index_strides
from einsmith.runtime import arrays
from einsmith.runtime.contractions import contract
from einsmith.runtime.cpu.operands import array_allocator
from einsmith.runtime.options import Options


def snapshot(given: Any, name: str) -> Any:
    """Returns a copy, so that later changes to the caller's array do not reach the kernel."""
    if given is None:
        raise TypeError(f"the constant {name} is None; pass None for it in each call instead")
    if arrays.is_on_gpu(given):
        return contract("...->...", [given], Options(order="K"))
    return arrays.adopt(arrays.resolved(given), name).array.copy(order="K")


def best_layout(
    workload: Workload, layouts: dict[str, Layout], name: str, target: Target
) -> Layout:
    """The summed axes follow the other operand's, with the kept ones inside them or outside."""
    own = layouts[name]
    options = [own]
    for statement in workload.program.statements:
        if len(statement.factors) == 2 and name in (names := [x.tensor for x in statement.factors]):
            access, other = statement.factors[:: 1 if names[0] == name else -1]
            spacing = (
                index_strides(other, layouts[other.tensor].strides)
                if other.tensor in layouts
                else {}
            )
            distances = [
                abs(spacing.get(x.terms[0][0], 0)) if x.terms else 0 for x in access.subscripts
            ]
            nesting = sorted(range(len(distances)), key=lambda axis: (distances[axis], -axis))
            kept = distances.count(0)
            options += [
                Layout.nested(own.shape, own.dtype, x)
                for x in (nesting, nesting[kept:] + nesting[:kept])
            ]

    def cycles(layout: Layout) -> float:
        return cycles_of(
            best_lowering(workload, layouts | {name: layout}, target, ALWAYS_KERNELS), target
        )

    return min(dict.fromkeys(options), key=cycles)


def laid_out(array: np.ndarray[Any, Any], layout: Layout) -> Any:
    copy = array_allocator(layout)()
    copy[...] = array
    return copy
