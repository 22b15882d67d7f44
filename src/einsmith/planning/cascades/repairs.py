"""Lets reductions that depend on each other share one pass over the columns.

A sum of `exp(c * (x - m))`, where `m` is the maximum of `x`, can use the maximum so far. Whenever
that grows, the sum so far is repaired by the factor `exp(c * (old - new))`. This is online softmax
(Milakov and Gimelshein, 2018). Like Neptune (PLDI 2026), we derive the repair from the expression.
A factor that is the same in all columns, such as another sum, waits until the pass is over.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import isfinite
from typing import NamedTuple

import numpy as np

from einsmith.ir import Access, Apply, Constant, Expression, Statement
from einsmith.ir.expressions import accesses_in, indices_of
from einsmith.ir.statements import REDUCTIONS
from einsmith.planning.cascades.regions import Region, accesses_of, space_of, without_terms
from einsmith.planning.groups import is_plain
from einsmith.planning.rewriting import map_reads
from einsmith.planning.temporaries import Tensors

Linear = dict[Expression, float]  # It is a sum of multiples of expressions.


class OnePass(NamedTuple):
    """A region as one loop over tiles of a column index."""

    column: str
    start: list[Statement]
    body: list[Statement]
    end: list[Statement]
    own: frozenset[str]
    work: list[Statement]  # This is the body without its repairs.
    bases: frozenset[str]  # These are the running maxima that the repairs follow.
    checks: tuple[str, ...]  # The results are the formula's if these tensors are finite.


class _Form(NamedTuple):
    """A value is `now` times `exp(rate * base)`'s change since then, and then the later steps."""

    now: Expression
    rates: frozenset[tuple[Access, float]] = frozenset()
    later: tuple[tuple[str, Expression], ...] = ()


class _NoRepair(Exception):
    pass


def in_one_pass(region: Region, column: str, tensors: Tensors) -> OnePass | None:
    """Returns None if some statement must wait for all of a reduction."""
    try:
        return _Repairer(region, column, tensors).one_pass()
    except _NoRepair:
        return None


def _call(function: str, *arguments: Expression) -> Apply:
    return Apply(function, arguments)


def _linear(node: Expression, scale: float = 1) -> Linear:
    if isinstance(node, Apply) and node.function in ("+", "-"):
        first, second = node.arguments
        terms = _linear(first, scale)
        for x, factor in _linear(second, scale if node.function == "+" else -scale).items():
            terms[x] = terms.get(x, 0) + factor
        return terms
    if isinstance(node, Apply) and node.function in ("*", "/"):
        first, second = node.arguments
        if node.function == "*" and isinstance(first, Constant):
            first, second = second, first
        if isinstance(second, Constant) and (number := second.value.real) and isfinite(number):
            return _linear(first, scale * number if node.function == "*" else scale / number)
    return {node: scale}


