"""Builds the loops of one stage, as a tree of C's statements.

Each value is worked out in the outermost loop that it varies with. Where a turn takes several
values of an index, whatever varies with that index is a small array, which ends up in registers.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir import Access, Affine, Apply, Constant, Expression, IndexValue
from einsmith.ir.dtypes import DType
from einsmith.ir.sizes import Size
from einsmith.ir.statements import REDUCTIONS
from einsmith.targets.cpu.nest.addressing import (
    ZERO,
    Addresser,
    Scope,
    boundaries_of,
    extreme,
    grouped,
    sum_text,
)
from einsmith.targets.cpu.nest.registers import step_of
from einsmith.targets.cpu.nest.stages import Stage
from einsmith.targets.cpu.nest.tiles import NestTiling, Transposition, transposition_of
from einsmith.targets.cpu.nest.values import (
    DIVISOR_SCALE,
    Accumulation,
    Application,
    Load,
    Number,
    Value,
    Write,
    is_product,
    nodes_in,
)
from einsmith.targets.epilogues import expression_text
from einsmith.targets.names import Names

_JOINS = {"sum": "add", "max": "maximum", "min": "minimum", "logsumexp": "log_add_exp"}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2}
_MOST_UNROLLED_EDGE = 3


class Block(NamedTuple):
    head: str
    body: list["Node"]


Node = Block | str


class Printing(NamedTuple):
    """What the stages of one function share."""

    tiling: NestTiling
    sum_type: DType
    addresser: Addresser
    names: Names
    labels: dict[Value, str]
    starts: list[str]
    absence: Callable[[Value], str | None] | None = None  # It is for calls that lack some inputs.


class _Span(NamedTuple):
    """Some values of an index, which have a loop of their own."""

    head: str
    copies: int
    is_inside: bool
    range: tuple[int, int] | None = None
    is_partial: bool = False


class StageLoops:
    def __init__(self, stage: Stage, printing: Printing) -> None:
        self._stage, self._printing, self._tiling = stage, printing, printing.tiling
        self._addresser, self._names = printing.addresser, printing.names
        self._is_real = printing.sum_type.kind == "f"
        self._named = self._values_to_name()
        self._spelled: dict[Value, str] = {}
        self._interiors: dict[str, tuple[list[int], list[int]]] = {}
        accesses = [x.access for x in stage.moves]
        for boundary in boundaries_of(accesses, self._tiling) if not printing.absence else ():
            if index := boundary.owner(stage, self._tiling.sizes):
                ends = boundary.interior(index, self._tiling.sizes)
                for known, end in zip(
                    self._interiors.setdefault(index, ([], [])), ends, strict=True
                ):
                    known.append(end)

    def nodes(self) -> list[Node]:
        if not self._printing.absence and (copy := transposition_of(self._tiling, self._stage)):
            return self._transposed(copy, Scope(self._stage))
        scope = Scope(self._stage)
        for index in self._stage.indices:
            if whole := self._without_loop(index, scope):
                scope = whole
        loops = [x for x in self._stage.kept if x not in scope.places]
        # The innermost loop and the vectors' are split. The others share one test.
        tested = [x for x in loops[:-1] if x in self._interiors and x != self._stage.vector]
        return self._kept(loops, tested, scope)

    def _transposed(self, copy: Transposition, scope: Scope) -> list[Node]:
        stage, vector = self._stage, self._stage.vector or ""
        inner = vector, *copy.columns
        if outer := [x for x in stage.kept if x not in (*inner, *scope.places)]:
            if whole := self._without_loop(outer[0], scope):
                return self._transposed(copy, whole)
            return self._loop(outer[0], scope, False, lambda x: self._transposed(copy, x))
        places, counts = dict(scope.places), []
        for index in inner:
            first, end, multiple = self._limits(index)
            places[index] = Affine.of(grouped(first)) if isinstance(first, str) else Affine()
            length = self._tiling.length(stage, index)
            is_fixed = multiple in (None, length) and not isinstance(
                self._tiling.sizes[index], Size
            )
            counts.append(str(length) if is_fixed else sum_text([(str(end), 1), (str(first), -1)]))
        rows, *lengths = counts
        columns = " * ".join(map(grouped, lengths)) if lengths[1:] else lengths[0]
        pitch, step = (
            (step_of(self._tiling, access, index) or 0) // access.dtype.itemsize
            for access, index in ((copy.own, copy.columns[0]), (copy.other, vector))
        )
        own, other = (self._addresser.address(x, Scope(stage, places)) for x in copy[:2])
        function = "pack_rows" if copy.own == stage.roots[0].access else "unpack_rows"
        return [f"{function}({own}, {pitch}, {other}, {step}, {rows}, {columns});"]

    def _values_to_name(self) -> set[Value]:
        stage, named = self._stage, set()
        users = Counter(x for value in stage.values for x in value.arguments)
        for value, user, _ in stage.uses:
            around = user and user.indices.union(
                user.over if isinstance(user, Accumulation) else ()
            )
            is_shared = users[value] > 1 or value.indices != around
            if isinstance(value, Load):
                step = step_of(self._tiling, value.access, stage.vector)
                is_named = is_shared and step not in (0, value.access.dtype.itemsize)
            else:
                is_named = isinstance(value, Application) and is_shared
            is_written = isinstance(user, Write) and not isinstance(value, Number)
            if (
                is_named
                or is_written
                or isinstance(value, Accumulation | Write)
                or value in self._printing.labels
            ):
                named.add(value)
        return named

    # ---- Loops ----

    def _unit(self, index: str) -> int:
        return self._tiling.lanes if index == self._stage.vector else 1

    def _limits(self, index: str) -> tuple[int | str, int | str, int | None]:
        """Returns where the index starts and ends in a tile, and a divisor of the distance."""
        extent, share = self._tiling.sizes[index], self._stage.shares.get(index)
        dimension = share and self._tiling.dimensions[share.dimension]
        is_late = isinstance(extent, Size)
        if (
            not share
            or not dimension
            or (dimension.block == dimension.extent == extent and not any(share[1:]))
        ):
            return (0, str(extent), 1) if is_late else (0, extent, None)
        start, block = self._printing.starts[share.dimension], dimension.block
        first, end = sum_text([(start, 1)], share.low), sum_text([(start, 1)], block + share.high)
        is_even = extent == dimension.extent and (block == 1 or not (is_late or extent % block))
        if is_even and not any(share[1:]):
            return first, end, block
        first = extreme("larger", [first, 0]) if share.low < 0 else first
        is_plain = extent == dimension.extent and not is_late and not any(share[1:])
        return (
            first,
            extreme("smaller", [end, extent]),
            np.gcd(block, extent).item() if is_plain else 1,
        )

    def _without_loop(self, index: str, scope: Scope) -> Scope | None:
        """Opens an index whose values all fit in one turn."""
        (first, end, multiple), unit = self._limits(index), self._unit(index)
        length = self._tiling.length(self._stage, index)
        copies = self._stage.copies.get(index, 1)
        is_tile = isinstance(first, str) and first in self._printing.starts and multiple == length
        is_split = is_tile and index in self._interiors
        if not (multiple is None or is_tile) or is_split or length > copies * unit:
            return None
        start = Affine.of(first) if isinstance(first, str) else Affine()
        span = _Span("", ceil_div(length, unit), False, None, bool(length % unit))
        return self._opened(index, start, span, end, scope)

    def _opened(
        self, index: str, start: Affine, span: _Span, end: int | str, scope: Scope
    ) -> Scope:
        place, unrolled, lanes = start, dict(scope.unrolled), scope.lanes
        if span.copies > 1:
            wanted = self._variable(index)
            variable = self._names.of("index", f"{wanted}'next") if start.terms else wanted
            place = Affine((*start.terms, (variable, self._unit(index))))
            unrolled[index] = variable, span.copies
        if span.is_partial and index == self._stage.vector:
            terms = [(x, -step) for x, step in place.terms]
            lanes = sum_text([(str(end), 1), *terms])
        return Scope(
            self._stage,
            scope.places | {index: place},
            unrolled,
            scope.ranges | ({index: span.range} if span.range else {}),
            scope.inside | ({index} if span.is_inside and index in self._interiors else set()),
            lanes,
            dict(scope.names),
        )

    def _variable(self, index: str) -> str:
        return self._names.of("index", index)

    def _spans(self, index: str, is_split: bool) -> list[_Span]:
        """Covers the index with a first edge, a middle that needs no tests, and a last edge."""
        (first, end, multiple), unit = self._limits(index), self._unit(index)
        x, copies = self._variable(index), self._stage.copies.get(index, 1)
        lows, highs = self._interiors.get(index, ([], [])) if is_split else ([], [])
        size, step = self._tiling.sizes[index], unit * copies
        lows = [low for low in lows if isinstance(low, Size) or low > 0]
        highs = [high for high in highs if isinstance(size - high, Size) or high < size]

        def advance(step: int) -> str:
            return f"{x}++" if step == 1 else f"{x} += {step}"

        if multiple is None and not any(isinstance(y, Size) for y in (*lows, *highs)):
            assert isinstance(end, int)
            middle = min(end, ceil_div(max([0, *lows]), unit) * unit)
            last = middle + max(0, min([end, *highs]) - middle) // step * step
            spans = []
            for at, (start, stop) in enumerate([(0, middle), (middle, last), (last, end)]):
                units = ceil_div(stop - start, unit)
                own = copies if at == 1 else units if units <= copies else 1
                head = f"for (int64_t {x} = {start}; {x} < {stop}; {advance(own * unit)})"
                head = "UNROLL " * (at != 1 and own < units <= _MOST_UNROLLED_EDGE) + head
                is_inside, is_partial = is_split and at == 1, bool((stop - start) % unit)
                spans += [
                    _Span(head, own, is_inside, (start, start + units * unit - 1), is_partial)
                ] * bool(units)
            return spans
        is_partial = bool((multiple or size) % unit)
        if not (lows or highs or (multiple or size) % step):
            return [
                _Span(
                    f"for (int64_t {x} = {first}; {x} < {end}; {advance(step)})", copies, is_split
                )
            ]
        middle_end, reach = extreme("smaller", [end, *highs]), sum_text([(x, 1)], step - 1)
        first_end = extreme("smaller", [end, extreme("larger", lows)]) if lows else ""
        spans = [
            _Span(f"for (; {x} < {first_end}; {advance(unit)})", 1, False, None, is_partial)
        ] * bool(lows)
        spans.append(_Span(f"for (; {reach} < {middle_end}; {advance(step)})", copies, is_split))
        if highs or step > 1:
            spans.append(_Span(f"for (; {x} < {end}; {advance(unit)})", 1, False, None, is_partial))
        return spans

    def _loop(
        self, index: str, scope: Scope, is_split: bool, body: Callable[[Scope], list[Node]]
    ) -> list[Node]:
        (first, end, _), variable = self._limits(index), self._variable(index)
        spans = self._spans(index, is_split)
        loops: list[Node] = [
            Block(x.head, body(self._opened(index, Affine.of(variable), x, end, scope)))
            for x in spans
        ]
        if spans[0].head.startswith("for (;"):
            return [Block("", [f"int64_t {variable} = {first};", *loops])]
        return loops

    def _kept(self, loops: list[str], tested: list[str], scope: Scope) -> list[Node]:
        if tested and set(tested) <= scope.places.keys():
            inside = replace(scope, inside=scope.inside.union(tested), names=dict(scope.names))
            tests = " && ".join(
                test for index in tested for test in self._interior_tests(index, scope)
            )
            return [
                Block(f"if ({tests or 'true'})", self._kept(loops, [], inside)),
                Block("else", self._kept(loops, [], scope)),
            ]
        nodes = self._definitions(self._stage.roots, scope)
        if loops:
            is_split = loops[0] not in tested
            nodes += self._loop(
                loops[0], scope, is_split, lambda x: self._kept(loops[1:], tested, x)
            )
        return nodes

    def _interior_tests(self, index: str, scope: Scope) -> Iterator[str]:
        (lows, highs), variable = self._interiors[index], self._variable(index)
        last = sum_text([(variable, 1)], scope.unrolled.get(index, ("", 1))[1] - 1)
        low, high = extreme("larger", lows), extreme("smaller", highs)
        yield from [f"{variable} >= {low}"] * (low != "0")
        yield from [f"{last} < {high}"] * (high != str(self._tiling.sizes[index]))

    # ---- Values ----

    def _definitions(self, roots: Iterable[Value], scope: Scope) -> list[Node]:
        """Works out every named value whose indices are all open, and adds it to the scope."""
        needed = nodes_in(roots, scope.names.__contains__)
        ready = [x for x in needed if x in self._named and x.indices <= scope.places.keys()]
        nodes: list[Node] = []
        for value in sorted(ready, key=lambda x: (x.height, not isinstance(x, Accumulation))):
            if value in scope.names:
                continue
            if isinstance(value, Accumulation):
                group = [x for x in ready if isinstance(x, Accumulation) and x.loop == value.loop]
                nodes += self._reductions(group, scope)
            elif isinstance(value, Write):
                text = self._text(value.arguments[0], scope)
                join = value.join and _JOINS[value.join]
                whole = text if join else self._with_earlier_blocks(value, text, scope)
                *heads, line = self._addresser.write(value.access, whole, join, scope)
                nodes.append(_inside([*self._each(value.indices, scope), *heads], line))
                scope.names[value] = text
            else:
                nodes += self._defined(value, self._text(value, scope), scope)
        return nodes

    def _with_earlier_blocks(self, write: Write, text: str, scope: Scope) -> str:
        """Each block of a sum but the first adds to the result."""
        shares = (y.dimension for x, y in self._stage.shares.items() if x not in write.indices)
        starts = [self._printing.starts[x] for x in shares if self._tiling.dimensions[x].is_serial]
        if not starts:
            return text
        earlier = self._addresser.read(write.access, scope)
        return f"{' || '.join(starts)} ? {earlier} + {text} : {text}"

    def _each(self, indices: Iterable[str], scope: Scope) -> list[str]:
        return ["EACH({}, {})".format(*x) for x in self._unrolled(indices, scope)]

    def _unrolled(self, indices: Iterable[str], scope: Scope) -> list[tuple[str, int]]:
        own = set(indices)
        return [scope.unrolled[x] for x in self._stage.indices if x in own and x in scope.unrolled]

    def _name(self, value: Value) -> str:
        if value not in self._spelled:
            writes = (x for x in self._stage.writes if x.arguments[0] is value)
            own = next((f"{x.access.tensor}'value" for x in writes), None)
            own = f"{value.access.tensor}'value" if isinstance(value, Load) else own
            other = "total" if isinstance(value, Accumulation) else "part"
            wanted = own or self._printing.labels.get(value) or other
            self._spelled[value] = self._names.another("value", wanted)
        return self._spelled[value]

    def _defined(self, value: Value, text: str, scope: Scope) -> list[Node]:
        name, unrolled = self._name(value), self._unrolled(value.indices, scope)
        scope.names[value] = name + "".join(f"[{x}]" for x, _ in unrolled)
        if not unrolled:
            return [f"const vec {name} = {text};"]
        line = _inside(self._each(value.indices, scope), f"{scope.names[value]} = {text};")
        return [f"vec {name}{''.join(f'[{n}]' for _, n in unrolled)};", line]

    def _reductions(self, group: Sequence[Accumulation], scope: Scope) -> list[Node]:
        """Along the vector index, each lane of each copy keeps a running result of its own."""
        stage, over, nodes = self._stage, group[0].over, list[Node]()
        vector = stage.vector if stage.vector in over else None
        apart = stage.copies.get(vector, 1) if vector else 1
        running: dict[Value, str] = {}
        for value in group:
            unrolled, kind = self._unrolled(value.indices, scope), "vec"
            start = self._number(Constant(REDUCTIONS[value.operator]), scope)
            if value.operator == "logsumexp":
                kind, start = "log_sum", "empty_log_sum()"
            name = self._name(value)
            if vector or kind != "vec" or self._is_absent(value):
                name = self._names.of("value", f"{name}'so'far")
            running[value] = name + "".join(f"[{x}]" for x, _ in unrolled)
            every = [*unrolled, *[("copy", apart)] * (apart > 1)]
            if every:
                nodes.append(f"{kind} {name}{''.join(f'[{n}]' for _, n in every)};")
                line = f"{running[value]}{'[copy]' * (apart > 1)} = {start};"
                nodes.append(_inside(["EACH({}, {})".format(*x) for x in every], line))
            else:
                nodes.append(f"{kind} {name} = {start};")
        loops = [x for x in over if x not in scope.places]
        loops.sort(key=lambda x: (x == vector, -self._tiling.spacing.get(x, 0)))
        loops = [x for x in stage.summed if x in loops] or loops

        def inner(loops: list[str], scope: Scope) -> list[Node]:
            nodes = self._definitions([x.arguments[0] for x in group], scope)
            if loops:
                own = self._loop(loops[0], scope, True, lambda x: inner(loops[1:], x))
                is_tile = not loops[1:] and len(scope.unrolled) > 1 and all(map(is_product, group))
                return nodes + (list(map(_two_at_a_time, own)) if is_tile else own)
            copy = f"[{scope.unrolled.get(vector or '', '0')[0]}]" * (apart > 1)
            steps = [self._step(x, running[x] + copy, bool(vector), scope) for x in group]
            heads = self._each(over, scope)
            return nodes + ([_inside(heads, *steps)] if heads else steps)

        nodes += inner(loops, scope)
        for value in group:
            text, join = running[value], _JOINS[value.operator]
            parts = [f"{text}[{at}]" for at in range(apart)] if apart > 1 else [text]
            parts = (
                [f"log_sum_value({x})" for x in parts] if value.operator == "logsumexp" else parts
            )
            while parts[1:]:
                parts = [*parts[2:], f"{join}({parts[0]}, {parts[1]})"]
            result = f"ACROSS_LANES({join}, {parts[0]})" if vector else parts[0]
            result = f"zero_if({test}, {result})" if (test := self._is_absent(value)) else result
            if result == text:
                scope.names[value] = text
            else:
                nodes += self._defined(value, result, scope)
        return nodes

    def _step(self, value: Accumulation, running: str, has_lanes: bool, scope: Scope) -> Node:
        text = self._text(value.arguments[0], scope)
        if has_lanes and scope.lanes:
            nothing = self._number(Constant(REDUCTIONS[value.operator]), scope)
            text = f"first_lanes({text}, {scope.lanes}, {nothing})"
        function = "add_to_log_sum" if value.operator == "logsumexp" else _JOINS[value.operator]
        line = f"{running} = {function}({running}, {text});"
        line = f"{running} += {text};" if value.operator == "sum" else line
        if (
            self._stage.summed
            and not (self._is_real or self._printing.absence)
            and is_product(value)
        ):
            loads = value.arguments[0].arguments
            vector_first = sorted(loads, key=lambda x: self._stage.vector not in x.indices)
            factors = ", ".join(self._text(x, scope) for x in vector_first)
            line = f"{running} = multiply_add({factors}, {running});"
        # The innermost copies' operands wait in registers, so those should be the fewest.
        copies = sorted(self._unrolled(value.indices, scope), key=lambda x: -x[1])
        return _inside(["EACH({}, {})".format(*x) for x in copies], line)

    def _is_absent(self, value: Value) -> str | None:
        is_product = isinstance(value, Application) and value.function in ("*", "/")
        absence = self._printing.absence
        return absence(value) if absence and is_product else None

    def _text(self, value: Value, scope: Scope, precedence: int = 0) -> str:
        if value in scope.names:
            return scope.names[value]
        if isinstance(value, Load):
            return self._addresser.read(value.access, scope)
        if isinstance(value, Number):
            return self._number(value.expression, scope)
        assert isinstance(value, Application)
        test, own = self._is_absent(value), _PRECEDENCE.get(value.function, 0)
        if own == 1 or (own and self._is_real):
            left, right = value.arguments
            first = self._operand(left, right, scope, own)
            text = f"{first} {value.function} {self._operand(right, left, scope, own + 1)}"
            text = f"({text})" if own < precedence and not test else text
        else:
            text = self._call(value, scope)
        return f"zero_if({test}, {text})" if test else text

    def _operand(self, value: Value, other: Value, scope: Scope, precedence: int) -> str:
        """A real number beside a vector needs no broadcast."""
        number = value.expression if isinstance(value, Number) else None
        if isinstance(number, Constant) and self._is_real and not isinstance(other, Number):
            return self._literal(number.value.real)
        return self._text(value, scope, precedence)

    def _call(self, value: Application, scope: Scope) -> str:
        """The epilogues' printer knows the functions' names, and the forms that are cheaper."""
        if value.function == DIVISOR_SCALE:
            return f"{DIVISOR_SCALE}({self._text(value.arguments[0], scope)})"
        arguments: list[Expression] = []
        for at, x in enumerate(value.arguments):
            is_constant = isinstance(x, Number) and isinstance(x.expression, Constant)
            is_kept = is_constant and value.function in ("*", "**")
            stand_in = Access(str(at), (), self._printing.sum_type)
            arguments.append(x.expression if isinstance(x, Number) and is_kept else stand_in)

        def spelled(leaf: Any) -> str:
            return self._text(value.arguments[int(leaf.tensor)], scope)

        return expression_text(Apply(value.function, tuple(arguments)), "__builtin_inf()", spelled)

    def _number(self, number: Constant | IndexValue, scope: Scope) -> str:
        if isinstance(number, IndexValue):
            step = dict(number.subscript.terms).get(self._stage.vector or "", 0)
            first = self._addresser.position(number.subscript, scope)
            if number.period:
                return f"remainders({first}, {step}, {number.period})"
            return f"counting({first}, {step})"
        parts = self._literal(number.value.real), self._literal(number.value.imag)
        if parts == (self._literal(0.0),) * 2:
            return ZERO
        return f"splat_real({parts[0]})" if self._is_real else f"constant({', '.join(parts)})"

    def _literal(self, number: float) -> str:
        with np.errstate(over="ignore"):
            rounded = np.array(number).astype(np.empty(0, self._printing.sum_type).real.dtype)[()]
        if not isfinite(rounded):
            name = '__builtin_nan("")' if rounded != rounded else "__builtin_inf()"
            return f"(real){'-' * bool(rounded < 0)}{name}"
        return str(rounded) + "f" * (rounded.itemsize == 4)


def _two_at_a_time(node: Node) -> Node:
    is_loop = isinstance(node, Block) and node.head.startswith("for")
    return (
        node._replace(head=f"TWO_AT_A_TIME {node.head}")
        if isinstance(node, Block) and is_loop
        else node
    )


def _inside(heads: Sequence[str], *body: Node) -> Node:
    """Returns the statements inside the blocks that have those heads, the outermost first."""
    return Block(" ".join(heads), list(body)) if heads else body[0]
