"""The `check` stage: the GPU's tests, plainly and under each sanitizer, all side by side."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import sleep, time

from runner.archive import Record
from runner.findings import first_error, source_lines
from runner.plugin import Orders
from runner.stage import ROOT, Stage, core_count, uninterrupted

_TOOLS = {"memcheck": ["--padding", "64"], "racecheck": [], "synccheck": []}
_SANITIZER_OPTIONS = [
    *("--launch-timeout", "0"),  # Python takes long to reach the GPU.
    *("--report-api-errors", "no"),  # Libraries probe the driver with calls that may fail.
    *("--target-processes", "application-only", "--require-cuda-init", "no"),
    *("--strip-paths", "no", "--show-backtrace", "device", "--print-limit", "10"),
]
_TESTS = ROOT / "tests/gpu"
_SANITIZED_TESTS = [
    str(_TESTS / f"test_{x}.py") for x in ("array_ends", "candidates", "fused", "cascade_kernel")
]
_PYTEST_OPTIONS = [
    *("-p", "runner.plugin", "-p", "no:cacheprovider", "-m", "slow or not slow"),
    *("-q", "--no-summary", "--tb=short", "--continue-on-collection-errors"),
    "--capture=sys",  # A sanitizer's report must reach the log, even if it ends the process.
]
_POLL_SECONDS = 0.2
_KILL_SECONDS = 5  # after the timeout, for a process that its own watchdog could not end
_MOST_CHARACTERS = 20_000  # of one test's output
_GOOD = ("passed", "skipped")


@dataclass
class Lane:
    """One pass over some tests, which its processes share out."""

    name: str
    tests: Sequence[str]
    processes: int
    wrapper: Sequence[str] = ()
    is_required: dict[str, bool] = field(default_factory=dict)  # for each test that was collected
    outcomes: dict[str, str] = field(default_factory=dict)

    def summary(self) -> Record:
        """Further seeds run only as long as there is time, so they are never missed."""
        ended = {test: x for test, x in self.outcomes.items() if x != "interrupted"}
        required = [test for test, is_required in self.is_required.items() if is_required]
        has_started = bool(self.is_required or ended)
        return {
            "counts": Counter(self.outcomes.values()),
            "failures": {test: x for test, x in ended.items() if x not in _GOOD},
            "not_run": [x for x in required if x not in ended] if has_started else list(self.tests),
        }


class Process:
    """One pytest, in a process group of its own."""

    def __init__(self, lane: Lane, stage: Stage) -> None:
        self.lane, self._timeout = lane, stage.timeout
        folder = Path(tempfile.mkdtemp(dir=stage.scratch))
        self._events, self._log = folder / "events", folder / "log"
        self._events_read = self._log_read = 0
        self._running: Record | None = None  # the event that started the present test
        self._last_test = ""
        self._has_collected = self.has_taken_a_test = self.has_finished = False

        (claims := stage.scratch / f"claims-{lane.name}").mkdir(exist_ok=True)
        last_seed = stage.started + stage.seconds - min(30, stage.seconds / 4)
        paths = str(claims), str(self._events), str(self._log)
        orders = Orders(os.getpid(), *paths, stage.timeout, last_seed, 0.1 if lane.wrapper else 0)
        own = [f"--orders={json.dumps(orders)}", f"--basetemp={folder / 'tests'}"]
        mode = {"EINSMITH_TEST_GPU": "unpooled"} if lane.wrapper and not stage.is_emulated else {}
        self._events.touch()
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [
                    *lane.wrapper,
                    sys.executable,
                    "-m",
                    "pytest",
                    *_PYTEST_OPTIONS,
                    *own,
                    *lane.tests,
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | mode,
                cwd=ROOT,
                process_group=0,
            )

    def has_ended(self) -> bool:
        is_stuck = self._running and time() > self._running["time"] + self._timeout + _KILL_SECONDS
        return bool(is_stuck) or self._process.poll() is not None

    def results(self) -> Iterator[Record]:
        """Yields those that are new."""
        lines = self._events.read_bytes()[self._events_read :].split(b"\n")[:-1]
        for line in lines:
            self._events_read += len(line) + 1
            event = json.loads(line)
            if event["event"] == "collected":
                self._has_collected, self.lane.is_required = True, event["is_required"]
            elif event["event"] == "started":
                self._running, self.has_taken_a_test = event, True
            elif event["event"] == "ended":
                yield self._result(event["outcome"], event["details"], event["time"], event["log"])
            else:
                self.has_finished = True

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def last_results(self, is_interrupted: bool) -> Iterator[Record]:
        """Accounts for the test that a killed process was in, or for a fault outside any test."""
        yield from self.results()
        outcome = "interrupted" if is_interrupted else "crashed"
        if self._running and time() >= self._running["time"] + self._timeout:
            outcome = "timed out"
        has_failed_to_start = not (self._has_collected or is_interrupted)
        if self._running or has_failed_to_start or first_error(self._output(None)):
            yield self._result(outcome, f"exit status {self._process.poll()}", time(), None)

    def _output(self, end: int | None) -> str:
        return self._log.read_bytes()[self._log_read : end].decode(errors="replace")

    def _result(self, outcome: str, details: str, ended: float, log_end: int | None) -> Record:
        between = f"after {self._last_test}" if self._last_test else "start-up"
        started = self._running or {"test": between, "time": ended}
        output, self._log_read = self._output(log_end), log_end or self._log_read
        self._running, self._last_test = None, started["test"]
        error = first_error(output)
        if error and outcome != "timed out":
            outcome = "sanitizer error"
        self.lane.outcomes[started["test"]] = outcome
        result = {"kind": "test", "lane": self.lane.name, "test": started["test"]}
        result |= {"outcome": outcome, "seconds": round(ended - started["time"], 2)}
        if outcome != "passed":
            result["details"] = details[-_MOST_CHARACTERS:]
        if outcome not in _GOOD:
            result |= {"error": error, "lines": source_lines(output)}
            result["output"] = output[:_MOST_CHARACTERS]
        return result


class Check:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._saved = stage, set[str]()
        self._processes: list[Process] = []
        self._lacks_sanitizer = bool(stage.sanitizer) and not shutil.which(stage.sanitizer)
        tools = _TOOLS if stage.sanitizer and not self._lacks_sanitizer else {}
        each = 2 if core_count() >= 12 else 1
        plain = min(8, max(1, core_count() - each * len(tools)))
        self._lanes = [Lane("tests", stage.tests or [str(_TESTS)], plain)]
        for tool, own in tools.items():
            wrapper = [stage.sanitizer, "--tool", tool, *own, *_SANITIZER_OPTIONS]
            self._lanes.append(Lane(tool, stage.tests or _SANITIZED_TESTS, each, wrapper))

    def run(self) -> None:
        os.environ["EINSMITH_CUDA_SOURCES"] = str(self._stage.scratch / "sources")
        try:
            for lane in self._lanes:
                self._stage.say(f"{lane.name}: starting {lane.processes} process(es)")
                self._processes += (Process(lane, self._stage) for _ in range(lane.processes))
            while self._processes:
                sleep(_POLL_SECONDS)
                for process in list(self._processes):
                    self._attend(process)
        finally:
            del os.environ["EINSMITH_CUDA_SOURCES"]
            for process in self._processes:
                process.kill()
            for process in self._processes:
                self._report(process.last_results(is_interrupted=True))

    def _attend(self, process: Process) -> None:
        with uninterrupted():
            self._report(process.results())
            if process.has_ended():
                process.kill()
                self._processes.remove(process)
                self._report(process.last_results(is_interrupted=False))
                if process.has_taken_a_test and not process.has_finished:
                    self._processes.append(Process(process.lane, self._stage))

    def _report(self, results: Iterator[Record]) -> None:
        records = list(results)
        sources = {line["file"] for x in records for line in x.get("lines", ())} - self._saved
        self._saved |= sources
        kept = [{"kind": "source", "file": x, "text": Path(x).read_text()} for x in sorted(sources)]
        if records:
            self._stage.archive.add(*records, *kept)
        for record in records:
            self._stage.say(f"{record['lane']}: {record['outcome']}: {record['test']}")
            if record["outcome"] not in (*_GOOD, "interrupted"):
                print(_explanation(record), flush=True)

    def summary(self) -> Record:
        lanes = {lane.name: lane.summary() for lane in self._lanes}
        for name, lane in lanes.items():
            for test, outcome in lane["failures"].items():
                self._stage.say(f"{name}: {outcome}: {test}")
        for name, lane in lanes.items():
            counts = [f"{count} {outcome}" for outcome, count in lane["counts"].items()]
            counts += [f"{len(lane['not_run'])} not run for lack of time"] * bool(lane["not_run"])
            self._stage.say(f"{name}: {', '.join(counts)}")
        if self._lacks_sanitizer:
            self._stage.say(f"{self._stage.sanitizer} is missing: it is in the CUDA toolkit")
        is_clean = not any(lane["failures"] or lane["not_run"] for lane in lanes.values())
        passed = is_clean and not self._lacks_sanitizer
        return {"passed": passed, "lanes": lanes, "lacks_sanitizer": self._lacks_sanitizer}


def _explanation(record: Record) -> str:
    is_python = record["outcome"] == "failed"
    lines = record["details" if is_python else "output"].strip().splitlines()
    lines = [record["error"]] if record["error"] else lines[-12:] if is_python else lines[:12]
    for x in record["lines"]:
        place = x["origin"] or f"{Path(x['file']).name}:{x['line']}"
        lines.append(f"at {place}: {x['text']}")
    return "\n".join(f"          {line}" for line in lines)
