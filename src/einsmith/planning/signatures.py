"""A view as plain data, without the names of its indices and tensors.

Stored tuning is found by these, so a change here needs a new format of that store.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from einsmith.ir.dtypes import name_of
from einsmith.planning.view import Axis, View

if TYPE_CHECKING:
    from einsmith.planning.fused_view import FusedTensor, FusedView


def _axes(axes: Iterable[Axis]) -> list[list[int]]:
    return [[x.extent, *x.strides, *x.extra_strides, *x.moves] for x in axes]


def signature(view: View) -> dict[str, Any]:
    return {
        **{name: _axes(getattr(view, name)) for name in ("batch", "m", "n", "k")},
        "types": list(map(name_of, view.dtypes + view.extra_dtypes)),
        "factors": 1 + view.has_b,
        "epilogue": str(view.epilogue),
        "bounds": list(map(list, view.bounds)),
        **({"semiring": view.semiring} if view.semiring else {}),
    }


def fused_signature(view: "FusedView") -> dict[str, Any]:
    def tensor(x: "FusedTensor") -> list[Any]:
        return [name_of(x.dtype), *x.strides]

    return {
        "extents": list(view.extents),
        "reduced": sorted(view.reduced),
        "terms": [[x.sum, list(map(tensor, x.factors)), _axes(x.k_axes)] for x in view.products],
        "reads": list(map(tensor, view.reads)),
        "results": [[tensor(x.tensor), str(x.value), x.accumulates] for x in view.results],
    }
