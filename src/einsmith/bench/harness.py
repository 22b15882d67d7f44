"""Times problems on every peer in turn, checks our result, and sets each time beside the floor."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from math import inf, prod
from time import monotonic
from typing import Any, NamedTuple

from einsmith.bench import recorded
from einsmith.bench.peers import OURS, Setting
from einsmith.bench.problems import demands_of
from einsmith.bench.processes import PeerFailure, PeerProcess
from einsmith.bench.summary import summarise
from einsmith.frontends.cases import Case
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import name_of
from einsmith.reports.facts import Facts
from einsmith.runtime.floor import PRODUCT_SIDE, Floor, product_type, square_product

_HOPELESS = 10  # A peer this many times slower than the best other is not waited for.
_CALIBRATION_SIDE = {False: PRODUCT_SIDE, True: 6144}  # The key says whether it is a GPU.
_UNCALIBRATED = ("c", "numpy-plain", "onnxruntime", "ncnn")
QUICK_SECONDS = 160
_PLAIN_LOOP_SECONDS = 7e-10  # An iteration of NumPy's plain loop takes about this long at best.


class Effort(NamedTuple):
    rounds: int  # Peers take turns, so that a slow spell of the machine does not fall on one.
    seconds: float  # Each turn makes calls for this long.


THOROUGH, QUICK = Effort(3, 0.08), Effort(2, 0.03)


class Harness:
    """Drives the peers. `quick` limits the whole run unless it is 0, and `timeout` each request."""

    def __init__(
        self,
        processes: dict[str, PeerProcess],
        setting: Setting,
        quick: float,
        timeout: float = inf,
    ) -> None:
        self._processes, self._setting, self._timeout = processes, setting, timeout
        self._uses_records = False
        self._effort = QUICK if quick else THOROUGH
        self._allowed = quick or inf
        self.deadline = monotonic() + self._allowed
        self._awaited = {OURS, setting.reference}  # No deadline cuts their calibration short.
        self.machine = ""

    def ask(self, name: str, method: str, *arguments: Any, limit: float = inf) -> Any:
        limit = min(limit, self._timeout)
        if name not in self._awaited:
            limit = min(limit, max(self.deadline - monotonic(), 0.1))
        return self._processes[name].ask(
            method, *arguments, timeout=None if limit == inf else limit
        )

    def calibrate(self, side: int = 0) -> tuple[Floor, Facts]:
        """Measures the roofline, and each peer's speed on a plain matrix product.

        A peer far below the best is probably set up badly. However long this takes on a busy
        machine, half of the time allowed is left for the cases.
        """
        threads, on_gpu = self._setting.threads, self._setting.on_gpu
        dtype = self._setting.dtype if on_gpu else product_type(self._setting.dtype)
        product, flops = square_product(side or _CALIBRATION_SIDE[on_gpu], dtype)
        peers: Facts = {}
        for name in list(self._processes):
            try:
                peers[name] = {"library": self.ask(name, "describe")}
                if name not in _UNCALIBRATED:
                    self.ask(name, "load", product, name_of(dtype))
                if name == OURS:
                    self.ask(OURS, "route")
            except PeerFailure as failure:
                if name in self._awaited:
                    raise
                peers[name] = {"library": f"left out: {failure}"}
                self._processes.pop(name).close()
        loaded = [name for name in self._processes if name not in _UNCALIBRATED]
        for name in loaded * self._effort.rounds:
            if self._processes[name].is_running:  # A new process would have no product to time.
                with suppress(PeerFailure):
                    rate = flops / self.ask(name, "time", 0.2)["any_layout_seconds"]
                    peers[name]["gflops"] = max(rate / 1e9, peers[name].get("gflops", 0))
        peak = max(peer.get("gflops", 0) for peer in peers.values()) * 1e9
        self.machine = self.ask(OURS, "machine")
        if "cutensor" not in self._processes and recorded.applies_to(self.machine):
            self._uses_records = True
            peers[recorded.NAME] = {"library": recorded.DESCRIPTION}
        floor = Floor(peak, self.ask(OURS, "copy_bandwidth", threads))
        self._awaited.clear()
        self.deadline = max(self.deadline, monotonic() + self._allowed / 2)
        return floor, peers

    def build(self, cases: Sequence[Case]) -> None:
        """Builds all the cases' GPU kernels. A case that cannot be built says so in its turn."""
        with suppress(PeerFailure):
            self.ask(OURS, "build", [case.problem for case in cases])

    def measure(self, case: Case) -> Facts:
        problem, setting, turn = case.problem, self._setting, self._effort.seconds
        times: dict[str, Facts] = {}
        skipped: dict[str, str] = {}

        def best_peer() -> float:
            return min((x["seconds"] for name, x in times.items() if name != OURS), default=inf)

        self.ask(OURS, "load", problem, setting.dtype_name)
        route = self.ask(OURS, "route")
        names = [x for x in self._processes if setting.peers[x].applies_to(problem, setting)]
        plain_seconds = prod(problem.sizes.values()) * _PLAIN_LOOP_SECONDS
        for name in names:
            patience = _HOPELESS * best_peer()
            if name == "numpy-plain" and plain_seconds > patience:
                skipped[name] = f"skipped: it would take over {_HOPELESS} times as long"
                continue
            try:
                if name != OURS:
                    self.ask(name, "load", problem, setting.dtype_name)
                times[name] = self.ask(name, "time", turn, limit=patience + 3)
            except PeerFailure as failure:
                if name == OURS:
                    raise
                skipped[name] = str(failure)

        has_out = isinstance(problem, Problem)
        into_out = self.ask(OURS, "time_into_out", turn) if has_out else inf
        rounds = 2 if times[OURS]["seconds"] > 1 else self._effort.rounds
        for _ in range(1, rounds):
            for name, best in times.items():
                if name == OURS or best["any_layout_seconds"] < 3 * best_peer():
                    again = self.ask(name, "time", turn)
                    times[name] = {key: min(best[key], again[key]) for key in best}
            if into_out < 1:
                into_out = min(into_out, self.ask(OURS, "time_into_out", turn))
        compiled = setting.on_gpu and has_out and self.ask(OURS, "time_compiled", turn)
        for name in names:
            if self._processes[name].is_running:
                self.ask(name, "unload")
        # The check runs in a peer's process, so that no array has to leave it.
        checker = next((name for name in ("numpy", "torch", "c") if name in times), None)
        correct = checker and self.ask(checker, "check", problem, rounds)

        if self._uses_records and (seconds := recorded.recorded_seconds(case, setting)):
            times[recorded.NAME] = {"seconds": seconds, "any_layout_seconds": seconds}
        ours, host = times[OURS]["seconds"], times.pop(OURS).get("host_seconds")
        into_out = into_out if has_out else ours
        any_layout = min((x["any_layout_seconds"] for x in times.values()), default=None)
        return {
            "route": route,
            "correct": correct,
            "seconds": ours,
            "into_out_seconds": into_out,
            **({"compiled_seconds": compiled, "host_seconds": host} if compiled else {}),
            "best_peer": min(times, key=lambda name: times[name]["seconds"], default=None),
            "speedup": best_peer() / ours if times else None,
            "speedup_any_layout": any_layout and any_layout / ours,
            "peers": times,
            "skipped": skipped,
        }

    def restart(self) -> None:
        """Ends the peers' processes, since every call after a kernel's fault would fail too."""
        for process in self._processes.values():
            process.close()


