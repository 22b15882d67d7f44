"""Prints a region's statements as `run_rows`, in the terms of rows.cuh."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from einsmith.ir import Access, Affine, Constant, IndexValue, Statement, Total
from einsmith.ir.statements import REDUCTIONS
from einsmith.planning.absence import absence_of
from einsmith.planning.cascades.passes import Passes
from einsmith.planning.cascades.regions import reduced_in, space_of
from einsmith.planning.view import index_strides
from einsmith.targets.epilogues import joined
from einsmith.targets.gpu.cascade.choose import VOTE_BYTES, CascadeTiling, StagedOperand
from einsmith.targets.gpu.cascade.program import source_of
from einsmith.targets.gpu.nest.places import Places
from einsmith.targets.gpu.types import epilogue_text, type_name
from einsmith.targets.initialisers import INDENT

_HEAD = """\
template <class Call, class Shape>
static DEVICE void run_rows(const Call &call, const Shape &shape, Index first_row, Index *at) {"""


class RowsPrinter:
    """A call passes the `tensors` in order. `flag` is finite if all that a mask may skip is."""

    def __init__(
        self,
        tiling: CascadeTiling,
        indices: Sequence[str],
        tensors: Sequence[str],
        flag: Access | None,
        number: Callable[[int], str],
    ) -> None:
        self._tiling, self._program, self._flag = tiling, tiling.problem.program, flag
        self._indices, self._tensors, self._number = list(indices), list(tensors), number
        statements = self._program.statements
        self._tiles = {x.output.tensor: x.output for x in statements}
        self._names = {name: f"tile{at}" for at, name in enumerate(self._tiles)}
        reads = list({x: 0 for y in statements for x in y.reads if x.tensor not in self._tiles})
        self._places = Places(indices, tiling.problem.layouts, reads, self._pointer, number)
        self._absent: dict[str, str | None] | None = None  # The quick pass has all its tensors.
        self._lines, self._depth = [_HEAD], 1

    def text(self) -> str:
        program, start = self._program, VOTE_BYTES
        for name, access in self._tiles.items():
            self._add(f"[[maybe_unused]] Sum {self._names[name]}[{self._count(access)}];")
        for at, operand in enumerate(self._tiling.operands):
            kind = type_name(operand.access.dtype)
            self._add(f"{kind} *const staged{at} = ({kind} *)(shared_memory() + {start});")
            start += operand.buffers * operand.tile_bytes
        if fixed := [x for x in self._tiling.operands if program.column not in (x.k, x.n)]:
            self._stage(fixed, "", "")
            self._add("wait_for_copies<0>();", "sync_block();")
        if program.quick:
            self._quick(program.quick)
            with self._block("if (!is_done)", "Each reduction now has a pass of its own."):
                self._exact()
        else:
            self._exact()
        for access in program.stored:
            kind, value = type_name(access.dtype), self._element(access)
            with self._each(width := program.width_of(access), "The results are stored."):
                tests = [*self._inside(access), *["thread_index() % 4 == 0"] * (not width)]
                place = f"(({kind} *){self._pointer(access)})[{self._places.location(access)[0]}]"
                self._add(f"if ({' && '.join(tests)}) {place} = convert<{kind}>({value});")
        return "\n".join([*self._lines, "}"])

    def _quick(self, passes: Passes) -> None:
        tests = [f"call.tensors[{at}]" for at in range(len(self._tensors))]
        if self._flag:
            tests.append(f"*(const Sum *){self._pointer(self._flag)} * 0 == 0")
        self._add(f"bool is_done = {' && '.join(tests)};")
        with self._block("if (is_done)", "One pass does it all, if its values stay finite."):
            self._passes(passes, self._program.mask.bounds)
            for check in self._program.checks:
                with self._each(None):
                    self._add(
                        f"is_done &= at[0] >= {self._extent(0)} || {self._element(check)} * 0 == 0;"
                    )
            if self._program.checks:
                self._add(
                    "is_done = !any_in_block<THREADS>(!is_done, (unsigned *)shared_memory());"
                )

    def _exact(self) -> None:
        self._absent = {}
        for statement in self._program.region.statements:
            self._note_absence(statement)
        self._passes(self._program.exact, ())

    def _note_absence(self, statement: Statement) -> None:
        """A tile is absent if all that is written to it is, as in `planning/absence.py`."""
        assert self._absent is not None

        def of_leaf(leaf: Access | Total) -> str | None:
            return self._is_absent(leaf) if isinstance(leaf, Access) else self._lacks(statement)

        value = absence_of(statement.epilogue, of_leaf, joined)
        value = value if statement.reduction == "sum" else None
        earlier = self._absent.get(name := statement.output.tensor, value)
        self._absent[name] = value and earlier and joined(False, list({earlier: 0, value: 0}))

    def _is_absent(self, access: Access) -> str | None:
        if self._absent is None:
            return None
        if access.tensor in self._tensors and access.tensor not in self._tiles:
            return f"!{self._pointer(access)}"
        return self._absent.get(access.tensor)

    def _lacks(self, product: Statement) -> str | None:
        tests = [x for x in map(self._is_absent, product.factors) if x]
        return joined(True, tests) if tests else None

    def _passes(self, passes: Passes, bounds: Sequence[Affine]) -> None:
        for at, statements in enumerate(passes.between):
            if at:
                self._pass(passes.bodies[at - 1], bounds)
            for statement in statements:
                self._statement(statement)

    def _pass(self, body: Sequence[Statement], bounds: Sequence[Affine]) -> None:
        """The next tile's operands are copied while this one's are multiplied."""
        column, step = self._program.column, self._tiling.columns
        operands = list(dict.fromkeys(self._tiling.operand_of(x) for x in body if x.terms))
        reductions = [x for x in body if column in reduced_in(x)]
        for statement in (x for x in reductions if not x.accumulates):
            self._start(statement.output, statement.reduction)
        with self._block(""):
            self._add(f"Index first = 0, end = {self._extent(self._indices.index(column))};")
            if bounds:
                self._add(
                    f"while (first < end && ({self._is_masked(bounds, 'first')})) first += {step};"
                )
                last = f"(end - 1) / {step} * {step}"
                self._add(f"while (first < end && ({self._is_masked(bounds, last)})) end = {last};")
            with self._block("if (first < end)"):
                self._stage(operands, "first", "")
            with self._block(
                f"KEEP_LOOP for (int buffer = 0; first < end; first += {step}, buffer ^= 1)"
            ):
                self._add("wait_for_copies<0>();", "sync_block();")
                if any(x.buffers > 1 for x in operands):
                    with self._block(f"if (first + {step} < end)"):
                        self._stage(operands, f"first + {step}", "(buffer ^ 1)")
                for statement in body:
                    self._statement(statement, adds=statement in reductions)
            self._add("sync_block();")

    def _is_masked(self, bounds: Sequence[Affine], first: str) -> str:
        """Returns the test that some bound is negative all over the tile."""
        program, tiling = self._program, self._tiling
        tiles = {
            program.rows[0]: ("first_row", tiling.rows),
            program.column: (first, tiling.columns),
        }
        tests = []
        for bound in bounds:
            terms, most = [], bound.offset
            for index, step in bound.terms:
                start, length = tiles.get(index, (f"at[{self._indices.index(index)}]", 1))
                terms.append(f"{step}ll * ({start})")
                most += max(step, 0) * (length - 1)
            tests.append(f"{' + '.join(terms)} < {-most}ll")
        return " || ".join(tests)

    def _stage(self, operands: Sequence[StagedOperand], first: str, buffer: str) -> None:
        for operand in operands:
            access, number = operand.access, self._tiling.operands.index(operand)
            strides = index_strides(access, self._tiling.problem.layouts[access.tensor].strides)
            steps = {x: self._number(y // access.dtype.itemsize) for x, y in strides.items()}
            starts = {x: f"at[{self._indices.index(x)}]" for x in self._program.rows if x in steps}
            starts |= {self._program.column: f"({first})"} if first else {}
            origin = " + ".join(f"{start} * {steps[x]}" for x, start in starts.items()) or "0"
            across, along = (operand.n, operand.k) if operand.k_major else (operand.k, operand.n)
            left = [self._left(x, starts.get(x)) for x in (operand.k, operand.n)]
            step = "1" if operand.vector > 1 else steps[along]
            arguments = [
                self._staged(operand, buffer),
                self._pointer(access),
                origin,
                steps[across],
            ]
            arguments += [step, *left]
            self._add(f"stage_operand<Operand{number}, THREADS>({', '.join(arguments)});")
        self._add("commit_copies();")

    def _staged(self, operand: StagedOperand, buffer: str) -> str:
        moved = f" + {buffer} * {operand.lines * operand.pitch}" * bool(
            buffer and operand.buffers > 1
        )
        return f"staged{self._tiling.operands.index(operand)}{moved}"

    def _statement(self, statement: Statement, adds: bool = False) -> None:
        """`adds` says that the pass has given the output its first value."""
        output, tile = statement.output, self._names[statement.output.tensor]
        reduction = f"Reduction::{statement.reduction.upper()}"
        if (statement.terms or statement.reduced) and not (adds or statement.accumulates):
            self._start(output, statement.reduction)
        if statement.terms:
            self._product(statement)
            return
        width = next(iter(space_of(statement).difference(self._program.rows)), None)
        if statement.reduced:
            assert width
            with self._block(""):
                identity = self._identity(statement.reduction)
                self._add(f"Sum parts[2] = {{{identity}, {identity}}};")
                with self._each(width):
                    value, part = self._value(statement), "parts[e / 2 % 2]"
                    test = f"if ({self._is_within(width)}) " * self._is_ragged(width)
                    self._add(f"{test}{part} = join<{reduction}>({part}, {value});")
                self._add(f"join_rows<{reduction}>(parts, {tile});")
            return
        with self._each(width):
            value, element = self._value(statement), self._element(output)
            value = f"join<{reduction}>({element}, {value})" if statement.accumulates else value
            self._add(f"{element} = {value};")
        if self._absent is not None and output.tensor not in self._absent:
            self._note_absence(statement)

    def _product(self, statement: Statement) -> None:
        operand = self._tiling.operand_of(statement)
        tile, sums = (self._names[x.tensor] for x in (statement.factors[0], statement.output))
        if self._is_ragged(operand.k) and not source_of(statement.factors[0], self._program):
            first = "first" if operand.k == self._program.column else None
            self._add(f"clear_columns_from({tile}, {self._left(operand.k, first)});")
        test = f"if (!({lacks})) " if (lacks := self._lacks(statement)) else ""
        name, staged = (
            f"Operand{self._tiling.operands.index(operand)}",
            self._staged(operand, "buffer"),
        )
        self._add(f"{test}multiply_tile<{name}>({tile}, {staged}, {sums});")

    def _start(self, access: Access, reduction: str) -> None:
        self._add(f"fill({self._names[access.tensor]}, {self._identity(reduction)});")

    def _identity(self, reduction: str) -> str:
        return epilogue_text(Constant(REDUCTIONS[reduction]))

    def _value(self, statement: Statement) -> str:
        """Declares the reads of memory, and returns the value at the element."""
        reads = [x for x in statement.extras if x.tensor not in self._tiles]
        for read in {x: None for each in reads for x in (*each.tables, each)}:
            self._add(self._places.declaration(read, self._inside(read)))

        def value_of(leaf: Access | IndexValue) -> str:
            is_tile = isinstance(leaf, Access) and leaf.tensor in self._tiles
            return (
                self._element(leaf)
                if is_tile and isinstance(leaf, Access)
                else self._places.value(leaf)
            )

        return epilogue_text(statement.epilogue, value_of, self._is_absent)

    @contextmanager
    def _each(self, width: str | None, remark: str = "") -> Iterator[None]:
        """Loops over a lane's elements of a tile, or over its two rows."""
        count, step = (self._tiling.width(width) // 2, "e++") if width else (4, "e += 2")
        with self._block(f"UNROLL for (int e = 0; e < {count}; {step})", remark):
            start = len(self._lines)
            yield
            places = {"at[0]": "first_row + row_in_tile(e)"}
            if width:
                first = "first + " * (width == self._program.column)
                places[f"at[{self._indices.index(width)}]"] = f"{first}column_in_tile(e)"
            body = "".join(self._lines[start:])
            used = [f"{name} = {value};" for name, value in places.items() if name in body]
            self._lines[start:start] = [INDENT * self._depth + line for line in used]

    @contextmanager
    def _block(self, head: str, remark: str = "") -> Iterator[None]:
        self._add(*[f"/* {remark} */"] * bool(remark), f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._add("}")

    def _add(self, *lines: str) -> None:
        self._lines += [INDENT * self._depth + line for line in lines]

    def _count(self, tile: Access) -> int:
        width = self._program.width_of(tile)
        return self._tiling.width(width) // 2 if width else 2

    def _element(self, tile: Access) -> str:
        return f"{self._names[tile.tensor]}[{'e' if self._program.width_of(tile) else 'e / 2 % 2'}]"

    def _pointer(self, access: Access) -> str:
        return f"call.tensors[{self._tensors.index(access.tensor)}]"

    def _extent(self, at: int) -> str:
        return f"(Index)shape.extents[{at}]"

    def _left(self, index: str, first: str | None) -> str:
        return self._extent(self._indices.index(index)) + f" - {first}" * bool(first)

    def _is_ragged(self, index: str) -> bool:
        return bool(self._tiling.problem.sizes[index] % self._tiling.width(index))

    def _is_within(self, index: str) -> str:
        return f"at[{(at := self._indices.index(index))}] < {self._extent(at)}"

    def _inside(self, access: Access) -> list[str]:
        """Returns the tests that a lane's element is no part of a tile's padding."""
        rows = self._program.rows
        padded = [
            x for x in access.indices if x == rows[0] or (x not in rows and self._is_ragged(x))
        ]
        return list(map(self._is_within, padded))
