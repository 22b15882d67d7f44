"""Finds the statements that could be one: those joined by tensors that need never reach memory.

Such a tensor is *held*. Every statement of a group then works on the same points, its *space*,
though each may name the indices in its own way.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from einsmith.ir import Access, Statement

_MOST_STATEMENTS = 256


class Group(NamedTuple):
    space: tuple[str, ...]
    members: dict[int, dict[str, str]]  # Each position has its own names for the space's indices.
    held: frozenset[str]


def is_plain(access: Access) -> bool:
    """Whether its indices and the tensor's elements match one to one."""
    has_own_indices = len(access.indices) == len(access.subscripts)
    is_direct = access.is_affine and not access.bounded
    return has_own_indices and is_direct and all(x.index for x in access.subscripts)


def reduces(statement: Statement, held: Collection[str]) -> bool:
    return any(factor.tensor in held for factor in statement.factors)


def find_groups(statements: Sequence[Statement], kept: Collection[str]) -> list[Group]:
    """`kept` tensors must be in memory. A group can run in the place of its last member."""
    uses = _Uses(statements)
    held = uses.holdable(kept)
    groups = []
    for positions in list(uses.joined(range(len(statements)), held)):
        if group := uses.group(positions, held):
            groups.append(group)
            continue
        # With one reader for each tensor, no two statements can disagree about the space.
        trees = {name for name in held if len(uses.readers[name]) == 1}
        groups += filter(None, (uses.group(x, trees) for x in uses.joined(positions, trees)))
    return groups


class _Uses:
    def __init__(self, statements: Sequence[Statement]) -> None:
        self._statements = statements
        self.readers: dict[str, list[int]] = defaultdict(list)
        self.writers: dict[str, list[int]] = defaultdict(list)
        for at, statement in enumerate(statements):
            self.writers[statement.output.tensor].append(at)
            for access in statement.reads:
                self.readers[access.tensor].append(at)

    def _is_one_sum(self, name: str, held: Collection[str]) -> bool:
        """Whether its writes all cover it, and nothing sees it between them."""
        writes, reads = self.writers[name], self.readers[name]
        statements = [self._statements[at] for at in writes]
        is_seen = bisect_right(reads, writes[-1]) > bisect_right(reads, writes[0] - 1)
        return not is_seen and all(
            is_plain(x.output) and not (reduces(x, held) or x.is_general) for x in statements
        )

    def holdable(self, kept: Collection[str]) -> set[str]:
        held: set[str] = set()
        for name, writes in sorted(self.writers.items(), key=lambda item: item[1][-1]):
            readers = [self._statements[at] for at in dict.fromkeys(self.readers[name])]
            is_defined = not self._statements[writes[0]].accumulates
            if name not in kept and is_defined and readers and self._is_one_sum(name, held):
                held |= {name} if all(_can_take(x, name) for x in readers) else set()
        # What a reduction's epilogue reads has another space than what it reduces.
        reducers = [x for x in self._statements if reduces(x, held)]
        return held - {extra.tensor for x in reducers for extra in x.extras}

    def _links(self, at: int, held: Collection[str]) -> Iterator[Access]:
        statement = self._statements[at]
        yield from (access for access in statement.reads if access.tensor in held)
        name = statement.output.tensor
        if name in held or (len(self.writers[name]) > 1 and self._is_one_sum(name, held)):
            yield statement.output

    def joined(self, positions: Collection[int], held: Collection[str]) -> Iterator[list[int]]:
        """Sets of two or more, ordered so that each statement is joined to an earlier one."""
        small = [x for x in positions if len(self.writers[self._output(x)]) <= _MOST_STATEMENTS]
        links = {at: {access.tensor for access in self._links(at, held)} for at in small}
        users = defaultdict(list)
        for at, names in links.items():
            for name in names:
                users[name].append(at)
        for first in sorted(links):
            found = [first] if first in links else []
            for at in found:
                for name in sorted(links.pop(at, ())):
                    found += [other for other in users.pop(name, ()) if other != at]
            if len(found := list(dict.fromkeys(found))) > 1:
                yield found

    def _output(self, at: int) -> str:
        return self._statements[at].output.tensor

    def group(self, positions: list[int], held: Collection[str]) -> Group | None:
        if len(positions) > _MOST_STATEMENTS:
            return None
        # It has each tensor's subscripts, in the space's names.
        seen: dict[str, tuple[str, ...]] = {}
        members: dict[int, dict[str, str]] = {}
        for at in positions:
            links = list(self._links(at, held))
            known = next((access for access in links if access.tensor in seen), links[0])
            names = dict(zip(known.indices, seen.get(known.tensor, known.indices), strict=True))
            for access in links:
                subscripts = tuple(names[index] for index in access.indices)
                if seen.setdefault(access.tensor, subscripts) != subscripts:
                    return None
            members[at] = names
        own = frozenset(name for name in seen if name in held)
        is_whole = all(at in members for x in own for at in self.readers[x] + self.writers[x])
        if not is_whole or not all(self._can_wait(at, members, own) for at in members):
            return None
        return Group(next(iter(seen.values())), dict(sorted(members.items())), own)

    def _can_wait(self, at: int, members: Collection[int], held: Collection[str]) -> bool:
        """Whether a member does the same if it runs with the last one."""
        last, statement = max(members), self._statements[at]

        def until_last(positions: list[int]) -> list[int]:
            return positions[bisect_right(positions, at) : bisect_right(positions, last)]

        def finishes_late(other: int) -> bool:
            """A reduction's epilogue runs after the group, and writes its result only then."""
            return other in members and reduces(self._statements[other], held)

        name = statement.output.tensor
        for other in () if name in held else until_last(self.readers[name]):
            factors = self._statements[other].factors
            if not finishes_late(other) or any(factor.tensor == name for factor in factors):
                return False
        rivals = until_last(self.writers[name])
        is_one_sum = set(rivals) <= set(members) and self._is_one_sum(name, held)
        if rivals and not (is_one_sum or all(map(finishes_late, [at, *rivals]))):
            return False
        reads = [x.tensor for x in statement.reads if x.tensor not in held]
        return name not in reads and not any(until_last(self.writers[x]) for x in reads)


def _can_take(statement: Statement, name: str) -> bool:
    """Whether a statement reads each element of a tensor for one point of its space."""
    if statement.is_general:
        return False
    for access in (x for x in statement.reads if x.tensor == name):
        is_factor = access in statement.factors
        space = statement.terms[0].indices if is_factor else statement.output.indices
        if not (is_plain(access) and set(access.indices) == set(space)):
            return False
        if not (is_factor or is_plain(statement.output)):
            return False
    return True
