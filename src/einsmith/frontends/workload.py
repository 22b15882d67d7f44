"""A program with its sizes and its named arrays: what every front end makes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

from einsmith.ir import Access, Program, Sizes
from einsmith.ir.layouts import Layout, Layouts, Shape

MAX_ARRAY_BYTES = 1 << 48  # All that a usual 64-bit processor can address.
MAX_RESIDUES = 1 << 22  # Planning visits the residues of a scatter's stride one by one.


class Caption(NamedTuple):
    """How a profile lists a workload whose caller did not write it in index notation."""

    text: str
    shapes: tuple[Shape, ...]
    sizes: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Workload:
    text: str
    program: Program
    sizes: Sizes
    # The inputs are in order of first appearance. An array that `+=` changes is one of them.
    inputs: tuple[str, ...]
    shapes: Mapping[str, Shape]  # The inputs have these, as does whatever is only ever added to.
    # A nesting lists a tensor's axes, the fastest first.
    nestings: Mapping[str, Sequence[int]] = field(default_factory=dict)
    caption: Caption | None = None
    finite: frozenset[str] = frozenset()  # These constants are known to hold no infinity or NaN.
    constants: frozenset[str] = frozenset()  # These inputs are the same in every call.

    @property
    def arguments(self) -> list[str]:
        """Lists the tensors that a caller provides: the inputs, and then the other outputs."""
        return list(dict.fromkeys((*self.inputs, *self.program.outputs)))

    def accesses(self) -> list[Access]:
        return [
            x for statement in self.program.statements for x in (statement.output, *statement.reads)
        ]

    def shape_of(self, tensor: str) -> Shape:
        if tensor in self.shapes:
            return self.shapes[tensor]
        subscripts = self._first_writes[tensor].subscripts
        return tuple(subscript.range(self.sizes)[1] + 1 for subscript in subscripts)

    def layouts(self, given: Layouts) -> dict[str, Layout]:
        """Returns the layout of every tensor, the inputs first: as given, or else the usual one."""
        if len(self.program.statements) == 1 and len(given) == len(arguments := self.arguments):
            return {name: given[name] for name in arguments}  # This spares `einsum` the search.
        dtypes = {access.tensor: access.dtype for access in self.accesses()}
        return {
            name: given.get(name)
            or Layout.nested(self.shape_of(name), dtypes[name], self.nestings.get(name))
            for name in (*self.arguments, *dtypes)
        }

    @cached_property
    def _first_writes(self) -> dict[str, Access]:
        return {x.output.tensor: x.output for x in reversed(self.program.statements)}

    def check_limits(self) -> None:
        """Refuses, before any planning, what no machine could hold or would take long to plan."""
        dtypes = {access.tensor: access.dtype for access in self.accesses()}
        for name in (x for x in (*self.inputs, *self.program.outputs) if x in dtypes):
            if prod(shape := self.shape_of(name)) * dtypes[name].itemsize > MAX_ARRAY_BYTES:
                raise ValueError(
                    f"{name}, of shape {shape}, is larger than any array can be: "
                    f"the limit is {MAX_ARRAY_BYTES >> 40} TiB"
                )
        for output in (statement.output for statement in self.program.statements):
            for terms in (x.terms for x in output.subscripts if len(x.terms) == 2):
                (tap, step), (_, stride) = sorted(terms, key=lambda x: abs(x[1]) * self.sizes[x[0]])
                if min(abs(stride) // gcd(stride, step), self.sizes[tap]) > MAX_RESIDUES:
                    raise ValueError(
                        f"{output} has both a stride and a window of over {MAX_RESIDUES:,}, "
                        "which is the limit"
                    )

    def in_column_major(self) -> "Workload":
        nestings = {x.tensor: range(len(x.subscripts)) for x in self.accesses()}
        return replace(self, nestings=nestings)

    @cached_property
    def tables(self) -> set[str]:
        """The inputs that are index arrays."""
        return {x.tensor for statement in self.program.statements for x in statement.tables}

    @cached_property
    def changed(self) -> list[str]:
        """Lists the inputs that the program adds to."""
        return [name for name in self.inputs if name in self._first_writes]
