"""Spells a nest's reads and writes in C, with only the tests that they need where they stand."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from einsmith.ir import Access, Affine, Sizes
from einsmith.ir.dtypes import DType, name_of
from einsmith.ir.sizes import Size
from einsmith.planning.rewriting import substitute
from einsmith.targets.cpu.nest.registers import step_of
from einsmith.targets.cpu.nest.stages import Stage
from einsmith.targets.cpu.nest.tiles import NestTiling
from einsmith.targets.cpu.nest.values import Value

_LANE = "lane"
ZERO = "(vec){0}"


@dataclass(frozen=True)
class Scope:
    """What is known at one place in a stage's loops."""

    stage: Stage
    places: dict[str, Affine] = field(default_factory=dict)  # Each open index, in C's variables.
    unrolled: dict[str, tuple[str, int]] = field(default_factory=dict)  # A variable and its count.
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # The least and the greatest.
    inside: frozenset[str] = frozenset()  # These are far enough from every boundary.
    lanes: str = ""  # If a vector may not be full, this counts its lanes.
    names: dict[Value, str] = field(default_factory=dict)


class Boundary(NamedTuple):
    """A subscript that may leave its axis."""

    subscript: Affine
    extent: int

    def owner(self, stage: Stage, sizes: Sizes) -> str | None:
        """Returns the longest index, whose loop can be split so that its middle needs no test."""
        terms = [x for x in self.subscript.terms if x[0] in (*stage.kept, stage.vector)]
        index, step = max(terms, key=lambda term: int(sizes[term[0]]), default=(None, 0))
        numbers = (self.extent, *self._rest(index).range(sizes))
        return index if abs(step) == 1 or not any(isinstance(x, Size) for x in numbers) else None

    def interior(self, index: str, sizes: Sizes) -> tuple[int, int]:
        """Returns the values of the index for which the subscript stays inside."""
        step, (low, high) = dict(self.subscript.terms)[index], self._rest(index).range(sizes)
        below, above = (low, self.extent - 1 - high)[:: 1 if step > 0 else -1]
        return -(below // abs(step)), above // abs(step) + 1

    def _rest(self, index: str | None) -> Affine:
        return Affine(
            tuple(x for x in self.subscript.terms if x[0] != index), self.subscript.offset
        )


def boundaries_of(accesses: Iterable[Access], tiling: NestTiling) -> Iterator[Boundary]:
    for access in (y for x in accesses for y in (x, *x.tables)):
        for axis in (access.bounded | access.periodic) - {x.axis for x in access.lookups}:
            yield Boundary(access.subscripts[axis], tiling.layouts[access.tensor].shape[axis])


def sum_text(terms: Iterable[tuple[str, int]], offset: int = 0) -> str:
    """Returns a sum of multiples of C expressions."""
    text = ""
    for operand, factor in terms:
        size = factor if isinstance(factor, Size) else abs(factor)
        term = operand if factor == 1 else grouped(operand)
        term = term if size == 1 else f"{grouped(str(size))} * {term}"
        text += f" {'-' if size != factor else '+'} {term}" if factor and operand != "0" else ""
    if offset or not text:
        text += f" - {str(offset)[1:]}" if str(offset)[0] == "-" else f" + {offset}"
    return text[3:] if text[1] == "+" else "-" + text[3:]


def grouped(text: str) -> str:
    """Puts brackets around a sum or a difference."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if not depth and character in "+-":
            return f"({text})"
    return text


def extreme(function: str, values: Iterable[object]) -> str:
    """Returns the `larger` or the `smaller` of some numbers and C expressions."""
    given = list(values)
    known = [x for x in given if type(x) is int]
    best = [(max if function == "larger" else min)(known)] if known else []
    late = dict.fromkeys(str(x) for x in given if type(x) is not int)
    return reduce(lambda x, y: f"{function}({x}, {y})", [*late, *map(str, best)])


class _Place(NamedTuple):
    address: str
    tests: list[str]
    first_lanes: list[str]  # For adjacent lanes, these bound the lanes that are inside.
    end_lanes: list[str]
    is_wrapped: bool = False  # If so, the lanes may not be adjacent after all.


class Addresser:
    """`pointers` has each tensor's variable, and `starts` that of each dimension's tile."""

    def __init__(
        self, tiling: NestTiling, sum_type: DType, pointers: Mapping[str, str], starts: list[str]
    ) -> None:
        self._tiling, self._sum_type = tiling, sum_type
        self._pointers, self._starts = pointers, starts
        self.optional: frozenset[str] = frozenset()  # These tensors' pointers may be NULL.

    def pointee(self, tensor: str) -> str:
        """Tensors of other types than the sums', or with odd strides, are addressed in bytes."""
        _, strides, dtype = self._tiling.arrays[tensor].layout
        if any(x // dtype.itemsize * dtype.itemsize != x for x in strides):
            return "char"
        is_table = any(
            table.tensor == tensor
            for stage in self._tiling.stages
            for x in stage.moves
            for table in x.access.tables
        )
        return f"{dtype.name}_t" if is_table else "scalar" if dtype == self._sum_type else "char"

    def position(self, subscript: Affine, scope: Scope, by_lane: bool = False) -> str:
        place = substitute(subscript, scope.places)
        step = dict(subscript.terms).get(scope.stage.vector or "", 0) * by_lane
        return sum_text([*place.terms, (_LANE, step)], place.offset)

    def address(self, access: Access, scope: Scope) -> str:
        return self._place(access, scope).address

    def read(self, access: Access, scope: Scope) -> str:
        place, step = self._place(access, scope), self._step(access, scope)
        is_plain, kind = self.pointee(access.tensor) == "scalar", name_of(access.dtype).upper()
        is_whole = not (place.first_lanes or place.end_lanes or self._is_partial(access, scope, 0))
        is_adjacent = step == access.dtype.itemsize and not place.is_wrapped
        if scope.stage.vector not in access.indices:
            text = self._element(access, place)
        elif is_adjacent and is_whole:
            own = f"load({kind}, {place.address})"
            text = f"read_vector({place.address})" if is_plain else own
        elif is_adjacent and is_plain:
            ends = place.end_lanes or [scope.lanes or "LANES"]
            limits = extreme("larger", place.first_lanes or [0]), extreme("smaller", ends)
            text = f"read_lanes({place.address}, {', '.join(limits)})"
        else:
            place = self._place(access, scope, by_lane=True)
            reading = "read_scalar(" if is_plain else f"read_element({kind}, "
            return f"GATHER({' && '.join(place.tests) or 'true'}, {reading}{place.address}))"
        return f"({' && '.join(place.tests)} ? {text} : {ZERO})" if place.tests else text

    def write(self, access: Access, value: str, join: str | None, scope: Scope) -> list[str]:
        """Returns the heads of some blocks, and then the statement that they guard."""
        place, step = self._place(access, scope), self._step(access, scope)
        is_narrow, vector = access.dtype != self._sum_type, scope.stage.vector
        is_partial = self._is_partial(access, scope, 1)
        is_adjacent = step == access.dtype.itemsize and vector in access.indices
        is_bounded = place.first_lanes or place.end_lanes or place.is_wrapped
        if is_adjacent and not is_bounded and not (is_narrow and is_partial):
            value = f"{join}({self.read(access, scope)}, {value})" if join else value
            function = "store" if is_narrow else "write_lanes" if is_partial else "write_vector"
            arguments, heads = [value, *[scope.lanes] * is_partial], []
        else:
            has_lanes = vector in access.indices
            place = self._place(access, scope, by_lane=has_lanes)
            value = f"{join}({self._element(access, place)}, {value})" if join else value
            function = "write_narrow_lane" if is_narrow else "write_lane"
            arguments, heads = (
                [value, _LANE if has_lanes else "0"],
                [f"EACH({_LANE}, LANES)"] * has_lanes,
            )
        cast = "(scalar *)" * (not is_narrow and self.pointee(access.tensor) == "char")
        heads += [f"if ({' && '.join(place.tests)})"] * bool(place.tests)
        return [*heads, f"{function}({cast}{place.address}, {', '.join(arguments)});"]

    def _element(self, access: Access, place: _Place) -> str:
        if self.pointee(access.tensor) == "scalar":
            return f"broadcast({place.address})"
        return f"splat(read_element({name_of(access.dtype).upper()}, {place.address}))"

    def _step(self, access: Access, scope: Scope) -> int | None:
        return step_of(self._tiling, access, scope.stage.vector)

    def _is_partial(self, access: Access, scope: Scope, is_written: int) -> bool:
        """A thread's own tensor has room for whole vectors."""
        axis, vector = self._tiling.arrays[access.tensor].padded_axis, scope.stage.vector
        has_room = axis is not None and (access.subscripts[axis].index == vector or not is_written)
        return bool(scope.lanes) and vector in access.indices and not has_room

    def _place(self, access: Access, scope: Scope, by_lane: bool = False) -> _Place:
        array, pointer = self._tiling.arrays[access.tensor], self._pointers[access.tensor]
        vector, lookups = scope.stage.vector, {x.axis: x for x in access.lookups}
        tests = [pointer] * (access.tensor in self.optional)
        tests += [f"{_LANE} < {scope.lanes}"] * bool(by_lane and scope.lanes)
        unit = 1 if self.pointee(access.tensor) == "char" else access.dtype.itemsize
        terms, firsts, ends, is_wrapped = [], [], [], False
        for axis, (subscript, extent) in enumerate(
            zip(access.subscripts, array.layout.shape, strict=True)
        ):
            at, step = (
                self.position(subscript, scope, by_lane),
                dict(subscript.terms).get(vector or "", 0),
            )
            below = above = axis in access.bounded | access.periodic
            if axis in lookups:
                table = self._entry(lookups[axis].table, scope, by_lane)
                at = sum_text([(table, lookups[axis].step), (at, 1)])
            elif below:
                below, above = self._sides(Boundary(subscript, extent), scope)
            if axis in access.periodic and (below or above):
                at, is_wrapped = f"wrapped({at}, {extent})", is_wrapped or bool(step)
            elif step and not by_lane:
                firsts += [sum_text([(at, -1)])] * below
                ends += [f"{extent} - {grouped(at)}"] * above
                is_wrapped |= step != 1 and (below or above)
            else:
                tests += [f"{at} >= 0"] * below + [f"{at} < {extent}"] * above
            if share := array.shares.get(axis):
                start, is_one = self._starts[share.dimension], not array.layout.strides[axis]
                is_first = is_one or (at == start and not share.low)
                at = "0" if is_first else sum_text([(at, 1), (start, -1)], -share.low)
            terms.append((at, array.layout.strides[axis] // unit))
        return _Place(f"&{pointer}[{sum_text(terms)}]", tests, firsts, ends, is_wrapped)

    def _entry(self, table: Access, scope: Scope, by_lane: bool) -> str:
        address = self._place(table, replace(scope, lanes=""), by_lane).address
        if self.pointee(table.tensor) == "char":
            return f"(int64_t)READ_AS({table.dtype.name}_t, {address})"
        return "(int64_t)" * (table.dtype.name != "int64") + address[1:]

    def _sides(self, boundary: Boundary, scope: Scope) -> tuple[bool, bool]:
        """Returns whether the subscript may be below its axis here, and whether above."""
        sizes, (subscript, extent) = self._tiling.sizes, boundary
        if boundary.owner(scope.stage, sizes) in scope.inside:
            return False, False
        low = high = subscript.offset
        for index, step in subscript.terms:
            ends = [step * x for x in scope.ranges.get(index, (0, sizes[index] - 1))]
            low, high = low + ends[step < 0], high + ends[step > 0]
        room = extent - high
        return isinstance(low, Size) or low < 0, isinstance(room, Size) or room <= 0
