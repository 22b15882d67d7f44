"""Checks index notation, and binds it to sizes and shapes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from einsmith.frontends.notation import (
    Assignment,
    Element,
    FunctionCall,
    Notation,
    NotationNode,
    NumberLiteral,
    elements_in,
    indices_in,
    is_sum,
    nodes_in,
)
from einsmith.frontends.subscripts import MAX_RANK
from einsmith.frontends.translation import translate
from einsmith.frontends.workload import Workload
from einsmith.ir import Affine, Program, Sizes
from einsmith.ir.dtypes import DType, name_of, summed_in
from einsmith.ir.expressions import OPERATORS
from einsmith.ir.layouts import Shape

ARITY = dict.fromkeys(("+", "-", "*", "/", "min", "max"), 2) | dict.fromkeys(
    ("relu", "gelu", "sigmoid", "tanh", "exp"), 1
)
_FUNCTIONS = ", ".join(["sum", *(name for name in ARITY if name not in OPERATORS)])


@dataclass(frozen=True)
class CheckedProgram:
    """Index notation that has passed every check that needs no sizes."""

    notation: Notation
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    elements: tuple[Element, ...]
    types: Mapping[str, DType]

    def bind(self, sizes: Sizes, shapes: Mapping[str, Shape]) -> Workload:
        """Binds sizes and shapes.

        An input with no shape is taken to end at its largest subscript.
        """
        fail, known = self.notation.fail, dict(shapes)
        given, by_tensor = set(self.inputs), defaultdict(list)
        for element in self.elements:
            by_tensor[element.tensor].append(element)
            for index, at in indices_in(element).items():
                if index not in sizes:
                    fail(at, f"index {index!r} has no size")
        for name, uses in by_tensor.items():
            if name not in known:
                known[name] = _least_shape(uses if name in given else uses[:1], sizes)
            shifted = _shifted_axes(uses)
            for use in uses:
                if problem := _mismatch(use, known[name], sizes, shifted):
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
        shifted = _shifted_axes(self.elements)
        for element in reversed(self.elements):
            for axis, (subscript, extent) in enumerate(_axes([element], shapes)):
                if subscript.index and (element.tensor, axis) not in shifted:
                    found[subscript.index] = extent
        for target, _, value in self.notation.assignments:
            reads = elements_in(value)
            found = _plain_extents(reads, known) | found
            for index in indices_in(target):
                if index not in found:
                    found[index] = _window_count(index, reads, known, {**usual, **found})
            known.setdefault(target.tensor, _least_shape([target], found))
        return {index: found.get(index, size) for index, size in usual.items()}


def _axes(elements: Sequence[Element], shapes: Mapping[str, Shape]) -> Iterator[tuple[Affine, int]]:
    for element in elements:
        yield from zip(element.subscripts, shapes.get(element.tensor, ()), strict=False)


def _plain_extents(elements: Sequence[Element], shapes: Mapping[str, Shape]) -> dict[str, int]:
    return {x.index: extent for x, extent in reversed(list(_axes(elements, shapes))) if x.index}


def _window_count(
    index: str, reads: Sequence[Element], shapes: Mapping[str, Shape], sizes: Sizes
) -> int:
    """Returns how many windows fit, if the padding at the start is repeated at the end."""
    for subscript, extent in _axes(reads, shapes):
        if (step := dict(subscript.terms).get(index, 0)) > 0:
            low, high = subscript.range({**sizes, index: 1})
            return max(0, (extent - 1 + max(0, -low) - high) // step + 1)
    return sizes[index]


def _least_shape(uses: Sequence[Element], sizes: Sizes) -> Shape:
    shape = []
    for subscripts in zip(*(use.subscripts for use in uses), strict=True):
        plain = [sizes[x.index] for x in subscripts if x.index]
        shape.append(plain[0] if plain else max(0, *(x.range(sizes)[1] + 1 for x in subscripts)))
    return tuple(shape)


def _shifted_axes(elements: Sequence[Element]) -> set[tuple[str, int]]:
    """Returns the axes that may have any extent, each as its tensor's name and its number."""
    return {
        (x.tensor, axis) for x in elements for axis, y in enumerate(x.subscripts) if not y.index
    }


def _mismatch(
    use: Element, shape: Shape, sizes: Sizes, shifted: set[tuple[str, int]]
) -> str | None:
    if len(shape) != len(use.subscripts):
        return f"{use.tensor} has {len(use.subscripts)} subscript(s), but its shape is {shape}"
    for axis, (subscript, extent) in enumerate(zip(use.subscripts, shape, strict=True)):
        if (
            subscript.index
            and sizes[subscript.index] != extent
            and (use.tensor, axis) not in shifted
        ):
            size = f"{subscript.index}={sizes[subscript.index]}"
            return f"axis {axis} of {use.tensor} has extent {extent}, but its index has size {size}"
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
    for assignment in notation.assignments:
        target, reads = assignment.target, elements_in(assignment.value)
        _check_assignment(notation, assignment, dtype)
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
    return CheckedProgram(notation, tuple(inputs), wanted, tuple(elements), types)


def _check_assignment(notation: Notation, assignment: Assignment, dtype: DType) -> None:
    fail, (target, accumulates, value) = notation.fail, assignment
    left = indices_in(target)
    plain = [subscript.index for subscript in target.subscripts]
    if not accumulates and (None in plain or len(set(plain)) < len(plain)):
        fail(target.at, "the left side of = takes distinct, plain indices; only += can scatter")
    for node in (target, *nodes_in(value)):
        if isinstance(node, Element) and len(node.subscripts) > MAX_RANK:
            fail(node.at, f"a tensor may have {MAX_RANK} subscripts at most")
        elif (
            isinstance(node, NumberLiteral)
            and isinstance(node.value, complex)
            and dtype.kind != "c"
        ):
            fail(node.at, f"this number is imaginary, but the dtype is {name_of(dtype)}")
        elif isinstance(node, FunctionCall):
            _check_call(notation, node, dtype)

    def check_indices(node: NotationNode) -> None:
        if isinstance(node, FunctionCall) and not is_sum(node):
            for argument in node.arguments:
                check_indices(argument)
        for index, at in indices_in(node).items() if isinstance(node, Element) else ():
            if index not in left:
                fail(at, f"index {index!r} is neither on the left nor inside sum(...)")

    check_indices(value)


def _check_call(notation: Notation, call: FunctionCall, dtype: DType) -> None:
    arity = 1 if is_sum(call) else ARITY.get(call.function)
    if arity is None:
        notation.fail(call.at, f"there is no function {call.function!r}; there are: {_FUNCTIONS}")
    if arity != len(call.arguments):
        notation.fail(
            call.at, f"{call.function} takes {arity} argument(s), not {len(call.arguments)}"
        )
    if is_sum(call):
        for inner in filter(is_sum, nodes_in(call.arguments[0])):
            notation.fail(inner.at, "sums do not nest; give the inner one a line of its own")
    elif dtype.kind == "c" and call.function not in OPERATORS:
        notation.fail(
            call.at, f"{call.function} takes real numbers, but the dtype is {name_of(dtype)}"
        )