def peers_needed(cases: Sequence[Case], setting: Setting, wanted: Sequence[str]) -> list[str]:
    def has_work(name: str) -> bool:
        """BLAS is wanted for the calibration, whatever the cases."""
        return name == "blas" or any(setting.peers[name].applies_to(x, setting) for _, x in cases)

    needed = {setting.reference, *filter(has_work, (OURS, *wanted))}
    return [name for name in setting.peers if name in needed]


def run_benchmark(
    cases: Sequence[Case],
    setting: Setting,
    peers: Sequence[str],
    quick: float,
    track: Callable[[Sequence[Case]], Iterable[Case]] = iter,
) -> Facts:
    """Runs the cases. `quick` is a limit in seconds, or 0. `track` sees each case as it starts."""
    with ExitStack() as stack:
        names = peers_needed(cases, setting, peers)
        processes = {x: stack.enter_context(closing(PeerProcess(x, setting))) for x in names}
        harness = Harness(processes, setting, quick)
        floor, libraries = harness.calibrate()
        demands = {id(case): demands_of(case.problem, setting.dtype) for case in cases}
        floors = {key: floor.seconds(x["flops"], x["bytes"]) for key, x in demands.items()}
        chosen = _affordable(cases, floors, harness.deadline - monotonic()) if quick else cases
        if setting.on_gpu:
            harness.build(chosen)
        measured: dict[int, Facts] = {}
        for case in track(chosen):
            try:
                if monotonic() < harness.deadline:
                    measured[id(case)] = harness.measure(case)
            except PeerFailure as failure:
                if monotonic() < harness.deadline:
                    measured[id(case)] = {"error": str(failure)}
                if setting.on_gpu:
                    harness.restart()
    rows = [
        {"name": case.name, "subscripts": case.problem.text, "sizes": case.problem.sizes}
        | demands[id(case)]
        | measured[id(case)]
        for case in cases
        if id(case) in measured
    ]
    timed = [row for row in rows if "error" not in row]
    floor = set_beside_floor(timed, floor)
    return {
        "machine": harness.machine,
        "threads": setting.threads,
        "dtype": setting.dtype_name,
        **({"target": "cuda", "precision": setting.precision} if setting.on_gpu else {}),
        "floor": floor.facts(),
        "libraries": libraries,
        "cases": rows,
        "left_out": [case.name for case in cases if id(case) not in measured],
        "summary": summarise(timed, list(libraries)),
    }


def set_beside_floor(rows: Sequence[Facts], floor: Floor) -> Floor:
    """Raises the peak to our best rate on any case, since a slow spell may have set it too low."""
    rates = (row["flops"] / min(row["seconds"], row["into_out_seconds"]) for row in rows)
    floor = floor._replace(flops_per_second=max([floor.flops_per_second, *rates]))
    for row in rows:
        row["floor_seconds"] = seconds = floor.seconds(row["flops"], row["bytes"])
        row["over_floor"] = row["into_out_seconds"] / seconds if seconds else None
    return floor


def _affordable(cases: Sequence[Case], floors: dict[int, float], seconds: float) -> Sequence[Case]:
    """Returns an even sample that should fit the time.

    The peers and the check take about 100 times a case's floor.
    """
    cost = {key: 0.5 + 100 * floor for key, floor in floors.items()}
    small = [case for case in cases if cost[id(case)] < seconds / min(len(cases), 8)]
    every = 1 + int(sum(cost[id(case)] for case in small) / max(seconds, 1))
    return small[::every]
