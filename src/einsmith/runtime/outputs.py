"""Writing into the caller's `out`: directly where a kernel can, else through a temporary."""

from collections.abc import Sequence

import numpy as np

from einsmith.frontends.equation import Equation
from einsmith.ir.dtypes import Array, DType, common_type, convert, summed_in
from einsmith.ir.layouts import Layout, Shape, overlaps_itself
from einsmith.runtime.arrays import Operand
from einsmith.runtime.execution import Executable
from einsmith.runtime.numpy_route import store_scaled
from einsmith.runtime.scales import Scales
from einsmith.runtime.slicing import Sliced


def direct_layout(target: Operand, operands: Sequence[Array], dtype: DType) -> Layout | None:
    """The layout of `out`, if a kernel may write there."""
    out = target.array
    layout = Layout(out.shape, out.strides, dtype)
    if out.dtype != dtype or target.conjugate or target.negative:
        return None
    if not out.flags.forc and overlaps_itself(layout):
        return None
    return None if any(np.may_share_memory(out, operand) for operand in operands) else layout


def check_out_shape(equation: Equation, shape: Shape) -> None:
    """As in NumPy, an axis of the result whose extent is 1 may be broadcast."""
    expected = equation.output_shape
    message = f"out has shape {shape}, but the result has shape {expected}"
    if len(shape) != len(expected):
        raise ValueError(message)
    for index, extent, needed in zip(equation.output, shape, expected, strict=True):
        if needed not in (1, extent):
            raise ValueError(f"{message}: they differ at index {index!r}")


def write_through_temporary(
    executable: Executable | Sliced, operands: Sequence[Array], target: Operand, scales: Scales
) -> None:
    out = target.array
    check_out_shape(executable.plan.equation, out.shape)
    result = executable.allocate_result()
    if scales.beta == 0:
        executable.run(operands, result, scales)
    elif (result.dtype, result.shape) == (out.dtype, out.shape):
        result[...] = _apply_flags(out, target)
        executable.run(operands, result, scales)
    else:
        # The sum takes a type that holds both, since `dtype` may be narrower than out's.
        executable.run(operands, result, Scales(scales.alpha, 0))
        dtype = summed_in(common_type((result.dtype, out.dtype)))
        product = np.broadcast_to(convert(result, dtype), out.shape).copy()
        result = convert(_apply_flags(out, target), dtype).copy()
        store_scaled(product, result, Scales(1, scales.beta))
    out[...] = convert(_apply_flags(result, target), out.dtype)


def _apply_flags(values: Array, target: Operand) -> Array:
    """Between what a lazily conjugated or negated tensor stores and what it means, either way."""
    if target.negative:
        values = np.asarray(-convert(values, summed_in(values.dtype)))
    return np.asarray(values.conj()) if target.conjugate else values
