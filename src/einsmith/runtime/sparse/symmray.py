"""Contracts symmray's abelian arrays, and returns one of theirs.

An index of symmray's lists its blocks by their charges. Two that are contracted need not list the
same charges, since a product drops those that it does not use. So an index's blocks here are
numbered in the union of the charges that the operands give it.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from itertools import repeat
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import numpy as np

from einsmith.frontends.equation import labels_of
from einsmith.frontends.subscripts import Labels, Subscripts, parse
from einsmith.ir.blocks import BlockLayout
from einsmith.ir.dtypes import Array
from einsmith.runtime import plan_cache
from einsmith.runtime.options import Options
from einsmith.runtime.sparse import contractions
from einsmith.runtime.sparse.tensor import BlockSparse

Place = tuple[int, int]  # It has an operand's number, and one of its axes.


def is_symmray(given: Any) -> bool:
    return isinstance(given, getattr(sys.modules.get("symmray.common"), "SymmrayCommon", ()))


def contract(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    arrays, options = _in_blocks(given, options)
    alignment = _aligned(subscripts, arrays)
    result = contractions.contract(subscripts, alignment.operands(arrays), options)
    if not isinstance(result, BlockSparse):
        return result
    model = next((x for x in given if hasattr(x, "indices")), next(filter(is_symmray, given)))
    storage = _storage_of(model)
    made = alignment.result(result, arrays, keeps_charges=len(arrays) == 1 or storage == "flat")
    return made if storage == "sparse" else getattr(made, f"to_{storage}")()


def prepared(
    subscripts: str | Subscripts, given: Sequence[Any], options: Options
) -> tuple[contractions.BlockCall, list[Array]]:
    arrays, options = _in_blocks(given, options)
    return contractions.prepared(subscripts, _aligned(subscripts, arrays).operands(arrays), options)


def _storage_of(array: Any) -> str:
    name = next(x for x in type(array).__mro__ if x.__module__.startswith("symmray.")).__module__
    return name.split(".")[1]


def _in_blocks(given: Sequence[Any], options: Options) -> tuple[list[Any], Options]:
    """Returns arrays that hold a dict of blocks. Conjugating one flips its indices too."""
    if options.out is not None:
        raise TypeError("a product of symmray's arrays takes no out")
    arrays = []
    for at, (x, conjugate) in enumerate(zip(given, options.conjugates or repeat(0), strict=False)):
        if not is_symmray(x):
            if np.ndim(x):
                raise TypeError(f"operand {at} has no charges, but another is a symmray array")
            x = np.asarray(x)
        elif getattr(x, "fermionic", False):
            raise TypeError(
                f"operand {at} is fermionic, and einsmith does not track the signs that "
                "reordering its indices brings: use symmray.einsum"
            )
        elif convert := getattr(x, "to_blocksparse", None) or getattr(x, "to_blockvector", None):
            x = convert()
        arrays.append(_conjugated(x) if conjugate else x)
    return arrays, options._replace(conjugates=()) if options.conjugates else options


def _conjugated(array: Any) -> Any:
    if hasattr(array, "conj"):
        return array.conj()
    return type(array)({charge: block.conj() for charge, block in array.blocks.items()})


def _charge_maps(array: Any) -> list[dict[Any, int]]:
    """Returns the size of each charge on each axis. A vector has no index, but only its blocks."""
    if hasattr(array, "indices"):
        return [index.chargemap for index in array.indices]
    return [{charge: len(x) for charge, x in array.blocks.items()}] if is_symmray(array) else []


def _aligned(subscripts: str | Subscripts, arrays: Sequence[Any]) -> "_Alignment":
    key: tuple[Hashable, ...] = (_Alignment, subscripts)
    for x in arrays:
        key += (tuple([tuple(each.items()) for each in _charge_maps(x)]),)
        key += (tuple(x.blocks) if is_symmray(x) else None, getattr(x, "symmetry", None))
        key += (getattr(x, "duals", None),)
    if (alignment := plan_cache.entries.get(key)) is None:
        alignment = _Alignment(subscripts, arrays)
        plan_cache.remember(key, alignment, alignment.bytes)
    return alignment


class _ResultBlocks(NamedTuple):
    layout: BlockLayout
    sectors: list[Any]
    shapes: list[tuple[int, ...]]
    offsets: list[int]
    unused: list[set[Any]]  # No block has these charges, on each axis.


class _Alignment:
    """How the charges of arrays with one structure become the numbers of blocks, and back."""

    def __init__(self, subscripts: str | Subscripts, arrays: Sequence[Any]) -> None:
        maps = list(map(_charge_maps, arrays))
        parsed = parse(subscripts) if isinstance(subscripts, str) else subscripts
        *inputs, self._output = labels_of(parsed, [(1,) * len(x) for x in maps])
        sizes = _joined(inputs, maps)
        self._charges = {label: sorted(own) for label, own in sizes.items()}
        self._places = _places_of_indices(inputs, self._output, arrays, self._charges)
        numbers = {x: {y: at for at, y in enumerate(own)} for x, own in self._charges.items()}
        self._layouts: list[BlockLayout | None] = []
        for labels, x in zip(inputs, arrays, strict=True):
            if not is_symmray(x):
                self._layouts.append(None)
                continue
            own = [numbers[label] for label in labels]
            sectors = x.blocks if hasattr(x, "indices") else zip(x.blocks, strict=True)
            keys = np.array([list(map(getitem, own, sector)) for sector in sectors], np.int64)
            cuts = tuple([tuple(map(sizes[y].__getitem__, self._charges[y])) for y in labels])
            self._layouts.append(BlockLayout.packed(cuts, keys.reshape(len(keys), len(labels))))
        self._shapes = [x and list(map(tuple, x.extents.tolist())) for x in self._layouts]
        self._result: _ResultBlocks | None = None
        self.bytes = sum(8 * x.table.nbytes for x in self._layouts if x)

    def operands(self, arrays: Sequence[Any]) -> list[Any]:
        for places in self._places.values():
            _check_fusions(places, arrays)
        return [
            x if layout is None else BlockSparse._of(layout, self._gathered(at, x))
            for at, (x, layout) in enumerate(zip(arrays, self._layouts, strict=True))
        ]

    def _gathered(self, at: int, array: Any) -> Array:
        if not (blocks := tuple(array.blocks.values())):
            return np.empty(0)
        if not isinstance(blocks[0], np.ndarray | np.generic):
            raise TypeError(f"operand {at} has blocks of {array.backend}, not of NumPy")
        if list(map(attrgetter("shape"), blocks)) != self._shapes[at]:
            raise ValueError(f"operand {at} has a block whose shape its indices do not give")
        return np.concatenate(blocks, axis=None)

    def result(self, made: BlockSparse, arrays: Sequence[Any], keeps_charges: bool) -> Any:
        if not (own := self._result) or own.layout is not made._layout:
            own = self._result = self._blocks_of(made._layout)
        data = made.data
        offsets = map(data.itemsize.__mul__, own.offsets)
        new_array: Callable[..., Array] = np.ndarray
        views = map(new_array, own.shapes, repeat(data.dtype), repeat(data), offsets)
        blocks = dict(zip(own.sectors, views, strict=True))
        if not (charged := [x for x in arrays if hasattr(x, "indices")]):
            return type(next(filter(is_symmray, arrays)))({x: y for (x,), y in blocks.items()})
        indices = [arrays[at].indices[axis] for x in self._output for at, axis in self._places[x]]
        if not keeps_charges:
            pairs = zip(indices, own.unused, strict=True)
            indices = [x if y.isdisjoint(x.charges) else x.drop_charges(y) for x, y in pairs]
        labels = reduce(lambda x, y: x if y in x else [*x, y], (x.label for x in charged), [None])
        charge = charged[0].symmetry.combine(*[x.charge for x in charged])
        return charged[0].new_with(tuple(indices), charge, blocks, labels[len(labels) == 2])

    def _blocks_of(self, layout: BlockLayout) -> _ResultBlocks:
        charges, columns = [self._charges[x] for x in self._output], layout.keys.T.tolist()
        used = [list(map(x.__getitem__, y)) for x, y in zip(charges, columns, strict=True)]
        unused = [set(x).difference(y) for x, y in zip(charges, used, strict=True)]
        shapes, sectors = list(map(tuple, layout.extents.tolist())), list(zip(*used, strict=True))
        return _ResultBlocks(layout, sectors, shapes, layout.offsets.tolist(), unused)


def _joined(
    inputs: Sequence[Labels], maps: Sequence[list[dict[Any, int]]]
) -> dict[str, dict[Any, int]]:
    sizes: dict[str, dict[Any, int]] = {}
    for at, labels in enumerate(inputs):
        for axis, label in enumerate(labels):
            known = sizes.setdefault(label, {})
            for charge, size in maps[at][axis].items():
                if known.setdefault(charge, int(size)) != size:
                    raise ValueError(
                        f"the blocks do not line up: charge {charge} has size {size} on axis "
                        f"{axis} of operand {at}, but {known[charge]} on the axis that it meets"
                    )
    return sizes


def _places_of_indices(
    inputs: Sequence[Labels], output: Labels, arrays: Sequence[Any], charges: dict[str, list[Any]]
) -> dict[str, list[Place]]:
    """Refuses a product whose result would not conserve the charge. Vectors only scale."""
    charged = [at for at, x in enumerate(arrays) if hasattr(x, "indices")]
    places: dict[str, list[Place]] = {label: [] for label in charges}
    if not charged:
        if len(output) > 1:
            raise ValueError("a product of symmray's vectors can keep only one index")
        return places
    symmetry = arrays[charged[0]].symmetry
    for at in charged:
        if arrays[at].symmetry != symmetry:
            raise ValueError(f"operands {charged[0]} and {at} have different symmetries")
        for axis, label in enumerate(inputs[at]):
            places[label].append((at, axis))
    for label, own in places.items():
        axes = " and ".join(f"axis {axis} of operand {at}" for at, axis in own)
        if len(own) != (1 if label in output else 2):
            raise ValueError(
                f"index {label!r} is on {axes or 'vectors alone'}, which does not conserve the "
                "charge: an index must be kept from one axis, or summed over two"
            )
        duals = [arrays[at].indices[axis].dual for at, axis in own]
        if duals[1:] == duals[:1] and any(symmetry.sign(x) != x for x in charges[label]):
            raise ValueError(f"{axes} are summed together, so exactly one of them must be dual")
    return places


def _check_fusions(places: Sequence[Place], arrays: Sequence[Any]) -> None:
    """Fused indices may have blocks of the same size that hold different sub-blocks."""
    if len(places) == 2:
        first, second = (arrays[at].indices[axis].subinfo for at, axis in places)
        for charge, parts in first.extents.items() if first and second else ():
            if list(second.extents.get(charge, parts).items()) != list(parts.items()):
                axes = " and ".join(f"axis {axis} of operand {at}" for at, axis in places)
                raise ValueError(
                    f"the blocks do not line up: {axes} were fused from different blocks of "
                    f"charge {charge}; call align_axes before fusing"
                )
