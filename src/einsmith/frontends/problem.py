"""A contraction given by subscripts and sizes, with no arrays yet."""

import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod

from einsmith.frontends.equation import RESULT, operand_name
from einsmith.frontends.subscripts import ELLIPSIS, Subscripts, parse
from einsmith.frontends.workload import Caption, Workload
from einsmith.ir import Access, Affine, Program, Statement, Term
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Shape

_SIZE = re.compile(r"([^=\s]+)=([0-9]{1,18})")


@dataclass(frozen=True)
class Problem:
    subscripts: Subscripts
    sizes: Mapping[str, int]
    is_column_major: bool = False

    @property
    def text(self) -> str:
        return str(self.subscripts)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(self.shape_of(labels) for labels in self.subscripts.inputs)

    @property
    def elements(self) -> int:
        """Counts the elements of the operands and the result together."""
        tensors = (*self.subscripts.inputs, self.subscripts.output)
        return sum(prod(self.shape_of(labels)) for labels in tensors)

    def shape_of(self, labels: Iterable[str]) -> Shape:
        return tuple(self.sizes[label] for label in labels)

    def workload(self, dtype: DType) -> Workload:
        names = tuple(map(operand_name, range(len(self.subscripts.inputs))))
        tensors = zip(
            (*names, RESULT), (*self.subscripts.inputs, self.subscripts.output), strict=True
        )
        *factors, output = (
            Access(x, tuple(map(Affine.of, labels)), dtype) for x, labels in tensors
        )
        program = Program((Statement(output, (Term(tuple(factors)),)),), (RESULT,))
        shapes = dict(zip(names, self.shapes, strict=True))
        caption = Caption(self.text, self.shapes, tuple(self.sizes.items()))
        workload = Workload(self.text, program, self.sizes, names, shapes, caption=caption)
        return workload.in_column_major() if self.is_column_major else workload


def make_problem(text: str, sizes: Mapping[str, int]) -> Problem:
    if not isinstance(text, str):
        raise TypeError(f"the subscripts must be a string, not {type(text).__name__}")
    check_sizes(sizes)
    subscripts = parse(text)
    if ELLIPSIS in subscripts.output or any(ELLIPSIS in labels for labels in subscripts.inputs):
        raise ValueError("sizes cannot describe an ellipsis: name each of its indices")
    extents = {}
    for at, labels in enumerate(subscripts.inputs):
        for label in labels:
            if label not in sizes:
                raise ValueError(f"index {label!r} of operand {at} has no size")
            extents[label] = extent_of(label, sizes[label])
    for label in sizes:
        if label not in extents:
            raise ValueError(
                f"a size is given for {label!r}, which is not an index of {text!r:.200}"
            )
    return Problem(subscripts, extents)


def check_sizes(sizes: object) -> None:
    if not isinstance(sizes, Mapping):
        raise TypeError(f"sizes must map each index to its extent, not be {sizes!r:.80}")


def extent_of(label: str, size: int) -> int:
    try:
        extent = operator.index(size)
    except TypeError:
        raise TypeError(f"the size of index {label!r} must be an integer, not {size!r}") from None
    if extent < 0:
        raise ValueError(f"the size of index {label!r} is negative: {extent}")
    return extent


def parse_sizes(text: str) -> dict[str, int]:
    """Reads `a=53 b=5`, separated by spaces, commas or semicolons."""
    sizes: dict[str, int] = {}
    tight = "=".join(part.strip() for part in text.split("="))
    for entry in tight.replace(",", " ").replace(";", " ").split():
        match = _SIZE.fullmatch(entry)
        if not match:
            raise ValueError(f"{entry!r:.80} is not a size: write an index and a count, as in a=53")
        label, extent = match[1], int(match[2])
        if sizes.setdefault(label, extent) != extent:
            raise ValueError(f"index {label!r} is given two sizes, {sizes[label]} and {extent}")
    return sizes
