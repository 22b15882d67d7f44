"""Holds a program in index notation, with its sizes but no arrays yet."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from unicodedata import normalize

from einsmith.frontends.convolution import whole_number
from einsmith.frontends.notation import parse_notation
from einsmith.frontends.problem import check_sizes, extent_of
from einsmith.frontends.programs import CheckedProgram, check_program
from einsmith.frontends.workload import Workload
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Shape

T = TypeVar("T")


@dataclass(frozen=True)
class Formula:
    text: str
    sizes: Mapping[str, int]
    shapes: Mapping[str, Shape]
    outputs: tuple[str, ...] | None = None
    is_column_major: bool = False

    def checked(self, dtype: DType) -> CheckedProgram:
        return check_program(parse_notation(self.text), dtype, self.outputs)

    def workload(self, dtype: DType) -> Workload:
        program = self.checked(dtype)
        for name in self.shapes:
            if name not in program.inputs:
                raise ValueError(
                    f"{name!r:.80} is not an input; the inputs are: {', '.join(program.inputs)}"
                )
        workload = program.bind(self.sizes, self.shapes)
        places = [x for element in program.elements for x in element.places.items()]
        used = {
            index: 0 for index, _ in sorted([*places, *program.indices.items()], key=lambda x: x[1])
        }
        used |= {x: 0 for y in program.elements for x in y.periods.values() if isinstance(x, str)}
        for index in self.sizes:
            if index not in used:
                raise ValueError(
                    f"a size is given for {index!r}, which is not an index of the program"
                )
        workload = replace(workload, sizes={x: self.sizes[x] for x in used if x in self.sizes})
        return workload.in_column_major() if self.is_column_major else workload


def spelled_like(given: Mapping[str, T], names: Iterable[str]) -> dict[str, T]:
    """Respells the keys of `given` as they are in `names`.

    Python normalises the names of keyword arguments, and so turns a micro sign into a mu.
    """
    own = {name: name for name in names}
    own = {normalize("NFKC", name): name for name in own} | own
    return {own.get(name, name): value for name, value in given.items()}


def make_formula(
    text: str,
    sizes: Mapping[str, int],
    shapes: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
) -> Formula:
    parse_notation(text)
    check_sizes(sizes)
    if not isinstance(shapes or {}, Mapping):
        raise TypeError(f"shapes must map names to shapes, not be {shapes!r:.80}")
    if outputs is not None and not (
        isinstance(outputs, list | tuple) and outputs and all(isinstance(x, str) for x in outputs)
    ):
        raise TypeError(f"outputs must be a list of names, not {outputs!r:.80}")
    known = {}
    for name, shape in (shapes or {}).items():
        if not isinstance(shape, Sequence):
            raise TypeError(f"the shape of {name} must be a tuple, not {shape!r:.80}")
        known[name] = tuple(whole_number(f"the shape of {name}", extent, 0) for extent in shape)
    extents = {index: extent_of(index, size) for index, size in sizes.items()}
    names = re.findall(r"\w+", text)
    return Formula(
        text,
        spelled_like(extents, names),
        spelled_like(known, names),
        None if outputs is None else tuple(outputs),
    )
