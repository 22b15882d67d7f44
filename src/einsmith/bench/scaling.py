"""Times our own kernels on 1, 2, 4, ... threads."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from math import inf
from statistics import geometric_mean
from time import monotonic

from einsmith.bench.harness import QUICK, THOROUGH, Effort
from einsmith.bench.peers import OURS, PEERS, Setting
from einsmith.bench.processes import PeerFailure, PeerProcess
from einsmith.frontends.cases import Case
from einsmith.reports.facts import Facts


def thread_counts(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def measure_scaling(
    cases: Sequence[Case],
    setting: Setting,
    quick: float,
    track: Callable[[Sequence[Case]], Iterable[Case]] = iter,
) -> Facts:
    """No case starts after `quick` seconds, unless that is 0. `track` sees each as it starts."""
    counts, deadline = thread_counts(setting.threads), monotonic() + (quick or inf)
    rows: list[Facts] = []
    with ExitStack() as stack:
        ours = [PeerProcess(OURS, setting._replace(threads=count)) for count in counts]
        checkers = [PeerProcess(name, setting) for name in ("numpy", "torch")]
        for process in (*ours, *checkers):
            stack.enter_context(closing(process))
        machine = ours[0].ask("machine")
        for case in track(cases):
            if rows and monotonic() > deadline:
                break
            row = {"name": case.name, "subscripts": case.problem.text, "sizes": case.problem.sizes}
            try:
                seconds = _best_seconds(case, ours, QUICK if quick else THOROUGH)
                checker = next(
                    x for x in checkers if PEERS[x.name].applies_to(case.problem, setting)
                )
                correct = checker.ask("check", case.problem, 1)
                rows.append(row | {"seconds": seconds, "correct": correct})
            except PeerFailure as failure:
                rows.append(row | {"error": str(failure)})
    timed = [row["seconds"] for row in rows if "error" not in row]
    speedups = zip(*([own[0] / x for x in own] for own in timed), strict=True)
    return {
        "machine": machine,
        "threads": counts,
        "dtype": setting.dtype_name,
        "cases": rows,
        "left_out": [case.name for case in cases[len(rows) :]],
        "speedups": list(map(geometric_mean, speedups)),
    }


def _best_seconds(case: Case, processes: Sequence[PeerProcess], effort: Effort) -> list[float]:
    """The processes take turns, and only one at a time holds the arrays."""

    def turn(process: PeerProcess) -> float:
        process.ask("load", case.problem, process.setting.dtype_name)
        process.ask("route")
        seconds: float = process.ask("time", effort.seconds)["seconds"]
        process.ask("unload")
        return seconds

    rounds = [list(map(turn, processes)) for _ in range(effort.rounds)]
    return [min(times) for times in zip(*rounds, strict=True)]
