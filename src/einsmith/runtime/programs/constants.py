"""Lays a constant out, once, in the order that its kernel reads fastest."""

from typing import Any

import numpy as np

from einsmith.frontends.workload import Workload
from einsmith.ir.layouts import Layout
from einsmith.planning.view import index_strides
from einsmith.runtime import arrays, dispatch
from einsmith.runtime.execution import allocator
from einsmith.runtime.options import Options
from einsmith.runtime.programs.prices import cycles_of
from einsmith.runtime.programs.routes import prepare_for_cpu


def snapshot(given: Any, name: str) -> Any:
    """A copy, so that later changes to the caller's array do not reach the kernel."""
    if given is None:
        raise TypeError(f"the constant {name} is None; pass None for it in each call instead")
    if arrays.is_on_gpu(given):
        return dispatch.contract("...->...", [given], Options(order="K"))
    return arrays.adopt(arrays.resolved(given), name).array.copy(order="K")


def best_layout(workload: Workload, layouts: dict[str, Layout], name: str, threads: int) -> Layout:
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
        return cycles_of(prepare_for_cpu(workload, layouts | {name: layout}, threads), threads)

    return min(dict.fromkeys(options), key=cycles)


def laid_out(array: np.ndarray[Any, Any], layout: Layout) -> Any:
    copy = allocator(layout)()
    copy[...] = array
    return copy