class _Repairer:
    def __init__(self, region: Region, column: str, tensors: Tensors) -> None:
        self._region, self._column, self._tensors = region, column, tensors
        self._unfinished: set[str] = set()  # These tensors are known only after the pass.
        self._extremes: dict[Access, Statement] = {}
        self._forms: dict[str, _Form] = {}
        self._inlined: dict[str, Expression] = {}  # Such a value has no form, but its reader may.
        self._running: dict[str, tuple[Statement, _Form]] = {}

    def one_pass(self) -> OnePass:
        self._check_shape()
        start, work, end = list[Statement](), list[Statement](), list[Statement]()
        for statement in self._region.statements:
            if self._column in space_of(statement):
                work += self._in_pass(statement)
            elif self._unfinished.isdisjoint(x.tensor for x in accesses_of(statement)):
                start.append(statement)
            else:
                self._unfinished.add(statement.output.tensor)
                end.append(statement)
        return self._with_repairs(start, work, end)

    def _check_shape(self) -> None:
        """Each tensor is finished before it is read, and the pass can be run again from scratch."""
        region, read, written = self._region, set[str](), set[str]()
        for statement in region.statements:
            output = statement.output
            read.update(x.tensor for x in statement.reads)
            is_wide = self._column in output.indices
            is_added = statement.accumulates and not (is_wide and output.tensor in written)
            if output.tensor in read or is_added or output.dtype.kind == "c":
                raise _NoRepair
            written.add(output.tensor)
            uses = [
                y for x in region.statements for y in accesses_of(x) if y.tensor == output.tensor
            ]
            is_alike = set(uses) == {output} and is_plain(output)
            if is_wide and not (is_alike and output.tensor in region.own):
                raise _NoRepair

    def _in_pass(self, statement: Statement) -> Iterator[Statement]:
        plain, output = without_terms(statement), statement.output
        value = map_reads(plain.epilogue, lambda x: self._inlined.get(x.tensor, x))
        is_known = output.tensor in self._forms or output.tensor in self._inlined
        if statement.accumulates and (is_known or self._depends(value)):
            raise _NoRepair
        try:
            form = self._form(value)
        except _NoRepair:
            if plain.reduced:
                raise
            self._inlined[output.tensor] = value
            return
        if form.now != plain.epilogue:
            statement = replace(plain, epilogue=form.now)
        if form.rates or form.later:
            waiting = [*(base for base, _ in form.rates), *(x for _, x in form.later)]
            is_sum = not plain.reduced or plain.reduction == "sum"
            if not (is_sum and all(set(indices_of(x)) <= set(output.indices) for x in waiting)):
                raise _NoRepair
        if self._column not in output.indices:
            self._unfinished.add(output.tensor)
            self._running[output.tensor] = statement, form
            if plain.reduction != "sum":
                self._extremes[output] = replace(plain, epilogue=form.now)
        elif form.rates or form.later:
            self._forms[output.tensor] = form._replace(now=output)
        yield statement

    def _depends(self, node: Expression) -> bool:
        return any(
            x.tensor in self._unfinished or x.tensor in self._forms for x in accesses_in(node)
        )

    def _form(self, node: Expression) -> _Form:
        if not self._depends(node):
            return _Form(node)
        if self._column not in indices_of(node):
            return _Form(Constant(1), later=(("*", node),))
        if isinstance(node, Access) and node.tensor in self._forms:
            return self._forms[node.tensor]
        if not isinstance(node, Apply):
            raise _NoRepair
        name, (first, *others) = node.function, node.arguments
        if name == "exp":
            return _Form(node, frozenset([self._rate(first)]))
        if name == "/" and self._column not in indices_of(others[0]) and self._depends(others[0]):
            form = self._form(first)
            return form._replace(later=(*form.later, ("/", others[0])))
        forms = list(map(self._form, node.arguments))
        now: Expression = Apply(name, tuple(x.now for x in forms))
        if name == "*" or (name == "/" and not self._depends(others[0])):
            (left, right), rates = forms, dict(forms[0].rates)
            rates |= {base: rates.get(base, 0) + rate for base, rate in right.rates}
            if name == "*" and Constant(1) in (left.now, right.now):
                now = right.now if left.now == Constant(1) else left.now
            return _Form(now, frozenset(rates.items()), left.later + right.later)
        if name in ("+", "-") or (name == "where" and not self._depends(first)):
            alike = {x._replace(now=now) for x in forms[-2:] if x != _Form(Constant(0))}
            if len(alike) == 1:
                return alike.pop()
        raise _NoRepair

    def _rate(self, exponent: Expression) -> tuple[Access, float]:
        """The exponent must be a positive multiple of `x - max(x)` or of `min(x) - x`."""
        terms = _linear(exponent)
        for base, statement in self._extremes.items():
            rate, sign = terms.get(base, 0), 1 if statement.reduction == "min" else -1
            if rate * sign > 0 and terms == _linear(statement.epilogue, -rate) | {base: rate}:
                return base, rate
        raise _NoRepair

    def _with_repairs(
        self, start: list[Statement], work: list[Statement], end: list[Statement]
    ) -> OnePass:
        tensors, own = self._tensors, set(self._region.own)
        bases = {base.tensor for _, form in self._running.values() for base, _ in form.rates}
        body, finish, olds, checked = [], [], dict[str, Access](), list[Expression]()
        repairs: dict[tuple[Access, float], Access] = {}

        def temporary(like: Access, role: str) -> Access:
            own.add((new := tensors.temporary(like.indices, like, role)).tensor)
            return new

        for statement in work:
            if (output := statement.output).tensor not in self._running:
                body.append(statement)
                continue
            form, first = self._running[output.tensor][1], REDUCTIONS[statement.reduction]
            if output.tensor in bases:
                # A finite start keeps `-inf - base` from being NaN. Twice that start is not finite.
                first = float(np.sign(first) * np.finfo(output.dtype).max)
                olds[output.tensor] = temporary(output, "old")
                body.append(Statement(olds[output.tensor], (), output))
                checked.append(_call("+", output, output))
            elif form.rates or form.later:
                checked.append(output)
            running = temporary(output, "running") if form.later else output
            for base, rate in sorted(form.rates, key=str):
                if (base, rate) not in repairs:
                    repairs[base, rate] = temporary(base, "repair")
                    change = _call("*", Constant(rate), _call("-", base, olds[base.tensor]))
                    body.append(Statement(repairs[base, rate], (), _call("exp", change)))
                body.append(Statement(running, (), _call("*", running, repairs[base, rate])))
            start.append(Statement(running, (), Constant(first)))
            body.append(replace(statement, output=running, accumulates=True))
            value: Expression = running
            for operator, operand in form.later:
                value = _call(operator, value, operand)
            finish += [Statement(output, (), value)] * bool(form.later)
        order = {x.output.tensor: at for at, x in enumerate(self._region.statements)}
        end = sorted(finish + end, key=lambda x: order[x.output.tensor])
        check = tensors.nested(self._region.rows, self._region.anchor, "check") if checked else None
        for at, value in enumerate(checked):
            assert check
            over = tuple(x for x in indices_of(value) if x not in check.indices)
            end.append(Statement(check, (), value, over, accumulates=at > 0))
        names = frozenset(own), work, frozenset(bases), (check.tensor,) if check else ()
        return OnePass(self._column, start, body, end, *names)
