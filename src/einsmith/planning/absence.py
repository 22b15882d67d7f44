"""Works out what is absent from a call that leaves out some inputs.

A product is absent if a factor is, a quotient if its dividend is, and a sum if all its addends are.
So is a tensor that was given only absent values. What is absent reads as zero, and a product that
is absent is zero whatever its other factors hold.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Apply, Constant, Expression, Fused, Statement, Term, Total
from einsmith.ir.expressions import REDO
from einsmith.planning.plan import (
    NOTHING,
    Buffer,
    Deferred,
    Launch,
    Library,
    Plan,
    PlanNode,
    When,
    map_children,
    nodes_in,
    tensors_of,
)
from einsmith.planning.rewriting import clearing, map_reads

T = TypeVar("T")


def absence_of(
    node: Expression,
    of_leaf: Callable[[Access | Total], T | None],
    join: Callable[[bool, list[T]], T],
) -> T | None:
    """Returns the condition under which an expression is absent, or None if it never is.

    `join` makes a condition that any of several holds, or with a false first argument that all do.
    """
    if not isinstance(node, Apply):
        return of_leaf(node) if isinstance(node, Access | Total) else None
    if node.function in ("/", REDO):
        return absence_of(node.arguments[node.function == REDO], of_leaf, join)
    if node.function not in ("+", "-", "*"):
        return None
    parts = [absence_of(x, of_leaf, join) for x in node.arguments if x != Constant(0)]
    return _joined(node.function == "*", parts, join)


def _joined(
    is_any: bool, parts: Iterable[T | None], join: Callable[[bool, list[T]], T]
) -> T | None:
    distinct = dict.fromkeys(parts)
    possible = [part for part in distinct if part is not None]
    if not possible or (None in distinct and not is_any):
        return None
    return join(is_any, possible) if possible[1:] else possible[0]


class Condition(NamedTuple):
    """That any of some earlier conditions holds, or that all do."""

    is_any: bool
    parts: frozenset[int]


class Absence:
    """Conditions are numbered. The first are that each of the `optional` inputs is left out."""

    def __init__(self, root: PlanNode, workload: Workload) -> None:
        needed = {*workload.changed, *workload.tables}
        self.optional = [name for name in workload.inputs if name not in needed]
        self.conditions: dict[Condition, int] = {}
        self.reads: dict[PlanNode, dict[str, int]] = {}  # It says when each tensor is absent there.
        self.skips: dict[PlanNode, int | None] = {}  # It says when a step need not run.
        self._now: dict[str, int | None] = dict.fromkeys(workload.inputs)
        self._now |= {name: at for at, name in enumerate(self.optional)}
        must_write, seen = set(workload.arguments), set[str]()
        addends: dict[PlanNode, tuple[Statement, int | None]] = {}
        for node in nodes_in(root):
            statement = node.statement if isinstance(node, Launch | Library) else None
            own = {x.tensor for x in statement.outputs} if statement else set()
            read = (
                set(tensors_of(node))
                - own
                - (set(node.outputs) if isinstance(node, Deferred) else set())
            )
            self.reads[node] = {x: n for x in sorted(read) if (n := self._now.get(x)) is not None}
            must_write |= own & seen  # It is read before it is finished.
            seen |= read if statement else set()
            if isinstance(statement, Fused):
                must_write |= own & {x.tensor for x in statement.reads}
                for part in statement.sums + statement.results:
                    self._write(part)
            elif statement:
                addends[node] = statement, self._write(statement)
        for node, (step, addend) in addends.items():
            if step.accumulates:
                self.skips[node] = addend
            elif step.output.tensor not in must_write:
                self.skips[node] = self._now.get(step.output.tensor)

    def holding(self, absent: Collection[str]) -> set[int]:
        """Returns the conditions that hold in a call without those inputs."""
        true = {at for at, name in enumerate(self.optional) if name in absent}
        for (is_any, parts), number in self.conditions.items():
            if not true.isdisjoint(parts) if is_any else parts <= true:
                true.add(number)
        return true

    def _write(self, statement: Statement) -> int | None:
        """Returns the condition under which what the statement writes or adds is absent."""
        if statement.epilogue == Constant(0):
            return None  # It only clears the way, or fills the gaps between other pieces.

        def of_leaf(leaf: Access | Total) -> int | None:
            if isinstance(leaf, Access):
                return self._now.get(leaf.tensor)
            terms = [_joined(True, map(of_leaf, x.factors), self._join) for x in statement.terms]
            return _joined(False, terms, self._join)

        value, name = absence_of(statement.epilogue, of_leaf, self._join), statement.output.tensor
        value = value if statement.reduction == "sum" else None  # The others are functions.
        self._now[name] = _joined(False, [self._now.get(name, value), value], self._join)
        return value

    def _join(self, is_any: bool, parts: list[int]) -> int:
        number = len(self.optional) + len(self.conditions)
        return self.conditions.setdefault(Condition(is_any, frozenset(parts)), number)


def without(plan: Plan, absent: frozenset[str]) -> Plan:
    """Returns the plan for calls that leave out those inputs. It has the same schedules."""
    absence, layouts = Absence(plan.root, plan.workload), dict(plan.layouts)
    holding, zeros = absence.holding(absent), dict[str, None]()

    def as_zeros(access: Access) -> Access:
        name = f"{access.tensor}'zeros"
        layouts[name], zeros[name] = layouts[access.tensor], None
        return replace(access, tensor=name)

    def pruned(node: PlanNode) -> PlanNode:
        lacking = frozenset(x for x, number in absence.reads[node].items() if number in holding)
        if absence.skips.get(node) in holding:
            return NOTHING
        if isinstance(node, When):
            node = replace(node, finite=tuple(x for x in node.finite if x not in lacking))
            is_tested = node.finite or node.nonnegative
            return map_children(node, pruned) if is_tested else pruned(node.body)
        if not lacking:
            return map_children(node, pruned)
        if isinstance(node, Library):
            return replace(node, statement=_with_constant_zeros(node.statement, lacking))
        statement = node.statement if isinstance(node, Launch) else None
        if isinstance(node, Launch) and isinstance(statement, Statement) and statement.terms:
            factors = statement.factors
            if any(x.tensor in lacking for x in factors):
                factors = tuple(map(as_zeros, factors))  # The other factor may hold a NaN.
            epilogue = map_reads(
                statement.epilogue, lambda x: as_zeros(x) if x.tensor in lacking else x
            )
            statement = replace(statement, terms=(Term(factors),), epilogue=epilogue)
            own = frozenset(x.tensor for x in statement.reads if x.tensor in zeros)
            return replace(node, statement=statement, absent=own)
        if isinstance(node, Launch) and isinstance(statement, Statement) and node.is_product:
            is_times = isinstance(statement.epilogue, Apply) and statement.epilogue.function == "*"
            value = map_reads(
                statement.epilogue, lambda x: as_zeros(x) if is_times or x.tensor in lacking else x
            )
            return replace(node, statement=replace(statement, epilogue=value), absent=lacking)
        assert isinstance(node, Launch | Deferred)
        return replace(node, absent=lacking)

    root = pruned(plan.root)
    root = Buffer((tuple(zeros),), root, is_zeroed=True) if zeros else root
    return replace(plan, root=root, layouts=layouts, absent=absent)


def _with_constant_zeros(statement: Statement, absent: Collection[str]) -> Statement:
    lacks_total = any(factor.tensor in absent for factor in statement.factors)

    def is_absent(leaf: Access | Total) -> bool | None:
        return (lacks_total if isinstance(leaf, Total) else leaf.tensor in absent) or None

    def present(node: Expression) -> Expression:
        if absence_of(node, is_absent, lambda is_any, parts: True):
            return Constant(0)
        if isinstance(node, Apply):
            return Apply(node.function, tuple(map(present, node.arguments)))
        return node

    terms = clearing(statement.output).terms if lacks_total else statement.terms
    return replace(statement, terms=terms, epilogue=present(statement.epilogue))
