"""Checks index notation, and binds it to sizes and shapes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from einsmith.frontends.subscripts import MAX_RANK
from einsmith.frontends.syntax import (
    Assignment,
    Element,
    FunctionCall,
    Notation,
    NotationNode,
    NumberLiteral,
    as_subscript,
    elements_in,
    indices_in,
    nodes_in,
)
from einsmith.frontends.translation import translate
from einsmith.frontends.workload import Workload
from einsmith.ir import Program, Sizes
from einsmith.ir.dtypes import INT64, DType, name_of, summed_in
from einsmith.ir.expressions import ARITY, COMPLEX_FUNCTIONS, WHOLE_EXPONENTS
from einsmith.ir.layouts import Shape

_LARGEST_DIVISOR = 1_000_000  # Single precision adds two remainders exactly.


@dataclass(frozen=True)
class CheckedProgram:
    """Index notation that has passed every check that needs no sizes."""

    notation: Notation
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    elements: tuple[Element, ...]
    types: Mapping[str, DType]
    tables: frozenset[str]  # These inputs are index arrays.
    shifted: frozenset[tuple[str, int]]  # These axes of those tensors may have any extent.

    @cached_property
    def indices(self) -> dict[str, int]:
        """Returns every index in order, with the offset at which it first appears."""
        places: dict[str, int] = {}
        for target, _, value in self.notation.assignments:
            for node in (*nodes_in(target), *nodes_in(value)):
                if not isinstance(node, FunctionCall):
                    for index, at in indices_in(node).items():
                        places.setdefault(index, at)
        return places

    def bind(self, sizes: Sizes, shapes: Mapping[str, Shape]) -> Workload:
        """Binds sizes and shapes.

        An input with no shape is taken to end at its largest subscript.
        """
        fail, known = self.notation.fail, dict(shapes)
        given, by_tensor = set(self.inputs), defaultdict(list)
        for element in self.elements:
            by_tensor[element.tensor].append(element)
        for index, at in self.indices.items():
            if index not in sizes:
                fail(at, f"index {index!r} has no size")
        for name, uses in by_tensor.items():
            if name not in known:
                known[name] = _least_shape(uses if name in given else uses[:1], sizes)
            for use in uses:
                if problem := _mismatch(use, known[name], sizes, self.shifted, name in self.tables):
                    fail(use.at, problem)
        statements = translate(self.notation.assignments, self.types, sizes, known)
        inputs = {name: known[name] for name in self.inputs}
        program = Program(statements, self.outputs)
        return Workload(self.notation.text, program, sizes, self.inputs, inputs)

    def sizes_from(self, shapes: Mapping[str, Shape], usual: Sizes) -> dict[str, int]:
        """Infers the indices' sizes from the inputs' shapes.

        An index has the extent of the first axis that it subscripts plainly, and by preference of
        one that no access shifts. Else, if it is on the left, it may slide a window. Any other
        keeps its usual size.
        """
        known, found = dict(shapes), _plain_extents(self.elements, shapes)
        for element, axis, extent in _axes(self.elements[::-1], shapes):
            if (index := _sized_by(element, axis)) and (element.tensor, axis) not in self.shifted:
                found[index] = extent
        for target, _, value in self.notation.assignments:
            reads = elements_in(value)
            found = _plain_extents(reads, known) | found
            for index in indices_in(target):
                if index not in found:
                    found[index] = _window_count(index, reads, known, {**usual, **found})
            known.setdefault(target.tensor, _least_shape([target], {**usual, **found}))
        return {index: found.get(index, size) for index, size in usual.items()}


def _axes(
    elements: Sequence[Element], shapes: Mapping[str, Shape]
) -> Iterator[tuple[Element, int, int]]:
    """Yields each element with each of its axes and that axis's extent, where that is known."""
    for element in elements:
        for axis, extent in enumerate(shapes.get(element.tensor, ())[: len(element.subscripts)]):
            yield element, axis, extent


def _sized_by(element: Element, axis: int) -> str | None:
    """Returns the name whose size is the axis's extent: its plain index, or its period."""
    period = element.periods.get(axis)
    return period if isinstance(period, str) else element.index_on(axis)


def _plain_extents(elements: Sequence[Element], shapes: Mapping[str, Shape]) -> dict[str, int]:
    axes = reversed(list(_axes(elements, shapes)))
    return {name: extent for x, axis, extent in axes if (name := _sized_by(x, axis))}


