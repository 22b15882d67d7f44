"""Where a result lies in memory: a new array in some order, or a view of the operand."""

from collections.abc import Sequence
from typing import Any

from einsmith.frontends.equation import Equation
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout, dense_strides


def check_order(order: Any) -> str:
    if order is None:
        return "C"
    if not isinstance(order, str) or order.upper() not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}")
    return order.upper()


def result_layout(
    equation: Equation, operands: Sequence[Layout], order: str, dtype: DType
) -> Layout:
    shape = equation.output_shape
    nesting = list(range(len(shape)))
    if order == "K":
        nesting = _nesting_of_operands(equation, operands)
    elif order == "C" or (order == "A" and not all(map(_is_fortran_contiguous, operands))):
        nesting.reverse()
    return Layout(shape, dense_strides(shape, dtype.itemsize, nesting), dtype)


def _is_fortran_contiguous(layout: Layout) -> bool:
    shape, strides, dtype = layout
    dense = dense_strides(shape, dtype.itemsize, list(range(len(shape))))
    return 0 in shape or all(
        n == 1 or x == y for n, x, y in zip(shape, strides, dense, strict=True)
    )


def _nesting_of_operands(equation: Equation, operands: Sequence[Layout]) -> list[int]:
    """Starts from C order, and as in NumPy moves an axis inwards while the operands agree."""
    spacings = [
        {
            x: abs(step)
            for x, step, n in zip(labels, array.strides, array.shape, strict=True)
            if n > 1 and step
        }
        for labels, array in zip(equation.inputs, operands, strict=True)
    ]
    nested: list[str] = []
    for label in reversed(equation.output):
        place = len(nested)
        for at, inner in reversed(list(enumerate(nested))):
            votes = [x[label] < x[inner] for x in spacings if label in x and inner in x]
            if not all(votes):
                break
            if votes:
                place = at
        nested.insert(place, label)
    return [equation.output.index(label) for label in nested]


def rearranged_layout(equation: Equation, operand: Layout) -> Layout:
    """Returns the layout of the one operand, permuted or along a diagonal, in its own memory."""
    axes = list(zip(equation.inputs[0], operand.strides, strict=True))
    strides = tuple(sum(step for x, step in axes if x == label) for label in equation.output)
    return Layout(equation.output_shape, strides, operand.dtype)
