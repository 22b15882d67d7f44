"""How calls report to open profiles. While there is none, a call only finds `listeners` empty.

A `recorded` function starts a stopwatch. Below it, a miss in the plan cache starts the planning,
the new entry ends that, and whatever runs says what it is. A call that runs nothing, or raises, is
not reported.
"""

import os
import threading
from collections.abc import Callable
from functools import wraps
from time import perf_counter
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

if TYPE_CHECKING:
    from einsmith.runtime.work import Work

P = ParamSpec("P")
R = TypeVar("R")


class Interval(Protocol):
    """A call's time on a device that the host does not wait for."""

    def has_ended(self) -> bool: ...

    def wait(self) -> None: ...

    def seconds(self) -> float: ...


class RecordedCall:
    describe: Callable[[], "Work"] | None = None
    runs = 1  # It is 0 for `compile`, which only plans.
    seconds = 0.0  # This is the host's time, without the planning.
    interval: Interval | None = None  # On a GPU, this counts instead.
    planning_seconds = 0.0
    planning_since = 0.0

    def __init__(self) -> None:
        self.start = perf_counter()


class _ThisThread(threading.local):
    call: RecordedCall | None = None


listeners: list[Callable[["Work", RecordedCall], None]] = []
_this_thread = _ThisThread()


def recorded(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def perhaps_timed(*arguments: P.args, **options: P.kwargs) -> R:
        if listeners:
            return _timed(function, arguments, options)
        return function(*arguments, **options)

    return perhaps_timed


def _timed(function: Callable[..., R], arguments: tuple[Any, ...], options: dict[str, Any]) -> R:
    outer = _this_thread.call
    call = _this_thread.call = RecordedCall()
    try:
        result = function(*arguments, **options)
        call.seconds = perf_counter() - call.start
    finally:
        _this_thread.call = outer
    if call.describe:
        if outer:  # It only passed the call on, so its planning was for this one.
            call.planning_seconds += outer.planning_seconds
            outer.planning_seconds = 0.0
        work = call.describe()
        for listener in tuple(listeners):
            listener(work, call)
    if outer:
        outer.start = perf_counter()
    return result


def current_call() -> RecordedCall | None:
    return _this_thread.call


def planning_starts() -> None:
    if (call := _this_thread.call) and not call.planning_since:
        call.planning_since = perf_counter()


def planning_ends() -> None:
    """It may end again, if the call makes another entry."""
    if (call := _this_thread.call) and call.planning_since:
        spent = perf_counter() - call.planning_since
        call.planning_seconds += spent
        call.planning_since += spent
        call.start += spent


def running(describe: Callable[[], "Work"], runs: int = 1) -> None:
    """The first to run stands for the call, and is described once the stopwatch has stopped."""
    if (call := _this_thread.call) and not call.describe:
        call.describe, call.runs = describe, runs


if hasattr(os, "register_at_fork"):
    # Nobody would read the child's copy of a report, and its lock may be held.
    os.register_at_fork(after_in_child=listeners.clear)
