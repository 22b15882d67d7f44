"""A pytest plugin that takes tests from a queue, which several processes share through a folder.

It reports in a file of events. Files pass through any program that wraps the process.
"""

import faulthandler
import hashlib
import json
import os
from pathlib import Path
from time import sleep, time
from typing import Any, NamedTuple

import pytest

from runner.findings import first_error


class Orders(NamedTuple):
    runner: int  # its process's id
    claims: str  # a folder with a file for each test that some process has taken
    events: str
    log: str  # where this process's output goes
    timeout: float
    last_further_seed: float  # the Unix time after which none starts
    settling_seconds: float  # A sanitizer prints from another process, and so a little late.


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--orders", help="from the runner, as JSON")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Queue(Orders(*json.loads(config.getoption("orders")))))


def further_seed(item: pytest.Item) -> int:
    """Returns 0 for a test that must always run."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return int(parameters.get("seed", 0)) if item.get_closest_marker("slow") else 0


class Queue:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._reports: list[pytest.TestReport] = []

    def _tell(self, event: str, **facts: Any) -> None:
        facts |= {"event": event, "time": time(), "log": os.path.getsize(self._orders.log)}
        with open(self._orders.events, "a") as events:
            events.write(json.dumps(facts) + "\n")

    def _claim(self, test: str) -> bool:
        try:
            Path(self._orders.claims, hashlib.sha256(test.encode()).hexdigest()).touch(
                exist_ok=False
            )
        except FileExistsError:
            return False
        return True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self._claim(report.nodeid):
            self._tell("started", test=report.nodeid)
            self._tell("ended", outcome="failed", details=report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = sorted(session.items, key=further_seed)
        self._tell("collected", is_required={x.nodeid: not further_seed(x) for x in items})
        for item in items:
            if further_seed(item) and time() > self._orders.last_further_seed:
                break
            if not os.path.exists(f"/proc/{self._orders.runner}"):  # It was killed.
                break
            if self._claim(item.nodeid):
                self._run(item)
                # A fault spoils the context, and a sanitizer falls silent after some errors.
                if session.shouldstop or first_error(
                    Path(self._orders.log).read_text(errors="replace")
                ):
                    return True
        self._tell("finished")
        return True

    def _run(self, item: pytest.Item) -> None:
        self._reports.clear()
        self._tell("started", test=item.nodeid)
        # The watchdog is a thread in C, so it also ends a call that never returns from the driver.
        faulthandler.dump_traceback_later(self._orders.timeout, exit=True, file=2)
        # The next test is not known yet. The session in its place keeps the session's fixtures.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.session)
        faulthandler.cancel_dump_traceback_later()
        sleep(self._orders.settling_seconds)
        outcomes = {report.outcome for report in self._reports}
        outcome = next(x for x in ("failed", "skipped", "passed") if x in outcomes)
        self._tell("ended", outcome=outcome, details="".join(x.longreprtext for x in self._reports))
