"""The `bench` stage: each case beside the peers, and then the model's best candidates for it."""

import importlib
import multiprocessing
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from math import inf
from typing import Any, NamedTuple

from einsmith.bench.harness import QUICK, Harness, peers_needed, set_beside_floor
from einsmith.bench.peers import GPU_PEERS, OURS, Setting, is_installed
from einsmith.bench.problems import demands_of
from einsmith.bench.processes import PeerFailure, PeerProcess
from einsmith.bench.suites import suite
from einsmith.bench.summary import summarise
from einsmith.frontends.cases import Case
from einsmith.frontends.presets import (
    LAYOUTS,
    AnyProblem,
    Layer,
    in_variant,
    problem_in,
)
from einsmith.frontends.problem import parse_sizes
from einsmith.runtime.floor import Floor
from einsmith.units import format_seconds
from runner.archive import Record
from runner.candidates import build_ahead, describe_card
from runner.machine import source_digest
from runner.stage import ROOT, Stage, core_count

_CANDIDATES = {False: 6, True: 2}  # on a card, and on the emulator
_WORKERS = {False: "runner.worker", True: "emulator.worker"}
_EMULATED_SIDE = 16  # of the product that measures the floor
_MOST_FAILURES = 2  # after which a suite's other cases wait until last, since a hang takes long
_GOLDEN_RATIO = 0.6180339887


class Job(NamedTuple):
    suite: str
    setting: Setting
    case: Case

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.case.name}"


def _suites(is_emulated: bool) -> dict[str, tuple[Setting, list[Case]]]:
    def on(dtype: str, precision: str | None = None) -> Setting:
        return Setting(dtype, 1, on_gpu=True, precision=precision)

    def case(name: str, text: str, sizes: str) -> Case:
        return Case(name, problem_in(text, parse_sizes(sizes)))

    if is_emulated:
        products = [case(f"k{k}", "ik,kj->ij", f"i=40 j=48 k={k}") for k in (24, 72)]
        layer = case("layer", "conv", "c=4 m=8 h=9 r=3 pad=1")
        program = case("program", "y[i,j] = relu(sum(a[i,k] * b[k,j]))", "i=20 j=24 k=8")
        return {
            "bfloat16": (on("bfloat16"), products),
            "float32": (on("float32"), [layer, program]),
        }
    tccg, gemms, convs = (suite(name, 0) for name in ("tccg-all", "gemms", "convs"))
    channels_last = [Case(name, in_variant(x, None, "channels-last")) for name, x in convs]
    sizes = " ".join(f"{index}=16" for index in "abcdijkl")
    return {
        "tccg-float64": (on("float64"), tccg),
        "tccg-bfloat16": (on("bfloat16"), tccg),
        "tccg-float32": (on("float32"), tccg),
        "tccg-tf32": (on("float32", "tf32"), tccg),
        "gemms-float64": (on("float64"), gemms),
        "gemms-bfloat16": (on("bfloat16"), gemms),
        "gemms-tf32": (on("float32", "tf32"), gemms),
        "irregular": (on("float64"), suite("irregular", 0)),
        "triples": (on("float64"), [case("triples", str(ROOT / "examples/triples.txt"), sizes)]),
        "convs-bfloat16": (on("bfloat16"), convs),
        "convs-bfloat16-channels-last": (on("bfloat16"), channels_last),
    }


def jobs_for(stage: Stage) -> list[Job]:
    """Any first part of them is an even sample of every suite.

    Those that the archive already has, from the same source, come last.
    """
    earlier, source = stage.archive.earlier, source_digest()
    alike = {x["run"] for x in earlier if x["kind"] == "start" and x["source"] == source}
    done = Counter(x["job"] for x in earlier if x["kind"] == "candidates" and x["run"] in alike)
    placed = [
        (at * _GOLDEN_RATIO % 1, Job(name, setting, case))
        for name, (setting, cases) in _suites(stage.is_emulated).items()
        for at, case in enumerate(cases)
    ]
    placed.sort(key=lambda pair: (done[pair[1].name], pair[0]))
    patterns = stage.cases.split(",")
    jobs = [job for _, job in placed if any(fnmatchcase(job.name, x) for x in patterns)]
    if not jobs:
        raise ValueError(
            f"--cases {stage.cases!r} matches none; the first is {placed[0][1].name!r}"
        )
    return jobs


def _start_builder(is_emulated: bool) -> None:
    os.nice(10)  # What is being timed comes first.
    if is_emulated:
        importlib.import_module("emulator").Emulator()


def _arguments_of(problem: AnyProblem) -> list[Any]:
    """Returns the arguments from which `read_problem` makes the problem again."""
    if isinstance(problem, Layer) and problem.command:
        layout = None if problem.other_layout else LAYOUTS[problem.channels_last]
        return [problem.command.text, {}, problem.asked.value, layout]
    variant = (
        [problem.asked.value, LAYOUTS[problem.channels_last]] if isinstance(problem, Layer) else []
    )
    return [problem.text, dict(problem.sizes), *variant]


