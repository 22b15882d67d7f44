"""Binds a statement to an architecture, by choosing its weights and naming its dimensions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from string import ascii_uppercase

from einsmith.ir import Access, Sizes, Statement
from einsmith.mapper.accelerator.architecture import Architecture
from einsmith.mapper.accelerator.nest import Dataspace, MappedNest, NestDimension, SlidingWindow

MATRIX_NAMES, CONVOLUTION_NAMES = "GMKN", "NGMCOPQTRS"

# Each usual name has a role in the matrix product. G, the groups, is in all three operands.
_ROLES = dict(zip("MNOPQKCTRSG", "MNNNNKKKKKG", strict=True))
_WINDOWS = ("OT", "PR", "QS")  # Each pair names an output position and its tap.


def is_convolution(statement: Statement, sizes: Sizes) -> bool:
    """Tells whether a statement has a window, or has the indices of a 1x1 convolution."""
    accesses = (*statement.factors, statement.output)
    names = {index.upper() for access in accesses for index in access.indices}
    is_so_named = names >= set("CPQ") or any(names >= {"C", *window} for window in _WINDOWS)
    is_so_named &= names <= {*CONVOLUTION_NAMES, "K"}
    return is_so_named or any(operand_of(access, sizes).windows for access in accesses)


def operand_of(access: Access, sizes: Sizes) -> Dataspace:
    """Returns a tensor's dataspace. Only two indices with an axis to themselves make a window."""
    axes = dict.fromkeys(
        tuple(term for term in x.terms if term[1] and sizes[term[0]] > 1) for x in access.subscripts
    )
    uses = Counter(index for axis in axes for index, _ in axis)
    windows = []
    for axis in axes:
        own = sorted((x for x in axis if uses[x[0]] == 1), key=lambda term: -sizes[term[0]])[:2]
        windows += [SlidingWindow.of(*sorted(own, key=axis.index))] if len(own) == 2 else []
    overlapping = {index for window in windows for index in window.dimensions}
    return Dataspace(tuple(index for index in uses if index not in overlapping), tuple(windows))


@dataclass(frozen=True)
class _RoleAssignment:
    """One way to give a statement's tensors the roles of in, w and out."""

    inputs: Dataspace
    weights: Dataspace | None
    output: Dataspace
    weights_name: str = ""

    @property
    def operands(self) -> tuple[Dataspace, Dataspace | None, Dataspace]:
        return self.inputs, self.weights, self.output

    def role(self, index: str) -> str:
        if index not in self.output.dimensions:
            return "K"
        if not self.weights:
            return "M"
        if index not in self.weights.dimensions:
            return "N"
        return "G" if index in self.inputs.dimensions else "M"

    def suits(self, index: str, name: str, filters: str) -> bool:
        is_scattered_tap = name in "TRS" and self.output.window_of(index) is not None
        role = "M" if name == filters or is_scattered_tap else _ROLES.get(name)
        return role == self.role(index)

    @property
    def windows(self) -> list[tuple[str, str]]:
        """Returns each window as its output position's index and its tap's."""
        found: list[tuple[str, str]] = []
        for window in (*self.inputs.windows, *self.output.windows):
            place, tap = sorted(window.dimensions, key=lambda index: self.role(index) != "N")
            found += [] if {place, tap} & {x for y in found for x in y} else [(place, tap)]
        return found


class _Vocabulary:
    """The names that an architecture has for dimensions."""

    def __init__(self, architecture: Architecture, has_windows: bool) -> None:
        self._architecture, self.own = architecture, architecture.dimension_names
        is_mute = self.own.isdisjoint(_ROLES)
        self.has_windows = has_windows if is_mute else not self.own.isdisjoint("CPQRS")
        self.filters = "K" if {"C", "K"} <= self.own and "M" not in self.own else "M"
        usual = CONVOLUTION_NAMES.replace("M", self.filters) if self.has_windows else MATRIX_NAMES
        self.names = self.own.union(_ROLES if is_mute else usual)

    def freest(self, names: Sequence[str]) -> str:
        """Returns the name that most fanouts take, and then that fewest memories bar."""
        fanouts, memories = self._architecture.fanouts, self._architecture.memories

        def freedom(name: str) -> tuple[int, int]:
            spread = [x for x in fanouts.values() if x.dims is None or name in x.dims]
            barred = sum(x.fixed.get(name) == 1 for x in memories.values())
            return sum(x.fixed.get(name) != 1 for x in spread), -barred

        return max(names, key=freedom)

    def by_role(self, cast: _RoleAssignment, indices: Sequence[str]) -> dict[str, str]:
        names = {role: role for role in MATRIX_NAMES}
        windows: dict[str, str] = {}
        if self.has_windows:
            names |= {"M": self.filters, "K": "C", "N": "N" if cast.windows else self.freest("QPN")}
            is_across = len(cast.windows) != 1 or self.freest("QP") == "Q"
            pairs = _WINDOWS[::-1] if is_across else _WINDOWS[1:]
            for at, window in enumerate(reversed(cast.windows)):
                windows |= zip(window, pairs[min(at, 2)], strict=True)
        return {index: windows.get(index, names[cast.role(index)]) for index in indices}


