"""Prints where an access is at the point `at`, and the read of it, in the terms of reads.cuh."""

from collections.abc import Callable, Sequence

from einsmith.ir import Access, Affine, IndexValue
from einsmith.ir.layouts import Layouts
from einsmith.ir.sizes import Size
from einsmith.targets.gpu.types import type_name


class Places:
    """`pointer` spells an access's tensor, and `number` a stride or a bound."""

    def __init__(
        self,
        indices: Sequence[str],
        layouts: Layouts,
        accesses: Sequence[Access],
        pointer: Callable[[Access], str],
        number: Callable[[int], str],
    ) -> None:
        self._indices, self._layouts, self._accesses = indices, layouts, accesses
        self._pointer, self._number = pointer, number

    def value(self, leaf: Access | IndexValue) -> str:
        if isinstance(leaf, IndexValue):
            place = self._subscript(leaf.subscript)
            place = f"wrapped({place}, {leaf.period})" if leaf.period else place
            return f"convert<Sum>(Index({place}))"
        return f"read{self._accesses.index(leaf)}"

    def declaration(self, access: Access, tests: Sequence[str] = ()) -> str:
        """The read gives zero unless the `tests` pass."""
        is_table = any(access in x.tables for x in self._accesses)
        kind, (offset, *inside) = "Index" if is_table else "Sum", self.location(access)
        arguments = filter(None, [self._pointer(access), offset, " && ".join([*tests, *inside])])
        element = f"element_of<{kind}, {type_name(access.dtype)}>({', '.join(arguments)})"
        return f"const {kind} {self.value(access)} = {element};"

    def location(self, access: Access) -> list[str]:
        """Returns the element's offset, and then any test of whether it is inside its tensor."""
        shape, strides, dtype = self._layouts[access.tensor]
        places = list(map(self._subscript, access.subscripts))
        for axis, table, step in access.lookups:
            read = f"{step} * " * (step != 1) + self.value(table)
            places[axis] = read if places[axis] == "0" else f"{read} + {places[axis]}"
        for axis in sorted(access.periodic):
            places[axis] = f"wrapped({places[axis]}, {self._number(shape[axis])})"
        tests = [
            f"is_within({places[x]}, {self._number(shape[x])})" for x in sorted(access.bounded)
        ]
        steps = [self._number(stride // dtype.itemsize) for stride in strides]
        offset = " + ".join(map(_times, places, steps)) or "0"
        return [offset, " && ".join(tests)] if tests else [offset]

    def _subscript(self, subscript: Affine) -> str:
        parts = [
            f"{step} * " * (step != 1) + f"at[{self._indices.index(index)}]"
            for index, step in subscript.terms
        ]
        if isinstance(subscript.offset, Size):
            parts.append(self._number(subscript.offset))
        elif subscript.offset or not parts:
            parts.append(str(subscript.offset) + "ll" * bool(subscript.offset and not parts))
        return " + ".join(parts).replace("+ -", "- ").replace("- 1 * ", "- ")


def _times(place: str, step: str) -> str:
    is_bare = " " not in place or place.startswith("wrapped(")
    return place if step == "1" else f"{place} * {step}" if is_bare else f"({place}) * {step}"
