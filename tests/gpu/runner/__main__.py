"""Checks and times the CUDA target on this machine's GPU, and writes one archive as it goes."""

import argparse
import os
import signal
import sys
import tempfile
import traceback
from datetime import UTC, datetime
from pathlib import Path
from time import time

from runner.archive import Archive
from runner.bench import Bench
from runner.check import Check
from runner.emulation import emulator_environment
from runner.machine import machine_facts
from runner.stage import STOPPING_SIGNALS, OutOfTime, Stage, time_limit

_STAGES: dict[str, type[Check | Bench]] = {"check": Check, "bench": Bench}
_TIMEOUTS = {"check": 120, "bench": 45}


def _seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise ValueError(text)
    return float(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./test-gpu", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("stage", nargs="?", choices=_STAGES, help="by default, both in turn")
    add("--output", type=Path, default=Path("gpu-report.jsonl.gz"), help="the archive to add to")
    add("--seconds", type=_seconds, default=515, help="for each stage; 515 by default")
    add("--timeout", type=_seconds, help="for one test (120 s), or one step of a benchmark (45 s)")
    add("--tests", action="append", default=[], help="a file or a test to check, in place of all")
    add("--cases", default="*", help="the cases to time, as in 'gemms-*,tccg-tf32/tccg31'")
    add("--sanitizer", help="the path of compute-sanitizer")
    add("--emulate", action="store_true", help="rehearse on the emulator, with tiny benchmarks")
    return parser.parse_args()


def _run(name: str, stage: Stage, facts: dict[str, object]) -> bool:
    stage.archive.run = f"{name} {datetime.now(UTC).isoformat(timespec='milliseconds')}"
    work = _STAGES[name](stage)
    stage.archive.add({"kind": "start", "stage": name, "emulated": stage.is_emulated, **facts})
    ending = "finished"
    try:
        with time_limit(stage):
            work.run()
    except OutOfTime:
        ending = "out of time"
    except KeyboardInterrupt:
        ending = "interrupted"
    except Exception:  # Whoever has the card can send back only the archive.
        stage.say(ending := traceback.format_exc())
    summary = work.summary()
    passed = summary["passed"] = summary["passed"] and ending in ("finished", "out of time")
    seconds = round(time() - stage.started, 1)
    stage.archive.add({"kind": "end", "ending": ending, "seconds": seconds, **summary})
    stage.say(f"{name} {'passed' if passed else 'FAILED'}; the report is {stage.archive.path}")
    if ending == "interrupted":
        sys.exit(130)
    return bool(passed)


def main() -> bool:
    given, started = _arguments(), float(os.environ.get("EINSMITH_TEST_STARTED", time()))
    for number in STOPPING_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    facts, archive = machine_facts(), Archive(given.output)
    sanitizer = given.sanitizer or ("" if given.emulate else "compute-sanitizer")
    tests = [os.path.abspath(test) for test in given.tests]
    passed = True
    with tempfile.TemporaryDirectory(prefix="einsmith-", ignore_cleanup_errors=True) as scratch:
        os.environ.pop("EINSMITH_TEST_GPU", None)
        os.environ |= emulator_environment() if given.emulate else {}
        os.environ["TMPDIR"] = scratch
        for cache in ("EINSMITH_CACHE_DIR", "CUPY_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ.setdefault(cache, os.path.join(scratch, cache.lower()))
        for name in [given.stage] if given.stage else _STAGES:
            stage = Stage(
                archive,
                Path(scratch),
                started,
                given.seconds,
                given.timeout or _TIMEOUTS[name],
                given.emulate,
                tests,
                sanitizer,
                given.cases,
            )
            passed &= _run(name, stage, facts)
            started = time()
    return passed


if __name__ == "__main__":
    try:
        sys.exit(not main())
    except (OSError, ValueError) as error:
        sys.exit(f"test-gpu: {error}")
