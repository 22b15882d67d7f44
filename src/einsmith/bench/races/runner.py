"""Times calls that sizes alone do not describe, such as those on one array twice, beside peers.

A suite's module has `PEERS`, with the package that each needs, and `races(seed)`. Each peer runs in
a process of its own: `python -m einsmith.bench.races.runner PEER`.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from importlib import import_module
from importlib.util import find_spec
from math import inf
from statistics import geometric_mean
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from einsmith.bench.peers import OURS, Setting
from einsmith.bench.processes import PeerProcess
from einsmith.bench.worker import serve
from einsmith.ir.dtypes import Array
from einsmith.reports.explanation.schedules import machine_text
from einsmith.reports.facts import Facts
from einsmith.targets.cpu.machine import this_machine

RACES = ("symmetric", "dmrg", "filters", "bfloat16", "int8", "booleans", "tropical")

_MODULE = "einsmith.bench.races.runner"
_ROUNDS, _TURN_SECONDS = 3, 0.02
_HOPELESS = 2  # A peer that takes so many times as long as another runs only one round.


class Race(Protocol):
    @property
    def name(self) -> str: ...

    def call_for(self, peer: str) -> Callable[[], Any]: ...

    def arrays_in(self, peer: str, result: Any) -> Iterable[Array]:
        """Returns a result's parts, in the same order for every peer."""


def races_of(suite: str, seed: int) -> list[Race]:
    return list(import_module(f"einsmith.bench.races.{suite}").races(seed))


def peers_of(suite: str) -> dict[str, bool]:
    """Says whether each is installed."""
    packages = import_module(f"einsmith.bench.races.{suite}").PEERS
    return {name: find_spec(package) is not None for name, package in packages.items()}


def run_races(
    races: Sequence[Race],
    peers: Sequence[str],
    threads: int,
    track: Callable[[Sequence[Any]], Iterable[Race]] = iter,
) -> Facts:
    setting = Setting("float64", threads)
    with ExitStack() as stack:
        names = [OURS, *peers]
        every = [stack.enter_context(closing(PeerProcess(x, setting, _MODULE))) for x in names]
        rows = [_raced(race, every) for race in track(races)]
    worst = min(rows, key=lambda row: row["speedup"])
    summary = {
        "speedup": geometric_mean(row["speedup"] for row in rows),
        "worst": {"name": worst["name"], "speedup": worst["speedup"]},
        "speedup_by_peer": {
            x: geometric_mean(row["peers"][x] / row["seconds"] for row in rows) for x in peers
        },
    }
    machine = machine_text(this_machine())
    return {"machine": machine, "threads": threads, "cases": rows, "summary": summary}


def _raced(race: Race, processes: Sequence[PeerProcess]) -> Facts:
    """The values are small integers, so every peer's checksum must be exactly ours."""
    checksums = {x.ask("load", race) for x in processes}
    times = {x.name: inf for x in processes}
    for _ in range(_ROUNDS):
        best = min(seconds for name, seconds in times.items() if name != OURS)
        for x in processes:
            if x.name == OURS or times[x.name] <= _HOPELESS * best:
                times[x.name] = min(times[x.name], x.ask("time"))
    ours = times.pop(OURS)
    row = {"name": race.name, "seconds": ours, "peers": times, "correct": len(checksums) == 1}
    return row | {"speedup": min(times.values()) / ours}


def small_integers(rng: np.random.Generator, shape: Sequence[int], dtype: str) -> Array:
    """Sums of their products are exact."""
    real, imaginary = 2 * rng.integers(0, 2, (2, *shape), np.int8) - 1
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


class _Runner:
    def __init__(self, peer: str, setting: Setting) -> None:
        self._peer = peer

    def load(self, race: Race) -> complex:
        """Returns a checksum of the result, in which every element and its place count."""
        self._call, checksum = race.call_for(self._peer), 0j
        for part in race.arrays_in(self._peer, self._call()):
            flat = np.ravel(part)
            whole = len(flat) // 1021 * 1021
            folded = flat[:whole].reshape(-1, 1021).sum(0, complex)
            folded[: len(flat) - whole] += flat[whole:]
            checksum += complex((folded * np.arange(1, 1022)).sum())
        return checksum

    def time(self) -> float:
        best, deadline = inf, perf_counter() + _TURN_SECONDS
        while (start := perf_counter()) < deadline or best == inf:
            result = self._call()
            best = min(best, perf_counter() - start)
            del result
        return best


if __name__ == "__main__":
    serve(_Runner)
