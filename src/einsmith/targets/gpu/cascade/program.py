"""A region as the cascade kernel runs it, with every tensor that it writes in registers.

Beside the rows, such a tensor has at most one index, its *width*. A product multiplies one of
them by an operand that lacks the tiled row, and sums over the width.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import frexp
from typing import NamedTuple

from einsmith.ir import (
    Access,
    Affine,
    Apply,
    Constant,
    Expression,
    IndexValue,
    Sizes,
    Statement,
    Term,
)
from einsmith.ir.dtypes import FLOAT16, DType, summed_in
from einsmith.ir.expressions import leaves_in
from einsmith.planning.cascades.masks import TileMask, mask_of
from einsmith.planning.cascades.passes import Passes, in_passes
from einsmith.planning.cascades.regions import Region, accesses_of, space_of, without_terms
from einsmith.planning.cascades.repairs import OnePass, in_one_pass
from einsmith.planning.groups import is_plain
from einsmith.planning.temporaries import Tensors

MOST_WIDTH = 256
_MOST_SUBSCRIPT = 1 << 30


class RowProgram(NamedTuple):
    region: Region
    rows: tuple[str, ...]  # The first is tiled, and a block has one value of each other.
    column: str
    exact: Passes
    # This takes one pass, and is exact if its `checks` and the mask's tensors are finite.
    quick: Passes | None
    checks: tuple[Access, ...]
    mask: TileMask
    stored: tuple[Access, ...]
    declared: frozenset[str]

    @property
    def sum_type(self) -> DType:
        return self.region.anchor.dtype

    @property
    def statements(self) -> list[Statement]:
        return [x for passes in (self.quick, self.exact) if passes for x in statements_of(passes)]

    def width_of(self, access: Access) -> str | None:
        return next((index for index in access.indices if index not in self.rows), None)


def statements_of(passes: Passes) -> list[Statement]:
    return [statement for each in (*passes.between, *passes.bodies) for statement in each]


class _DoesNotFit(Exception):
    pass


def row_program(region: Region, tensors: Tensors) -> RowProgram | None:
    """Returns None if the region does not fit the kernel."""
    sizes, products = tensors.sizes, [x for x in region.statements if len(x.factors) == 2]
    if region.summed or len(region.columns) != 1 or region.anchor.dtype.kind != "f":
        return None
    if not all(_fits_32_bits(statement, sizes) for statement in region.statements):
        return None

    def shared_operands(row: str) -> int:
        return sum(row not in factor.indices for x in products for factor in x.factors)

    rows = tuple(sorted(region.rows, key=lambda x: (-shared_operands(x), -sizes[x])))
    region = region._replace(statements=_with_scales_in_rows(region, rows[0], tensors))
    (column,) = region.columns
    try:
        statements = _Fitter(rows, column, sizes).fitted(region.statements)
    except _DoesNotFit:
        return None
    written = {x.output.tensor: x.output for x in region.statements}
    stored = tuple(x for name, x in written.items() if name not in region.own)
    read = {x.tensor for statement in statements for x in statement.reads}
    for x in stored:
        is_rounded_first = x.tensor in read and x.dtype != summed_in(x.dtype)
        if column in x.indices or not set(rows) <= set(x.indices) or is_rounded_first:
            return None
    if not any(x.terms for x in statements):
        return None
    exact = in_passes(statements, column)
    program = RowProgram(region, rows, column, exact, None, (), TileMask(), stored, region.own)
    one_pass = in_one_pass(region, column, tensors)
    return _with_one_pass(program, one_pass, sizes) if one_pass else program


def _fits_32_bits(statement: Statement, sizes: Sizes) -> bool:
    """Returns whether its subscripts do, even in a tile's padding."""
    subscripts = [y for x in accesses_of(statement) for y in x.subscripts]
    subscripts += [x.subscript for x in leaves_in(statement.epilogue) if isinstance(x, IndexValue)]
    padded = {index: sizes[index] + MOST_WIDTH for index in space_of(statement)}
    return all(abs(end) < _MOST_SUBSCRIPT for x in subscripts for end in x.range(padded))


def _with_one_pass(program: RowProgram, one_pass: OnePass, sizes: Sizes) -> RowProgram:
    mask, known = mask_of(one_pass), {*program.rows, program.column}
    if not all(index in known for bound in mask.bounds for index, _ in bound.terms):
        mask = TileMask()
    fitter = _Fitter(program.rows, program.column, sizes)
    try:
        start, body, end = map(fitter.in_registers, (one_pass.start, one_pass.body, one_pass.end))
    except _DoesNotFit:
        return program
    if len(program.exact.bodies) == 1 and not mask.bounds:
        return program
    start += [x for x in body if x.output in fitter.loads and one_pass.column not in space_of(x)]
    quick = Passes([start, end], [[x for x in body if x not in start]])
    checks = tuple({x.output: None for x in end if x.output.tensor in one_pass.checks})
    declared = one_pass.own.union(one_pass.checks)
    return program._replace(quick=quick, checks=checks, mask=mask, declared=declared)


