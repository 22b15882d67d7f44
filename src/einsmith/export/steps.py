"""Prints the calls that run one statement of an export, with the loops and slabs that it needs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from einsmith.export.code import Code, identifiers_in
from einsmith.export.interface import Interface
from einsmith.export.names import Names
from einsmith.ir import Access, Affine, Fused, Sizes, Statement
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import Size
from einsmith.planning.rewriting import substituted
from einsmith.planning.scatters import is_gather, unrolled_indices
from einsmith.runtime.plans import FusedStep, Scheduler, Step
from einsmith.runtime.programs.padding import adds_up_apart, apart, pad, reading_slabs
from einsmith.targets.epilogues import joined

Layouts = Mapping[str, Layout]


class Body(NamedTuple):
    """Of the function that runs one step."""

    text: str
    accesses: Sequence[Access]  # in the order in which it takes their tensors


class Launch(NamedTuple):
    number: int
    step: Step[Any] | FusedStep
    body: str
    tensor_count: int
    parameters: list[str]  # after the tensors


class Backend(Protocol):
    call: str  # how a call of step number {} starts, up to its first tensor
    is_dynamic: bool  # whether its steps take extents at run time

    def route(
        self, statement: Statement, sizes: Sizes, layouts: Layouts
    ) -> tuple[Statement, dict[str, int] | None]:
        """As the kernels take it; and if it must read padded slabs, the blocks of those."""

    def scheduler(self, layouts: Layouts, sizes: Sizes) -> Scheduler[Any]: ...

    def body(self, step: Step[Any] | FusedStep, layouts: Layouts, adds: str) -> Body:
        """`adds` says whether a plain step adds to its result."""


class Steps:
    def __init__(self, interface: Interface, backend: Backend, code: Code, names: Names) -> None:
        self.launches: list[Launch] = []
        self.backend, self._code, self._names = backend, code, names
        self.pointers = {array.tensor: array.name for array in interface.arrays}
        self._variables = [*interface.extents, *interface.derived]
        self._lacking: dict[str, str] = {}
        self._lacks_total = ""
        self._totals: set[str] = set()  # partial sums, which are absent when a factor is

    def _variable(self, wanted: str, guide: int) -> int:
        self._variables.append(self._names.fresh(wanted))
        return Size.named(self._variables[-1], guide)

    def _constant(self, wanted: str, value: str, guide: int) -> int:
        variable = self._variable(wanted, guide)
        self._code.add(f"const int64_t {variable} = {value};")
        return variable

    def note_absence(self, statement: Statement | Fused, lacking: dict[str, str]) -> None:
        """`lacking` has the test of whether each tensor is absent. A step reads NULL as zeros."""
        self._lacking = lacking
        tests = {lacking[x.tensor]: None for x in statement.factors if x.tensor in lacking}
        needs_test = isinstance(statement, Statement) and not statement.is_product
        self._lacks_total = joined(True, list(tests)) if needs_test else ""

    def to_read(self, tensor: str) -> str:
        """Returns a tensor's pointer, or NULL where the tensor is absent."""
        pointer = self.pointers[tensor]
        test = self._lacks_total if tensor in self._totals else self._lacking.get(tensor)
        return f"({test} ? NULL : {pointer})" if test and test != f"!{pointer}" else pointer

    def add(self, statement: Statement | Fused, sizes: Sizes, layouts: Layouts) -> None:
        if isinstance(statement, Fused):
            self._steps(statement, sizes, layouts)
        elif self.backend.is_dynamic and _may_scatter(statement.output, sizes, layouts):
            self._scatter(statement, dict(sizes), layouts)
        else:
            self._gather(statement, sizes, layouts)

    def _scatter(self, statement: Statement, sizes: dict[str, int], layouts: Layouts) -> None:
        """One pass for each tap, over the positions at which it lands inside the array."""
        code, output = self._code, statement.output
        with ExitStack() as loops:
            taps = {}
            for index in unrolled_indices(output, sizes):
                tap = self._variable(f"tap_{index}", 0)
                loops.enter_context(
                    code.block(f"for (int64_t {tap} = 0; {tap} < {sizes[index]}; {tap}++)")
                )
                taps[index] = Affine((), tap)
            piece, moves = substituted(statement, taps), {}
            axes = zip(piece.output.subscripts, layouts[output.tensor].shape, strict=True)
            lands = [(x, extent) for x, extent in axes if not x.index or sizes[x.index] != extent]
            for subscript, extent in lands:
                is_late = isinstance(subscript.offset, Size) or isinstance(extent, Size)
                if not subscript.terms and (is_late or not 0 <= subscript.offset < extent):
                    loops.enter_context(code.block(f"if (es_inside({subscript.offset}, {extent}))"))
            for index in {x.terms[0][0]: 0 for x, _ in lands if x.terms}:
                first, end = "0", str(sizes[index])
                for subscript, extent in lands:
                    if step := dict(subscript.terms).get(index):
                        line = f"{step}, {subscript.offset}, {extent}"
                        first, end = f"es_first({first}, {line})", f"es_end({end}, {line})"
                start = self._constant(f"first_{index}", first, 0)
                count = f"es_larger(0, {end} - {start})"
                sizes[index] = self._constant(f"count_{index}", count, sizes[index])
                moves[index] = Affine(((index, 1),), start)
            self._gather(substituted(piece, moves), sizes, layouts)

    def _gather(self, statement: Statement, sizes: Sizes, layouts: Layouts) -> None:
        statement, blocks = self.backend.route(statement, sizes, layouts)
        if blocks is None:
            self._steps(statement, sizes, layouts)
        elif adds_up_apart(statement, blocks):
            summing, finishing = apart(statement, f"total'apart{len(self.launches)}")
            total = summing.output
            shape = tuple(sizes[index] for index in total.indices)
            layouts = {**layouts, total.tensor: Layout.contiguous(shape, total.dtype)}
            with self._holding([total.tensor], layouts):
                self._slabs(summing, blocks, sizes, layouts)
                self._steps(finishing, sizes, layouts)
        else:
            self._slabs(statement, blocks, sizes, layouts)

    def _slabs(
        self, statement: Statement, blocks: dict[str, int], sizes: Sizes, layouts: Layouts
    ) -> None:
        code, counts, moves, resumed = self._code, dict(sizes), {}, []
        blocks = {x: max(y, 2) if isinstance(sizes[x], Size) else y for x, y in blocks.items()}
        padded = pad(statement, sizes, layouts, blocks)
        layouts = {**layouts, **{x: self._named(x, own) for x, own in padded.layouts.items()}}
        with self._holding(list(padded.slabs), layouts), ExitStack() as loops:
            for index, block in blocks.items():
                first, extent = self._variable(f"first_{index}", 0), sizes[index]
                goes_on = f"{first} < {extent}"
                if index not in statement.output.indices:
                    resumed.append(f"{first} > 0")
                    goes_on = f"!{first} || " * isinstance(extent, Size) + goes_on
                head = f"for (int64_t {first} = 0; {goes_on}; {first} += {block})"
                loops.enter_context(code.block(head))
                counts[index], moves[index] = block, Affine(((index, 1),), first)
                if isinstance(extent, Size) or extent % block:
                    count = f"es_smaller({block}, {extent - first})"
                    counts[index] = self._constant(f"count_{index}", count, block)
            moved = substituted(statement, moves)
            slabs = dict(zip(padded.slabs, (x for x in moved.factors if x.bounded), strict=True))
            for slab, access in slabs.items():
                self._fill(slab, access, counts, layouts)
            inner = reading_slabs(moved, slabs, counts)
            adds = "true" if statement.accumulates else " || ".join(resumed)
            self._steps(replace(inner, accumulates=bool(adds)), counts, layouts, adds)

    def _named(self, slab: str, layout: Layout) -> Layout:
        """An extent that is a sum gets a name, which keeps the strides short."""
        shape = tuple(
            self._constant(f"{slab}_extent_{at}", str(x), x)
            if isinstance(x, Size) and len(x.terms) > 1
            else x
            for at, x in enumerate(layout.shape)
        )
        nesting = sorted(range(len(shape)), key=lambda at: (layout.strides[at], -at))
        return Layout.nested(shape, layout.dtype, nesting)

    def _fill(self, slab: str, access: Access, sizes: Sizes, layouts: Layouts) -> None:
        source, own = layouts[access.tensor], layouts[slab]
        axes = []
        for at in sorted(range(len(own.shape)), key=lambda at: (own.strides[at], -at)):
            low, high = access.subscripts[at].range(sizes)
            values = (low, high - low + 1, source.shape[at], source.strides[at], own.strides[at])
            axes.append(values)
        table, memory = self._names.fresh(f"{slab}_axes"), self.pointers[slab]
        with self._code.block(f"es_axis {table}[] =", "};"):
            for axis in axes:
                self._code.add_list("{", axis, "},")
        self.pointers[slab] = self._names.fresh(f"{access.tensor}_slab")
        arguments = [memory, self.to_read(access.tensor), own.dtype.itemsize, table, len(axes)]
        head = f"const void *{self.pointers[slab]} = es_pad("
        self._code.add_list(head, ["state", *arguments], ");")

    @contextmanager
    def _holding(self, tensors: list[str], layouts: Layouts) -> Iterator[None]:
        names = [self._names.fresh(f"{x}_memory" if "'padded" in x else x) for x in tensors]
        for tensor, name in zip(tensors, names, strict=True):
            self.pointers[tensor] = name
            self._totals |= set() if "'padded" in tensor else {tensor}
            self._code.add_list(f"void *{name} = es_take(", ["state", layouts[tensor].bytes], ");")
        yield
        for name in names[:1]:
            self._code.add(f"es_give_back(state, {name});")

    def _steps(
        self, statement: Statement | Fused, sizes: Sizes, layouts: Layouts, adds: str = ""
    ) -> None:
        scheduler = self.backend.scheduler(layouts, sizes)
        scheduler.add(statement)
        with self._holding([x for x in scheduler.layouts if x not in layouts], scheduler.layouts):
            for step in scheduler.steps:
                accumulates = isinstance(step, Step) and step.statement.accumulates
                condition = (adds or "true") if accumulates else "false"
                self._launch(step, self.backend.body(step, scheduler.layouts, condition))

    def _launch(self, step: Step[Any] | FusedStep, body: Body) -> None:
        used, number = set(identifiers_in(body.text)), len(self.launches) + 1
        variables = [name for name in self._variables if name in used]
        parameters = [f"int64_t {name}" for name in variables]
        self.launches.append(Launch(number, step, body.text, len(body.accesses), parameters))
        written = {output.tensor for output in step.statement.outputs}
        names = [access.tensor for access in body.accesses]
        tensors = [self.pointers[x] if x in written else self.to_read(x) for x in names]
        tensors[-1] += "}"
        self._code.add_list(self.backend.call.format(number), [*tensors, *variables], ", state);")


def _may_scatter(output: Access, sizes: Sizes, layouts: Layouts) -> bool:
    """Whether a write could fall outside its array, or on an element that another one has."""
    shape = layouts[output.tensor].shape
    if any(isinstance(x, Size) for x in (*shape, *map(sizes.__getitem__, output.indices))):
        return any(
            not x.index or sizes[x.index] != n
            for x, n in zip(output.subscripts, shape, strict=True)
        )
    return not is_gather(output, shape, sizes)