class Bench:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._jobs = stage, jobs_for(stage)
        self._count = _CANDIDATES[stage.is_emulated]
        self._processes: dict[str, PeerProcess] = {}
        self._harnesses: dict[Setting, Harness] = {}
        self._floors: dict[Setting, Floor] = {}
        self._rows: dict[str, Record] = {}
        self._failures: dict[str, str] = {}
        self._failures_by_suite = Counter[str]()

    def run(self) -> None:
        stage, first = self._stage, self._jobs[0].setting
        stage.say(f"{len(self._jobs)} case(s)")
        with ExitStack() as stack:
            installed = [name for name, peer in GPU_PEERS.items() if is_installed(peer)]
            module = _WORKERS[stage.is_emulated]
            for name in peers_needed([job.case for job in self._jobs], first, installed):
                self._processes[name] = stack.enter_context(
                    closing(PeerProcess(name, first, module))
                )
            # The other cores compile ahead, in the order in which the kernels will be needed.
            builders = multiprocessing.get_context("spawn").Pool(
                min(max(1, core_count() - 2), 32), _start_builder, [stage.is_emulated]
            )
            stack.enter_context(builders)
            stage.archive.add({"kind": "device", **builders.apply(describe_card)})
            builds = {
                name: builders.apply_async(build_ahead, (case.problem, setting, self._count))
                for name, (_, setting, case) in ((job.name, job) for job in self._jobs)
            }
            waiting = list(self._jobs)
            while waiting:
                job = min(waiting, key=lambda x: self._failures_by_suite[x.suite] >= _MOST_FAILURES)
                waiting.remove(job)
                harness = self._harness_for(job.setting)
                builds[job.name].wait(stage.timeout)
                if self._measure(job, harness):
                    self._time_candidates(job, harness)

    def _harness_for(self, setting: Setting) -> Harness:
        """The settings share their processes, since each takes seconds to start."""
        for process in self._processes.values():
            process.setting = setting
        if setting not in self._harnesses:
            harness = Harness(dict(self._processes), setting, inf, self._stage.timeout)
            self._harnesses[setting] = harness
            name = setting.precision or setting.dtype_name
            try:
                floor, libraries = harness.calibrate(_EMULATED_SIDE * self._stage.is_emulated)
            except PeerFailure as failure:
                self._fail(f"the floor in {name}", str(failure))
                harness.restart()
            else:
                self._floors[setting] = floor
                self._stage.archive.add(
                    {"kind": "floor", "type": name, **floor.facts(), "libraries": libraries}
                )
                self._stage.say(f"{harness.machine}, {name}: {floor.facts()['gflops']:.0f} GFLOP/s")
        return self._harnesses[setting]

    def _fail(self, what: str, why: str) -> None:
        self._failures[what] = why = why.removeprefix("skipped: ")
        self._stage.archive.add({"kind": "failure", "job": what, "error": why})
        self._stage.say(f"FAILED {what}: {why}")

    def _measure(self, job: Job, harness: Harness) -> bool:
        setting, problem = job.setting, job.case.problem
        try:
            row: Record = harness.measure(job.case) | demands_of(problem, setting.dtype)
        except PeerFailure as failure:
            self._fail(job.name, str(failure))
            self._failures_by_suite[job.suite] += 1
            harness.restart()
            return False
        row |= {"name": job.case.name, "over_floor": None}
        if setting in self._floors:
            set_beside_floor([row], self._floors[setting])
        asked = {
            "problem": _arguments_of(problem),
            "dtype": setting.dtype_name,
            "precision": setting.precision,
        }
        self._rows[job.name] = row
        self._stage.archive.add({"kind": "case", "job": job.name, **asked, **row})
        speed = f", {row['speedup']:.2f}x {row['best_peer']}" if row["speedup"] else ""
        verdict = (
            "not checked" if row["correct"] is None else "right" if row["correct"] else "WRONG"
        )
        self._stage.say(f"{job.name}: {format_seconds(row['seconds'])}{speed}, {verdict}")
        if row["correct"] is False:
            self._fail(job.name, "its result differs from PyTorch's")
        return True

    def _trials(self, job: Job, harness: Harness) -> Iterator[Record]:
        """Yields the best candidates with their times. One that fails is the last."""
        harness.ask(OURS, "load", job.case.problem, job.setting.dtype_name)
        for number, facts in enumerate(harness.ask(OURS, "list_candidates", self._count)):
            try:
                yield facts | harness.ask(OURS, "time_candidate", number, QUICK.seconds)
            except PeerFailure as failure:
                harness.restart()
                yield facts | {"error": str(failure)}
                return
        harness.ask(OURS, "unload")

    def _time_candidates(self, job: Job, harness: Harness) -> None:
        trials: list[Record] = []
        try:
            for trial in self._trials(job, harness):
                trials.append(trial)
                if not trial.get("correct"):
                    why = trial.get("error", "its result differs from the chosen one's")
                    self._fail(f"{job.name} on {trial['candidate']}", why)
        except PeerFailure as failure:
            self._fail(f"the candidates of {job.name}", str(failure))
            harness.restart()
        finally:
            if trials:
                self._stage.archive.add({"kind": "candidates", "job": job.name, "trials": trials})
        self._failures_by_suite[job.suite] += any("error" in trial for trial in trials)
        times = ", ".join(format_seconds(x["seconds"]) for x in trials if "seconds" in x)
        self._stage.say(f"{job.name}: candidates in the model's order: {times}")

    def summary(self) -> Record:
        suites, say = {}, self._stage.say
        for name in dict.fromkeys(job.suite for job in self._jobs):
            jobs = [job.name for job in self._jobs if job.suite == name]
            rows = [self._rows[job] for job in jobs if job in self._rows]
            suites[name] = summarise(rows, list(dict.fromkeys(x for r in rows for x in r["peers"])))
            speed = f", {x:.2f}x the best peer" if (x := suites[name]["speedup"]) else ""
            say(f"{name}: {len(rows)} of {len(jobs)} case(s){speed}")
        for what, why in self._failures.items():
            say(f"FAILED {what}: {why}")
        left = [x.name for x in self._jobs if x.name not in self._rows | self._failures]
        if left:
            say(f"{len(left)} case(s) were not reached; another `bench` starts with them")
        passed = bool(self._rows) and not self._failures
        return {"passed": passed, "suites": suites, "failures": self._failures, "not_run": left}
