"""A nest's values, as a graph in which equal values are one node."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from itertools import count
from typing import TypeVar

from einsmith.ir import Access, Affine, Apply, Constant, Expression, IndexValue, Statement, Term
from einsmith.ir.expressions import Total, indices_of, whole_exponent
from einsmith.ir.layouts import Layouts
from einsmith.planning.rewriting import Indices, substituted

V = TypeVar("V", bound="Value")
DIVISOR_SCALE = "divisor_scale"  # This function is in nest.c.
_FEW_DIVIDENDS = 8  # An index of so few values is likely to be unrolled.


@dataclass(eq=False)
class Value:
    arguments: tuple["Value", ...]
    indices: frozenset[str] = field(init=False)  # It varies with these.
    height: int = field(init=False)  # So many reductions nest in it.
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        own = self.access.indices if isinstance(self, Load | Write) else ()
        own = indices_of(self.expression) if isinstance(self, Number) else own
        self.indices = frozenset(own).union(*(x.indices for x in self.arguments))
        self.height = max([0, *(x.height for x in self.arguments)])
        self.depth = 1 + max([0, *(x.depth for x in self.arguments)])
        if isinstance(self, Accumulation):
            self.indices, self.height = self.indices - set(self.over), self.height + 1


@dataclass(eq=False)
class Load(Value):
    access: Access


@dataclass(eq=False)
class Number(Value):
    expression: Constant | IndexValue


@dataclass(eq=False)
class Application(Value):
    function: str


@dataclass(eq=False)
class Accumulation(Value):
    operator: str
    over: tuple[str, ...]

    @property
    def loop(self) -> "ReductionLoop":
        """Reductions that agree in this cannot need each other, so they share their loops."""
        return self.over, self.height


@dataclass(eq=False)
class Write(Value):
    """Stores its argument, or joins it to what is there. As a value it is that argument."""

    access: Access
    join: str | None = None


ReductionLoop = tuple[tuple[str, ...], int]
Path = tuple[ReductionLoop, ...]  # These are the reductions around a value, the outermost first.


class Values:
    """Makes values. `labels` has the tensor that each stands for, if any."""

    def __init__(self, sizes: Indices, layouts: Layouts) -> None:
        self.sizes, self.layouts = sizes, layouts
        self.labels: dict[Value, str] = {}
        self._known: dict[object, Value] = {}

    def one(self, value: V) -> V:
        """Returns the node that is equal to this one."""
        key = [getattr(value, x.name) for x in fields(value) if x.init]
        spelling = str(value.expression) if isinstance(value, Number) else ""  # -0.0 equals 0.0.
        return self._known.setdefault((type(value), spelling, *key), value)  # type: ignore[return-value]

    def write(self, statement: Statement) -> Write:
        join = statement.reduction if statement.accumulates else None
        return self.one(Write((self._of(statement, statement.kept),), statement.output, join))

    def at(self, statement: Statement, read: Access, taken: set[str]) -> Value:
        """Returns the element that `read` takes. Its reductions avoid the `taken` indices."""
        pairs = zip(statement.output.subscripts, read.subscripts, strict=True)
        places = {own.index: other for own, other in pairs if own.index}
        summed = [x for term in statement.terms for x in term.indices if x not in statement.kept]
        own = dict.fromkeys([*summed, *statement.reduced])
        for index in (x for x in own if x in taken):
            names = (f"{index}'inner{number}" for number in count(1))
            other = next(x for x in names if x not in taken and x not in own)
            self.sizes[other], places[index] = self.sizes[index], Affine.of(other)
        moved = substituted(statement, places)
        value = self._of(moved, moved.kept)
        if isinstance(value, Application | Accumulation) and "'" not in read.tensor:
            self.labels.setdefault(value, read.tensor)
        return value

    def _of(self, statement: Statement, kept: tuple[str, ...]) -> Value:
        def of(node: Expression) -> Value:
            if isinstance(node, Access):
                load = self.one(Load((), replace(node, conjugate=False)))
                return self._apply("conj", load) if node.conjugate else load
            if isinstance(node, Apply) and whole_exponent(node) == 2:
                return self._apply("*", *[of(node.arguments[0])] * 2)
            if isinstance(node, Apply):
                return self._apply(node.function, *map(of, node.arguments))
            if isinstance(node, Total):
                sums = [of_term(term) for term in statement.terms] or [of(Constant(0))]
                return reduce(lambda x, y: self._apply("+", x, y), sums)
            return self.one(Number((), node))

        def of_term(term: Term) -> Value:
            """A scale under 1 goes inside the sum, which it may be keeping in range."""
            factors = sorted(map(of, term.factors), key=lambda x: len(x.indices))
            is_inside, scale = abs(term.scale) < 1, of(Constant(term.scale))
            product = reduce(lambda x, y: self._apply("*", x, y), [scale] * is_inside + factors)
            total = self._reduced("sum", [x for x in term.indices if x not in kept], product)
            return total if is_inside or term.scale == 1 else self._apply("*", scale, total)

        return self._reduced(statement.reduction, statement.reduced, of(statement.epilogue))

    def _apply(self, function: str, *arguments: Value) -> Value:
        return self.one(Application(arguments, function))

    def _reduced(self, operator: str, over: Iterable[str], value: Value) -> Value:
        indices = tuple(sorted(over))
        return self.one(Accumulation((value,), operator, indices)) if indices else value

    def with_shared_divisions(self, roots: tuple[V, ...]) -> tuple[V, ...]:
        """Turns `x / y` into a product, where y varies within a sum and several x meet it."""
        quotients: dict[Value, set[str]] = {
            x: {index for over, _ in path for index in over}
            for x, _, path in uses_in(roots)
            if isinstance(x, Application) and x.function == "/" and path
            if not x.arguments[1].indices.isdisjoint(path[-1][0])
        }
        divisors, new = Counter(x.arguments[1] for x in quotients), dict[Value, Value]()
        for quotient in (x for x in nodes_in(roots) if x in quotients):
            x, y = quotient.arguments
            own = x.indices - y.indices - quotients[quotient]
            if divisors[y] > 1 or any(self.sizes[index] <= _FEW_DIVIDENDS for index in own):
                x, y = self.replaced(quotient.arguments, new)
                scale, one = self._apply(DIVISOR_SCALE, y), self.one(Number((), Constant(1)))
                inverse = self._apply("/", one, self._apply("*", y, scale))
                new[quotient] = self._apply("*", self._apply("*", x, scale), inverse)
        return self.replaced(roots, new)

    def replaced(self, roots: Iterable[V], new: Mapping[Value, Value]) -> tuple[V, ...]:
        """A new write takes the arguments of the old one. Any other new value stands as it is."""
        roots, made = list(roots), dict[Value, Value]()
        for old in nodes_in(roots):
            own, arguments = new.get(old, old), tuple(made[x] for x in old.arguments)
            is_whole = own is not old and not isinstance(old, Write)
            made[old] = self.one(own if is_whole else replace(own, arguments=arguments))
            if old in self.labels:
                self.labels.setdefault(made[old], self.labels[old])
        return tuple(made[root] for root in roots)  # type: ignore[misc]


def nodes_in(
    roots: Iterable[Value], is_known: Callable[[Value], bool] = lambda value: False
) -> list[Value]:
    """Lists each value once, after its arguments. It does not enter those that are known."""
    listed: dict[Value, None] = {}
    waiting = [(root, False) for root in roots][::-1]
    while waiting:
        value, has_arguments = waiting.pop()
        if has_arguments:
            listed[value] = None
        elif value not in listed and not is_known(value):
            waiting += [(value, True), *((x, False) for x in reversed(value.arguments))]
    return list(listed)


def uses_in(roots: Iterable[Value]) -> list[tuple[Value, Value | None, Path]]:
    """Lists each use of a value, with its user and the reductions that the use is inside."""
    uses: dict[tuple[Value, Value | None, Path], None] = {}
    waiting: list[tuple[Value, Value | None, Path]] = [(root, None, ()) for root in roots]
    while waiting:
        if (use := waiting.pop()) not in uses:
            uses[use], (value, _, path) = None, use
            path = needed_part(path, value) + (
                (value.loop,) if isinstance(value, Accumulation) else ()
            )
            waiting += [(x, value, path) for x in value.arguments]
    return list(uses)


def needed_part(path: Path, value: Value) -> Path:
    """Drops the inner reductions that a value does not vary with, since it is computed before."""
    while path and value.indices.isdisjoint(path[-1][0]):
        path = path[:-1]
    return path


def is_product(value: Accumulation) -> bool:
    """Whether each step of it is one operation on two loads, as in a matrix product."""
    (term,) = value.arguments
    return isinstance(term, Application) and all(isinstance(x, Load) for x in term.arguments)