def bind(
    statement: Statement,
    sizes: Sizes,
    architecture: Architecture,
    chosen: Mapping[str, str] = {},
    bias: bool = False,
    weights: str | None = None,
) -> MappedNest:
    """Builds the nest of a product of one or two factors. `chosen` names some of its indices."""
    *factors, output = (operand_of(x, sizes) for x in (*statement.factors, statement.output))
    indices = list(dict.fromkeys(x for y in (output, *factors) for x in y.dimensions))
    casts = [_RoleAssignment(factors[0], None, output)]
    if len(factors) == 2:
        named = [(at, x.tensor) for at, x in enumerate(statement.factors)]
        named = [x for x in named if x[1] == weights] or named
        casts = [_RoleAssignment(factors[1 - at], factors[at], output, name) for at, name in named]
    known = _Vocabulary(architecture, any(cast.windows for cast in casts))
    is_literal = known.own >= set(indices) or (
        known.own <= sizes.keys() and all(x.isupper() for x in indices)
    )
    pinned = {x: x.upper() for x in indices if x.upper() in known.own.difference(_ROLES)}
    pinned |= {index: name for index, name in chosen.items() if index in indices}
    free = [index for index in indices if index not in pinned]

    def are_names_apt(cast: _RoleAssignment) -> bool:
        return all(
            x.upper() in known.names and cast.suits(x, x.upper(), known.filters) for x in free
        )

    def preference(cast: _RoleAssignment) -> tuple[int, ...]:
        return (
            sum(cast.suits(index, name, known.filters) for index, name in pinned.items()),
            not (cast.weights and cast.weights.windows),
            are_names_apt(cast),
            cast.weights_name.lower().startswith(("w", "filter", "kernel")),
            -prod(sizes[tap] for _, tap in cast.windows),
            any(cast.role(index) == "M" for index in indices),
        )

    cast = max(casts, key=preference)
    is_as_named = is_literal or are_names_apt(cast)
    aliases = {x: x.upper() for x in free} if is_as_named else known.by_role(cast, free)
    if not is_literal and "G" not in known.own and known.filters not in (aliases | pinned).values():
        # With one filter to a group, as in a depthwise layer, the groups are the filters.
        aliases = {x: known.filters if y == "G" and known.own else y for x, y in aliases.items()}
    return _nest(cast, {x: (aliases | pinned)[x] for x in indices}, sizes, bias)


def _nest(
    cast: _RoleAssignment, aliases: Mapping[str, str], sizes: Sizes, bias: bool
) -> MappedNest:
    """Builds the nest, in which indices that nothing tells apart become one dimension."""
    operands = [operand for operand in cast.operands if operand]
    groups: dict[object, list[str]] = {}
    for index, alias in aliases.items():
        window = index if any(x.window_of(index) for x in operands) else None
        groups.setdefault((alias, window, *(index in x.plain for x in operands)), []).append(index)
    sharing = Counter(aliases[first] for first, *_ in groups.values())
    taken, dimensions = {alias for alias, count in sharing.items() if count == 1}, []
    for members in groups.values():
        name = alias = aliases[members[0]]
        if sharing[alias] > 1:
            spare = map("".join, product(("", *ascii_uppercase), ascii_uppercase))
            options = (*(x.upper() for x in members if x.isalpha()), alias, *spare)
            taken.add(name := next(x for x in options if x not in taken))
        dimensions.append(
            NestDimension(name, prod(sizes[x] for x in members), alias, tuple(members))
        )
    names = {index: dimension.name for dimension in dimensions for index in dimension.indices}

    def renamed(operand: Dataspace) -> Dataspace:
        windows = [SlidingWindow((names[x], names[y]), steps) for (x, y), steps in operand.windows]
        return Dataspace(tuple(sorted({names[x] for x in operand.plain})), tuple(windows))

    dimensions.sort(key=lambda x: ("GMKCNOPQTRS".find(x.name), x.name))
    weights = cast.weights and renamed(cast.weights)
    return MappedNest(
        tuple(dimensions),
        (renamed(cast.inputs), weights, renamed(cast.output)),
        bias,
        cast.weights_name,
    )