def _window_count(
    index: str, reads: Sequence[Element], shapes: Mapping[str, Shape], sizes: Sizes
) -> int:
    """Returns how many windows fit, if the padding at the start is repeated at the end."""
    for element, axis, extent in _axes(reads, shapes):
        subscript = element.subscripts[axis]
        if axis in element.lookups or not (step := dict(subscript.terms).get(index, 0)):
            continue
        if axis in element.periods:
            return -(-extent // abs(step))
        if step > 0:
            low, high = subscript.range({**sizes, index: 1})
            return max(0, (extent - 1 + max(0, -low) - high) // step + 1)
    return sizes[index]


def _period(use: Element, axis: int, sizes: Sizes) -> int | None:
    """A name with no size stands for the axis's extent, whatever that is."""
    period = use.periods.get(axis)
    return sizes.get(period) if isinstance(period, str) else period


def _least_shape(uses: Sequence[Element], sizes: Sizes) -> Shape:
    return tuple(_least_extent(uses, axis, sizes) for axis in range(len(uses[0].subscripts)))


def _least_extent(uses: Sequence[Element], axis: int, sizes: Sizes) -> int:
    extents = []
    for use in uses:
        subscript, period = use.subscripts[axis], _period(use, axis, sizes)
        if period is not None:
            return period
        if index := use.index_on(axis):
            return sizes[index]
        if axis in use.lookups:  # This is only a guess to plan with: no element is read twice.
            step, table = use.lookups[axis]
            extents.append(abs(step) * prod(sizes[index] for index in indices_in(table)))
        elif axis in use.periods:
            extents += [sizes[index] for index, _ in subscript.terms] or [1]
        else:
            extents.append(subscript.range(sizes)[1] + 1)
    return max(0, *extents)


def _shifted_axes(elements: Sequence[Element]) -> frozenset[tuple[str, int]]:
    return frozenset(
        (x.tensor, axis)
        for x in elements
        for axis, subscript in enumerate(x.subscripts)
        if x.is_affine(axis) and not subscript.index
    )


def _mismatch(
    use: Element, shape: Shape, sizes: Sizes, shifted: frozenset[tuple[str, int]], is_table: bool
) -> str | None:
    if len(shape) != len(use.subscripts):
        return f"{use.tensor} has {len(use.subscripts)} subscript(s), but its shape is {shape}"
    is_used = all(sizes[index] for index in indices_in(use))
    for axis, (subscript, extent) in enumerate(zip(use.subscripts, shape, strict=True)):
        index, period = use.index_on(axis), _period(use, axis, sizes)
        problem = None
        if index and sizes[index] != extent and (use.tensor, axis) not in shifted:
            problem = f"its index has size {index}={sizes[index]}"
        elif period not in (None, extent):
            problem = f"its period is {period}"
        elif is_used and not use.is_affine(axis) and not extent:
            problem = "an element of it is needed"
        elif is_used and is_table and use.is_affine(axis) and not subscript.fits(extent, sizes):
            problem = f"{subscript} leaves it, which an index array's subscript must not"
        if problem:
            return f"axis {axis} of {use.tensor} has extent {extent}, but {problem}"
    return None


def check_program(
    notation: Notation, dtype: DType, outputs: Sequence[str] | None
) -> CheckedProgram:
    if summed_in(dtype).kind not in "fc":
        raise TypeError(f"index notation takes floats and complex numbers, not {name_of(dtype)}")
    inputs: dict[str, None] = {}
    assigned: dict[str, None] = {}
    elements: list[Element] = []
    ranks: dict[str, int] = {}
    real: set[str] = set()
    for assignment in notation.assignments:
        target = assignment.target
        reads = elements_in(target)[1:] + elements_in(assignment.value)
        _check_assignment(notation, assignment, dtype)
        if dtype.kind == "c" and not _is_real(notation, assignment.value, real, dtype):
            real.discard(target.tensor)
        elif not assignment.accumulates:
            real.add(target.tensor)
        for element in (target, *reads):
            rank = ranks.setdefault(element.tensor, len(element.subscripts))
            if len(element.subscripts) != rank:
                notation.fail(element.at, f"{element.tensor} had {rank} subscript(s) before")
        used = [target, *reads] if assignment.accumulates else reads
        inputs |= {x.tensor: None for x in used if x.tensor not in assigned}
        if not assignment.accumulates and (target.tensor in assigned or target.tensor in inputs):
            message = f"{target.tensor} already has a value; add to it with +=, or use a new name"
            notation.fail(target.at, message)
        assigned[target.tensor] = None
        elements += [target, *reads]

    wanted = (notation.assignments[-1].target.tensor,) if outputs is None else tuple(outputs)
    for name in wanted:
        if name not in assigned:
            raise ValueError(
                f"outputs names {name!r:.80}, but the program assigns {', '.join(assigned)}"
            )
    types = dict.fromkeys(ranks, summed_in(dtype)) | dict.fromkeys((*inputs, *wanted), dtype)
    tables = _index_arrays(notation, elements)
    types |= dict.fromkeys(tables, INT64)
    shifted = _shifted_axes(elements)
    return CheckedProgram(notation, tuple(inputs), wanted, tuple(elements), types, tables, shifted)


def _index_arrays(notation: Notation, elements: Sequence[Element]) -> frozenset[str]:
    reads = {table.at: table.tensor for x in elements for _, table in x.lookups.values()}
    names = frozenset(reads.values())
    for element in elements:
        if element.tensor in names and element.at not in reads:
            problem = "is an index array, so it can only be read, and only in a subscript"
            notation.fail(element.at, f"{element.tensor} {problem}")
        for axis, (_, table) in element.lookups.items():
            shared = indices_in(table).keys() & dict(element.subscripts[axis].terms)
            if shared and axis not in element.periods:
                problem = f"is both added to {table.tensor} and one of its subscripts"
                cure = f"add it to {table.tensor}'s values instead"
                notation.fail(table.at, f"{min(shared)!r} {problem}; {cure}")
    return names


def _check_assignment(notation: Notation, assignment: Assignment, dtype: DType) -> None:
    fail, (target, accumulates, value) = notation.fail, assignment
    plain = list(map(target.index_on, range(len(target.subscripts))))
    if not accumulates and (None in plain or len(set(plain)) < len(plain)):
        fail(target.at, "the left side of = takes distinct, plain indices; only += can scatter")
    for node in (*nodes_in(target), *nodes_in(value)):
        if isinstance(node, Element) and len(node.subscripts) > MAX_RANK:
            fail(node.at, f"a tensor may have {MAX_RANK} subscripts at most")
        elif (
            isinstance(node, NumberLiteral)
            and isinstance(node.value, complex)
            and dtype.kind != "c"
        ):
            fail(node.at, f"this number is imaginary, but the dtype is {name_of(dtype)}")
        elif isinstance(node, FunctionCall) and node.function == "%":
            dividend, divisor = as_subscript(node.arguments[0]), node.arguments[1]
            if not (dividend and dividend.terms):
                fail(node.at, "% takes indices on its left, as in (i + 2*j - 1) % 3")
            size = divisor.value if isinstance(divisor, NumberLiteral) else 0
            if size.imag or size.real % 1 or not 0 < size.real <= _LARGEST_DIVISOR:
                fail(node.at, f"% takes a whole number from 1 to {_LARGEST_DIVISOR:,} on its right")
        elif isinstance(node, FunctionCall) and node.over is None:
            name, count = node.function, len(node.arguments)
            if (arity := ARITY.get(name, 1)) != count:
                wanted = "1 or 2" if name in ("min", "max") else arity
                fail(node.at, f"{name} takes {wanted} argument(s), not {count}")


def _is_real(notation: Notation, node: NotationNode, real: set[str], dtype: DType) -> bool:
    """Tells whether a value in a complex program is real. It fails where one must be and is not."""
    if not isinstance(node, FunctionCall):
        is_imaginary = isinstance(node, NumberLiteral) and isinstance(node.value, complex)
        return node.tensor in real if isinstance(node, Element) else not is_imaginary
    name, last = node.function, node.arguments[-1]
    are_real = [_is_real(notation, x, real, dtype) for x in node.arguments]
    is_whole_power = (
        name == "**" and isinstance(last, NumberLiteral) and last.value in WHOLE_EXPONENTS
    )
    if not (all(are_real) or is_whole_power or name in ("sum", *COMPLEX_FUNCTIONS)):
        notation.fail(node.at, f"{name} takes real numbers, but the dtype is {name_of(dtype)}")
    return name == "abs" or all(are_real[name == "where" :])