def _scaled_read(value: Expression) -> tuple[float, Access] | None:
    """Returns the power of two and the read, if the value is their product."""
    if isinstance(value, Apply) and value.function == "*":
        scale, read = value.arguments
        if isinstance(scale, Constant) and isinstance(read, Access):
            return (scale.value.real, read) if frexp(scale.value.real)[0] == 0.5 else None
    return None


def source_of(tile: Access, program: RowProgram) -> Access | None:
    """Returns the read of memory that a tile copies. Only float16 lacks the range to be scaled."""
    first, *others = (x for x in program.statements if x.output == tile)
    scale, read = _scaled_read(first.epilogue) or (1, first.epilogue)
    if not isinstance(read, Access) or first.reduced or any(x != first for x in others):
        return None
    is_exact = scale == 1 or (scale < 1 and read.dtype != FLOAT16)
    is_whole = read.tensor not in program.declared and set(read.indices) == set(tile.indices)
    return read if is_exact and is_whole and read not in program.stored else None


def _with_scales_in_rows(region: Region, row: str, tensors: Tensors) -> list[Statement]:
    """A power of two that was put into a shared operand moves to the product's other factor."""
    statements = list(region.statements)
    for scaling in region.statements:
        scaled, found = scaling.output, _scaled_read(scaling.epilogue)
        readers = [x for x in statements if any(y.tensor == scaled.tensor for y in x.reads)]
        if not found or row in scaled.indices or scaled.tensor not in region.own or readers[1:]:
            continue
        for product in (x for x in readers if len(x.factors) == 2 and scaled in x.factors):
            other = product.factors[product.factors[0] == scaled]
            if is_plain(other):
                tile = replace(other, tensor=scaled.tensor, dtype=scaled.dtype)
                statements[(at := statements.index(product)) : at + 1] = [
                    Statement(tile, (), Apply("*", (Constant(found[0]), other))),
                    replace(product, terms=(Term((tile, found[1])),)),
                ]
                statements.remove(scaling)
    return statements


class _Fitter:
    """Puts each product's factor in registers first, and makes other products expressions."""

    def __init__(self, rows: tuple[str, ...], column: str, sizes: Sizes) -> None:
        self._rows, self._column, self._sizes = rows, column, sizes
        self._written: dict[str, Access] = {}
        self.loads: list[Access] = []

    def fitted(self, statements: Sequence[Statement]) -> list[Statement]:
        """Each tensor must also be written afresh, and finished before it is read."""
        written, read = set[str](), set[str]()
        for statement in statements:
            name = statement.output.tensor
            read.update(x.tensor for x in statement.reads)
            if name in read or statement.accumulates != (name in written):
                raise _DoesNotFit
            written.add(name)
        return self.in_registers(statements)

    def in_registers(self, statements: Sequence[Statement]) -> list[Statement]:
        return [y for x in statements for y in self._statement(x)]

    def _statement(self, statement: Statement) -> Iterator[Statement]:
        output = statement.output
        self._written.setdefault(output.tensor, output)
        own = (x for x in accesses_of(statement) if x.tensor in self._written)
        if not is_plain(output) or any(x != self._written[x.tensor] for x in own):
            raise _DoesNotFit
        widths = space_of(statement).difference(self._rows)
        if any(self._sizes[index] > MOST_WIDTH for index in widths - {self._column}):
            raise _DoesNotFit
        if len(widths) < 2:
            statement = without_terms(statement)
            if not widths.issuperset(statement.reduced):
                raise _DoesNotFit
            yield statement
            return
        if len(widths) > 2 or len(statement.factors) != 2:
            raise _DoesNotFit
        tile, operand = sorted(statement.factors, key=lambda x: self._rows[0] not in x.indices)
        summed = set(tile.indices) & widths
        is_product = len(summed) == 1 and set(output.indices) == space_of(statement) - summed
        is_shared = self._rows[0] not in operand.indices and widths <= set(operand.indices)
        if not (is_product and is_shared and is_plain(operand)) or operand.tensor in self._written:
            raise _DoesNotFit
        if tile.tensor not in self._written:
            subscripts = tuple(map(Affine.of, tile.indices))
            self.loads.append(Access(f"'{tile}", subscripts, summed_in(output.dtype)))
            yield Statement(self.loads[-1], (), tile)
            tile = self.loads[-1]
        yield replace(statement, terms=(Term((tile, operand)),))
