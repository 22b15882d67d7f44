"""Prints an export's test of an index array, and the conditions that its extents must meet."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

from einsmith.export.code import Code
from einsmith.frontends.formula import Formula
from einsmith.frontends.index_ranges import IndexRange
from einsmith.frontends.presets import AnyProblem
from einsmith.frontends.workload import Workload
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import Size


def index_test(
    ranges: Iterable[IndexRange],
    layout: Layout,
    extents: Iterable[str],
    spelled: Callable[[int], str],
) -> str:
    """Returns the body of a function of `es_values` and the extents."""
    code, steps = Code(), [stride // layout.dtype.itemsize for stride in layout.strides]
    code.add_wrapped(", ".join(f"(void){name}" for name in ("es_values", *extents)) + ";")
    for wanted in ranges:
        with ExitStack() as loops:
            offset = sum(
                start * step for (start, _, _), step in zip(wanted.box, steps, strict=True)
            )
            for axis in reversed(layout.fastest_first):
                (_, count, stride), name = wanted.box[axis], f"es_i{axis}"
                offset += Size.named(name, 0) * stride * steps[axis]
                head = f"for (int64_t {name} = 0; {name} < {spelled(count)}; {name}++)"
                loops.enter_context(code.block(head))
            # A product that would overflow an integer is merely large in floating point.
            value = f"{wanted.step}.0 * " * (wanted.step > 1) + f"es_values[{spelled(offset)}]"
            faults = [f"{value} < {spelled(wanted.least)}", f"{value} > {spelled(wanted.most)}"]
            code.add_list("if (", faults, ") return false;", " ||")
    code.add("return true;")
    return str(code)


def subscript_faults(workload: Workload) -> Iterator[list[tuple[int, int]]]:
    """Yields what extents given at run time must not do, each as pairs that are all in order.

    They must not leave nothing to wrap around, nor take an index array's subscript outside it.
    """
    sizes = workload.sizes
    for access in dict.fromkeys(workload.accesses()):
        is_used = [(0, sizes[index]) for index in access.indices]
        irregular = access.periodic | {x.axis for x in access.lookups}
        for axis, subscript in enumerate(access.subscripts):
            if axis in irregular:
                yield [(workload.shape_of(access.tensor)[axis], 1), *is_used]
            elif access.tensor in workload.tables:
                low, high = subscript.range(sizes)
                yield [(low, 0), *is_used]
                if (extent := workload.shape_of(access.tensor)[axis]) != high + 1:
                    yield [(extent, high + 1), *is_used]


def irregular_axes(
    problem: AnyProblem, dtype: DType, is_dynamic: bool
) -> dict[tuple[str, int], int | str | None]:
    """Returns each axis that wraps or that an index array subscripts, with any period.

    A fixed export is refused if the extent of such an axis would be only a guess.
    """
    if not isinstance(problem, Formula):
        return {}
    program = problem.checked(dtype)
    gathered = {(x.tensor, axis): x for x in program.elements for axis in x.lookups}
    periods = {(x.tensor, axis): y for x in program.elements for axis, y in x.periods.items()}
    known = {place for place, x in periods.items() if isinstance(x, int) or x in problem.sizes}
    for element in program.elements:
        axes = range(len(element.subscripts))
        known.update((element.tensor, axis) for axis in axes if element.index_on(axis))
    for place, element in gathered.items():
        if not (is_dynamic or place in known or element.tensor in problem.shapes):
            program.notation.fail(element.at, f"to export this, give the shape of {element.tensor}")
    return dict.fromkeys(gathered) | periods
