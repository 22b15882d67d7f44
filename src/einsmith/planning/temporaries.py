"""The tensors of a program that is being lowered, and the temporaries that lowering adds."""

from collections.abc import Mapping, Sequence
from itertools import count
from math import prod

from einsmith.ir import Access, Affine, Sizes
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.layouts import Shape, Strides, dense_strides
from einsmith.planning.rewriting import Indices
from einsmith.planning.view import index_strides


class Tensors:
    def __init__(
        self, sizes: Sizes, shapes: Mapping[str, Shape], strides: Mapping[str, Strides]
    ) -> None:
        self.sizes, self.shapes, self.strides = Indices(sizes), dict(shapes), dict(strides)
        self.temporaries: dict[str, tuple[Shape, Strides, DType]] = {}
        self._numbers = count(sum("'" in name for name in shapes))

    def bytes_of(self, access: Access) -> int:
        return prod(self.shapes[access.tensor]) * access.dtype.itemsize

    def is_empty(self, access: Access) -> bool:
        return 0 in self.shapes[access.tensor] or any(self.sizes[x] == 0 for x in access.indices)

    def whole(self, like: Access) -> Access:
        """Returns an access to every element of the same tensor, through new indices."""
        return Access(like.tensor, self.sizes.spanning(self.shapes[like.tensor]), like.dtype)

    def shaped_like(self, like: Access, dtype: DType, shape: Shape | None = None) -> str:
        """Declares a tensor whose axes are nested as another's are, by default of its shape."""
        strides = self.strides[like.tensor]
        shape = self.shapes[like.tensor] if shape is None else shape
        nesting = sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), -axis))
        return self._declare(like, shape, dtype, nesting)

    def temporary(self, indices: Sequence[str], like: Access) -> Access:
        """Declares a tensor of sums with those indices, nested as they are in another."""
        steps = index_strides(like, self.strides[like.tensor])
        if steps.keys() >= set(indices):
            indices = sorted(indices, key=lambda index: -abs(steps[index]))
        return self.nested(indices, like)

    def nested(self, indices: Sequence[str], like: Access) -> Access:
        """Declares a tensor of sums with those indices, the slowest first."""
        shape, dtype = tuple(self.sizes[index] for index in indices), summed_in(like.dtype)
        name = self._declare(like, shape, dtype, list(range(len(shape)))[::-1])
        return Access(name, tuple(map(Affine.of, indices)), dtype)

    def _declare(self, like: Access, shape: Shape, dtype: DType, nesting: list[int]) -> str:
        stem = like.tensor.partition("'")[0]
        name = next(x for number in self._numbers if (x := f"{stem}'{number}") not in self.shapes)
        self.shapes[name], self.strides[name] = shape, dense_strides(shape, dtype.itemsize, nesting)
        self.temporaries[name] = shape, self.strides[name], dtype
        return name
