"""Works out what is absent from a call that leaves out some inputs.

A product is absent if a factor is, a quotient if its dividend is, and a sum if all its addends are.
So is a tensor that was given only absent values. What is absent reads as zero, and a product that
is absent is zero whatever its other factors hold.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

from einsmith.ir import Access, Apply, Constant, Expression, Fused, Statement, Total
from einsmith.ir.expressions import REDO
from einsmith.planning.guards import tensors_of

T = TypeVar("T")

ZERO = "zero'of_"  # with a type's name, a tensor of one element that the runtime provides


def absence_of(
    node: Expression,
    of_leaf: Callable[[Access | Total], T | None],
    join: Callable[[bool, list[T]], T],
) -> T | None:
    """Returns the condition under which an expression is absent, or None if it never is.

    `join` makes a condition that any of several holds, or with a false first argument that all do.
    """
    if not isinstance(node, Apply):
        return None if isinstance(node, Constant) else of_leaf(node)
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

    def __init__(
        self,
        statements: Sequence[Statement | Fused],
        inputs: Sequence[str],
        outputs: Collection[str],
    ) -> None:
        written = {output.tensor for statement in statements for output in statement.outputs}
        self.optional = [name for name in inputs if name not in written]
        self.conditions: dict[Condition, int] = {}
        self.reads: list[dict[str, int]] = []  # for each statement, when each tensor is absent
        self._now: dict[str, int | None] = dict.fromkeys(inputs)
        self._now |= {name: at for at, name in enumerate(self.optional)}
        must_write, seen, addends = {*inputs, *outputs}, set[str](), []
        for statement in statements:
            own = {output.tensor for output in statement.outputs}
            read = set(tensors_of(statement)) - own
            self.reads.append({x: n for x in sorted(read) if (n := self._now.get(x)) is not None})
            must_write |= own & seen  # It is read before it is finished.
            seen |= read
            parts = (
                statement.sums + statement.results if isinstance(statement, Fused) else [statement]
            )
            addends.append([self._write(part) for part in parts][-1])

        self.skips: list[int | None] = []  # for each statement, when it need not run
        for statement, addend in zip(statements, addends, strict=True):
            if isinstance(statement, Fused):
                self.skips.append(None)
            elif statement.accumulates or statement.output.tensor in must_write:
                self.skips.append(addend if statement.accumulates else None)
            else:
                self.skips.append(self._now.get(statement.output.tensor))

    def holding(self, absent: Collection[str]) -> set[int]:
        """Returns the conditions that hold in a call without those inputs."""
        true = {at for at, name in enumerate(self.optional) if name in absent}
        for (is_any, parts), number in self.conditions.items():
            if not true.isdisjoint(parts) if is_any else parts <= true:
                true.add(number)
        return true

    def _write(self, statement: Statement) -> int | None:
        """Returns the condition under which what the statement writes or adds is absent."""
        if statement.epilogue == Constant(0) or any(
            x.tensor.startswith(ZERO) for x in statement.factors
        ):
            return None  # It only clears the way, or fills the gaps between other pieces.

        def of_leaf(leaf: Access | Total) -> int | None:
            if isinstance(leaf, Access):
                return self._now.get(leaf.tensor)
            terms = [_joined(True, map(of_leaf, x.factors), self._join) for x in statement.terms]
            return _joined(False, terms, self._join)

        value, name = absence_of(statement.epilogue, of_leaf, self._join), statement.output.tensor
        self._now[name] = _joined(False, [self._now.get(name, value), value], self._join)
        return value

    def _join(self, is_any: bool, parts: list[int]) -> int:
        number = len(self.optional) + len(self.conditions)
        return self.conditions.setdefault(Condition(is_any, frozenset(parts)), number)
