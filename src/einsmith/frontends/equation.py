"""Subscripts bound to shapes: ellipses spelled out, extents checked, and the IR statement."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from math import isnan

from einsmith.frontends.subscripts import ELLIPSIS, MAX_RANK, Labels, Subscripts, spell
from einsmith.frontends.workload import Caption, Workload
from einsmith.ir import Access, Affine, Constant, Program, Sizes, Statement, Term
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Shape
from einsmith.ir.semirings import Semiring

RESULT = "out"
_ZERO = Affine()


def operand_name(position: int) -> str:
    return f"x{position}"


@dataclass(frozen=True, slots=True)
class Equation:
    """One label for each axis of each operand. An axis of extent 1 broadcasts."""

    inputs: tuple[Labels, ...]
    output: Labels
    shapes: tuple[Shape, ...]
    sizes: Sizes

    @property
    def output_shape(self) -> Shape:
        return tuple([self.sizes[label] for label in self.output])

    @property
    def only_rearranges(self) -> bool:
        """Whether the result is one operand's own elements, permuted or along a diagonal."""
        return len(self.inputs) == 1 and len(self.output) == len(self.sizes)

    def statement(
        self, dtypes: Sequence[DType], conjugates: Sequence[bool], result_type: DType
    ) -> Statement:
        operands = zip(self.inputs, self.shapes, dtypes, conjugates, strict=True)
        factors = [
            Access(operand_name(at), _subscripts(labels, shape), dtype, conjugate)
            for at, (labels, shape, dtype, conjugate) in enumerate(operands)
        ]
        output = Access(RESULT, _subscripts(self.output, self.output_shape), result_type)
        return Statement(output, (Term(tuple(factors)),))

    def workload(
        self,
        dtypes: Sequence[DType],
        conjugates: Sequence[bool],
        result_type: DType,
        semiring: Semiring | None = None,
    ) -> Workload:
        statement = self.statement(dtypes, conjugates, result_type)
        if semiring and 0 in [self.sizes[x] for x in self.sizes if x not in self.output]:
            statement = Statement(statement.output, (), Constant(semiring.zero))
        elif semiring:
            statement = semiring.statement(statement.output, statement.factors)
        program = Program((statement,), (RESULT,))
        shapes = {operand_name(at): shape for at, shape in enumerate(self.shapes)}
        names, caption = tuple(shapes), self.caption()
        shapes[RESULT] = self.output_shape
        return Workload(caption.text, program, self.sizes, names, shapes, caption=caption)

    def caption(self) -> Caption:
        """It keeps the caller's letters, and takes unused ones for numbers and for an ellipsis."""
        every = chain(string.ascii_letters, filter(str.isalpha, map(chr, count(0xC0))))
        unused = (letter for letter in every if letter not in self.sizes)
        letters = {
            x: x if len(x) == 1 and x not in string.digits else next(unused) for x in self.sizes
        }
        *inputs, output = ["".join([letters[x] for x in y]) for y in (*self.inputs, self.output)]
        sizes = tuple([(letters[label], extent) for label, extent in self.sizes.items()])
        return Caption(f"{','.join(inputs)}->{output}", self.shapes, sizes)


def _subscripts(labels: Labels, shape: Shape) -> tuple[Affine, ...]:
    """An axis of extent 1 gets the subscript 0, so that no planner counts it as an index."""
    axes = zip(labels, shape, strict=True)
    return tuple([_ZERO if extent == 1 else Affine.of(label) for label, extent in axes])


def bind(subscripts: Subscripts, shapes: Sequence[Shape]) -> Equation:
    if len(shapes) != len(subscripts.inputs):
        raise ValueError(
            f"the subscripts name {_count(len(subscripts.inputs), 'operand')}, "
            f"but the call has {len(shapes)}"
        )
    inputs = tuple(
        [_fit(at, labels, shapes[at]) for at, labels in enumerate(subscripts.inputs)],
    )
    sizes: dict[str, int] = {}
    source: dict[str, int] = {}
    for at, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        own: dict[str, int] = {}
        for label, extent in zip(labels, shape, strict=True):
            if own.setdefault(label, extent) != extent:
                check_extents_known(at, shape)
                raise ValueError(
                    f"{_describe(label)} repeats on operand {at}, of shape {shape}, "
                    f"with extents {own[label]} and {extent}; a diagonal needs them equal"
                )
            if sizes.get(label, 1) == 1:
                sizes[label], source[label] = extent, at
            elif extent not in (1, sizes[label]):
                first = source[label]
                raise ValueError(
                    f"{_describe(label)} has extent {sizes[label]} on operand {first} "
                    f"({spell(subscripts.inputs[first])!r}, shape {shapes[first]}) but {extent} "
                    f"on operand {at} ({spell(subscripts.inputs[at])!r}, shape {shape})"
                )
    output = subscripts.output
    if ELLIPSIS in output:
        output = _expand(output, sum(label.startswith(ELLIPSIS) for label in sizes))
    if len(output) > MAX_RANK:
        raise ValueError(f"the output has more than {MAX_RANK} indices, which is the limit")
    return Equation(inputs, output, tuple(shapes), sizes)


def labels_of(subscripts: Subscripts, shapes: Sequence[Shape]) -> list[Labels]:
    """Returns a label for each axis of each operand, and then of the result. Only ranks count."""
    for at, (labels, shape) in enumerate(zip(subscripts.inputs, shapes, strict=False)):
        _fit(at, labels, shape)
    equation = bind(subscripts, [(1,) * len(shape) for shape in shapes])
    return [*equation.inputs, equation.output]


def check_out_shape(equation: Equation, shape: Shape) -> None:
    """As in NumPy, an axis of the result whose extent is 1 may be broadcast."""
    expected = equation.output_shape
    message = f"out has shape {shape}, but the result has shape {expected}"
    if len(shape) != len(expected):
        raise ValueError(message)
    for index, extent, needed in zip(equation.output, shape, expected, strict=True):
        if needed not in (1, extent):
            raise ValueError(f"{message}: they differ at index {index!r}")


def check_extents_known(at: int, shape: Shape) -> None:
    """Dask gives an unknown extent as NaN, which equals no extent, itself included."""
    if any(map(isnan, shape)):
        raise ValueError(
            f"operand {at} has shape {shape}, since its chunks' sizes are unknown: "
            "call its compute_chunk_sizes() first"
        )


def _fit(at: int, labels: Labels, shape: Shape) -> Labels:
    has_ellipsis = ELLIPSIS in labels
    named = len(labels) - has_ellipsis
    if named > len(shape) or (named < len(shape) and not has_ellipsis):
        raise ValueError(
            f"operand {at} has shape {shape}, but its subscripts {spell(labels)!r} "
            f"name {_count(named, 'axis', 'axes')}"
        )
    return _expand(labels, len(shape) - named) if has_ellipsis else labels


def _expand(labels: Labels, rank: int) -> Labels:
    """Names the ellipsis's axes from the right, which is how broadcasting lines them up."""
    at = labels.index(ELLIPSIS)
    return (*labels[:at], *[f"{ELLIPSIS}{n}" for n in range(rank, 0, -1)], *labels[at + 1 :])


def _describe(label: str) -> str:
    if label.startswith(ELLIPSIS):
        return f"axis -{label.removeprefix(ELLIPSIS)} of the ellipsis"
    return f"index {label!r}"


def _count(number: int, singular: str, plural: str = "") -> str:
    return f"{number} {singular if number == 1 else plural or singular + 's'}"
