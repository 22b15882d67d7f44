"""The tensors and indices of a program that is being planned, with those that planning adds."""

from collections.abc import Sequence
from itertools import count

from einsmith.ir import Access, Affine, Sizes
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.layouts import Layout, Layouts, Shape
from einsmith.planning.rewriting import Indices
from einsmith.planning.view import index_strides


class Tensors:
    """The names that it makes have an apostrophe, which no user's name has."""

    def __init__(self, sizes: Sizes, layouts: Layouts) -> None:
        self.sizes, self.layouts = Indices(sizes), dict(layouts)
        self._numbers = count(1 + sum("'" in name for name in layouts))

    def bytes_of(self, access: Access) -> int:
        return self.layouts[access.tensor]._replace(dtype=access.dtype).bytes

    def shape_of(self, access: Access) -> Shape:
        return self.layouts[access.tensor].shape

    def is_empty(self, access: Access) -> bool:
        return 0 in self.shape_of(access) or any(self.sizes[x] == 0 for x in access.indices)

    def whole(self, like: Access) -> Access:
        """Returns an access to every element of the same tensor, through new indices."""
        return Access(like.tensor, self.sizes.spanning(self.shape_of(like)), like.dtype)

    def shaped_like(
        self, like: Access, dtype: DType, shape: Shape | None = None, role: str = ""
    ) -> str:
        """Declares a tensor whose axes are nested as another's are, by default of its shape."""
        own = self.layouts[like.tensor]
        layout = Layout((), (), dtype) if shape == () else own.dense_like(shape or own.shape, dtype)
        return self.declare(like.tensor, layout, role)

    def temporary(self, indices: Sequence[str], like: Access, role: str = "") -> Access:
        """Declares a tensor of sums with those indices, nested as they are in another."""
        steps = index_strides(like, self.layouts[like.tensor].strides)
        if steps.keys() >= set(indices):
            indices = sorted(indices, key=lambda index: -abs(steps[index]))
        return self.nested(indices, like, role)

    def nested(self, indices: Sequence[str], like: Access, role: str = "") -> Access:
        """Declares a tensor of sums with those indices, the slowest first."""
        shape, dtype = tuple([self.sizes[index] for index in indices]), summed_in(like.dtype)
        name = self.declare(like.tensor, Layout.contiguous(shape, dtype), role)
        return Access(name, tuple(map(Affine.of, indices)), dtype)

    def declare(self, like: str, layout: Layout, role: str = "") -> str:
        """Returns a new name, made of another tensor's and of what this one is for."""
        stem = like.partition("'")[0] + "'" + role
        name = stem if role else f"{stem}{next(self._numbers)}"
        while name in self.layouts:
            name = f"{stem}{next(self._numbers)}"
        self.layouts[name] = layout
        return name
