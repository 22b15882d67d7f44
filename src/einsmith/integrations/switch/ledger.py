"""Decides when a kind of call has earned its plan, and counts the calls taken and left.

All times here are a model's and none is a clock's, so a script makes the same choices on every run.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Hashable
from enum import StrEnum
from itertools import repeat
from operator import length_hint
from typing import Any, NamedTuple

MOST_KINDS = 20_000
_LEAST_GAIN = 0.1  # A smaller share of the host's time is within the model's error.
_REPEATS_AHEAD = 8  # A call that has come again is expected this many times as often.
_RISKED_SHARE = 0.01  # This share of the hosts' time may go to plans that never repay it.
_REINVESTED = 0.5  # This share of the time gained so far may be risked too.
_FIRST_PLANS = 64  # These are made on trust, since nothing can be gained before them.
_GAIN_TO_START_SECONDS = 0.02  # Loading the planner takes several times as long, but only once.


class Verdict(StrEnum):
    TAKEN = "taken"
    SMALL = "too small"
    RARE = "not yet worth a plan"
    AS_FAST = "as fast where it is"
    TYPES = "other types or devices"
    ARGUMENTS = "arguments that we cannot match"
    WATCHED = "traced or transformed"
    MEMORY = "past its limit on memory"
    NO_COMPILER = "no C compiler"


class _Count:
    """An attribute is the quickest thing to count in. Threads may lose a count between them."""

    __slots__ = ("calls",)

    def __init__(self) -> None:
        self.calls = 0


tallies: defaultdict[tuple[str, Verdict], _Count] = defaultdict(_Count)


def count(function: str, verdict: Verdict) -> None:
    tallies[function, verdict].calls += 1


class Rest(repeat):  # type: ignore[type-arg]
    """Yields True for each call of one size that stays with its host before the next look.

    An iterator is the quickest thing to count down in.
    """

    __slots__ = ("calls", "reason")
    calls: int  # It is 0 once some call of that size has been taken.
    reason: tuple[str, Verdict]


rests: defaultdict[str, dict[int, Rest]] = defaultdict(dict)  # These are by function and size.


def start_rest(function: str, size: int, calls: int, verdict: Verdict) -> Rest:
    """The calls are counted in advance, and a report takes off those that have not come."""
    own, rest = rests[function], Rest(True, calls)
    rest.calls, rest.reason = calls, (function, verdict)
    for ended in list(own) if len(own) >= MOST_KINDS else (size,):
        if old := own.pop(ended, None):
            tallies[old.reason].calls -= length_hint(old)
    tallies[rest.reason].calls += calls
    own[size] = rest
    return rest


class Estimate(NamedTuple):
    host_seconds: float
    own_seconds: float
    planning_seconds: float


class Kind:
    """Calls of one function with the same options, shapes, strides and types."""

    calls = 0
    verdict = Verdict.RARE
    estimate: Estimate | None = None
    run: Any = None

    def judge(self, estimate: Estimate) -> None:
        self.estimate, (host, own, _) = estimate, estimate
        self.verdict = Verdict.RARE if host - own > _LEAST_GAIN * host else Verdict.AS_FAST

    def has_earned_plan(self, calls: int = 1) -> bool:
        """Counts so many more calls. The answer is yes at most once."""
        self.calls += calls
        if not self.estimate:
            return False
        host, own, planning = self.estimate
        _account.spare += calls * (
            _REINVESTED * (host - own) if self.verdict is Verdict.TAKEN else _RISKED_SHARE * host
        )
        gain = host - own
        if self.verdict is not Verdict.RARE or not _account.has_started(calls * gain):
            return False
        if gain < planning:
            is_likely = _REPEATS_AHEAD * (self.calls - 1) * gain >= planning
            if not is_likely or (_account.plans >= _FIRST_PLANS and _account.spare < planning):
                return False
        if not can_compile():
            self.verdict = Verdict.NO_COMPILER
            return False
        _account.spare -= planning * (_account.plans >= _FIRST_PLANS and gain < planning)
        _account.plans += 1
        return True


class _Account:
    spare = 0.0  # These seconds have been gained, or may be risked, and are not yet spent on plans.
    plans = 0
    _forgone = 0.0

    def has_started(self, gain: float) -> bool:
        self._forgone += gain
        return self._forgone >= _GAIN_TO_START_SECONDS or "einsmith.planning.planner" in sys.modules


_account = _Account()
_kinds: dict[Hashable, Kind] = {}


def kind_of(key: Hashable) -> Kind:
    if (kind := _kinds.get(key)) is None:
        if len(_kinds) >= MOST_KINDS:
            _kinds.clear()
        kind = _kinds[key] = Kind()
    return kind


def can_compile() -> bool:
    from einsmith.runtime.cpu import native
    from einsmith.toolchain.errors import BuildError

    try:
        native.load_kernels(())
    except BuildError:
        return False
    return True


def _counts() -> Counter[tuple[str, Verdict]]:
    counts = Counter({key: tally.calls for key, tally in tallies.copy().items()})
    for own in list(rests.values()):
        for rest in list(own.values()):
            counts[rest.reason] -= length_hint(rest)
    return counts


class CallReport:
    """The calls that hosts were given during a block, by any thread."""

    def __init__(self) -> None:
        self._before = _counts()
        self._after: Counter[tuple[str, Verdict]] | None = None

    def close(self) -> None:
        self._after = _counts()

    def _calls(self) -> Counter[tuple[str, Verdict]]:
        return (_counts() if self._after is None else self._after) - self._before

    @property
    def taken(self) -> dict[str, int]:
        """Counts each function's calls that ran on our kernels."""
        return {name: n for (name, why), n in self._calls().items() if why is Verdict.TAKEN}

    @property
    def left(self) -> dict[str, dict[str, int]]:
        """Counts each function's calls that stayed with its library, by reason."""
        reasons: dict[str, dict[str, int]] = {}
        for (name, why), calls in self._calls().most_common():
            if why is not Verdict.TAKEN:
                reasons.setdefault(name, {})[why.value] = calls
        return reasons

    def __str__(self) -> str:
        taken, left = self.taken, self.left
        if not (names := sorted({*taken, *left})):
            return "einsmith saw no call that it could take."
        rows = [("Function", "Taken", "Left", "Why")]
        for name in names:
            reasons = left.get(name, {})
            why = ", ".join(f"{calls:,} {reason}" for reason, calls in reasons.items())
            rows.append((name, f"{taken.get(name, 0):,}", f"{sum(reasons.values()):,}", why))
        a, b, c = (max(len(row[at]) for row in rows) for at in range(3))
        return "\n".join(f"{w:<{a}}  {x:>{b}}  {y:>{c}}  {z}".rstrip() for w, x, y, z in rows)
