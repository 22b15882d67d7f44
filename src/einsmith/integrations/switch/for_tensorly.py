"""The two products that TensorLy's decompositions rest on. It unfolds a tensor for each."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from einsmith.integrations.switch.contractions import HostContraction


class _TensorlyProduct(HostContraction):
    def traits(self, arrays: Sequence[Any]) -> list[Any] | None:
        is_numpy = sys.modules["tensorly"].get_backend() == "numpy"
        return super().traits(arrays) if is_numpy else None


def _checked(mode: Any) -> int:
    if type(mode) is not int or mode < 0:
        raise ValueError("TensorLy has its own meaning for this mode")
    return mode


def _from_sublists(inputs: Sequence[Sequence[int]], output: Sequence[int]) -> Any:
    from einsmith.frontends.subscripts import from_sublists

    return from_sublists(inputs, output)


class _ModeDot(_TensorlyProduct):
    name = "tensorly.mode_dot"

    def read(self, tensor: Any, matrix_or_vector: Any, mode: int, transpose: bool = False) -> Any:
        request = _checked(mode), bool(transpose) and getattr(matrix_or_vector, "ndim", 0) == 2
        return request, (tensor, matrix_or_vector), request

    def subscripts(self, details: Any, arrays: Sequence[Any]) -> Any:
        (mode, transpose), rank = details, arrays[0].ndim
        axes, new = list(range(rank)), [rank] * (arrays[1].ndim - 1)
        factor = [mode, *new] if transpose else [*new, mode]
        return _from_sublists([axes, factor], axes[:mode] + new + axes[mode + 1 :])

    def conjugates(self, details: Any, count: int) -> tuple[bool, ...]:
        return False, details[1]

    def in_miniature(self, details: Any, arrays: Sequence[Any], corners: Sequence[Any]) -> Any:
        return self.host(*corners, *details)


class _Mttkrp(_TensorlyProduct):
    """A tensor times the Khatri-Rao product of all factors but one."""

    name = "tensorly.mttkrp"
    small_size = 1 << 14  # The factors are not among its arguments' arrays.

    def read(self, tensor: Any, cp_tensor: Any, mode: int) -> Any:
        weights, factors = cp_tensor[0], cp_tensor[1]
        if type(factors) not in (list, tuple) or not _checked(mode) < len(factors) > 2:
            raise ValueError("with two factors TensorLy ignores the weights")
        arrays = [tensor, *factors[:mode], *factors[mode + 1 :], *[weights] * (weights is not None)]
        return (mode, len(factors)), arrays, (mode, len(factors))

    def subscripts(self, details: Any, arrays: Sequence[Any]) -> Any:
        mode, rank = details
        factors = [[axis, rank] for axis in range(rank) if axis != mode]
        return _from_sublists([range(rank), *factors, [rank]][: len(arrays)], [mode, rank])

    def conjugates(self, details: Any, count: int) -> tuple[bool, ...]:
        return False, *[True] * (count - 1)

    def in_miniature(self, details: Any, arrays: Sequence[Any], corners: Sequence[Any]) -> Any:
        (mode, rank), tensor = details, corners[0]
        factors, weights = list(corners[1:rank]), corners[rank] if corners[rank:] else None
        factors.insert(mode, factors[0])  # It is skipped.
        return self.host(tensor, (weights, factors), mode)


def hook(module: Any, undo: ExitStack) -> None:
    _ModeDot.put_before(getattr(module, "mode_dot", None), undo)
    _Mttkrp.put_before(getattr(module, "unfolding_dot_khatri_rao", None), undo)
