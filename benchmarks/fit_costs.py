"""Fits the CPU's cost model to this machine, and prints a record for targets/cpu/costs.py.

    python benchmarks/fit_costs.py --notes notes.json

It times the candidate schedules of random problems, fits the constants by least squares on the
logarithm of time, and judges both records on the problems of the next seed. It needs SciPy, and a
machine that is otherwise idle.
"""

import hashlib
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from math import ceil, log
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from scipy.optimize import least_squares

from einsmith.bench.suites import suite
from einsmith.files import write_file
from einsmith.frontends.formula import make_formula
from einsmith.ir import Fused
from einsmith.ir.dtypes import as_dtype
from einsmith.planning import tuned
from einsmith.planning.plan import Plan, steps_in
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.runtime.threads import get_num_threads
from einsmith.targets.cpu import pad
from einsmith.targets.cpu.choices import CpuFusedChoice, CpuProductChoice
from einsmith.targets.cpu.costs import GENERIC, Costs
from einsmith.targets.cpu.machine import Machine, processor_family, this_machine
from einsmith.targets.cpu.target import CpuTarget
from einsmith.tuning.harness import TimingHarness

PROGRAMS = (
    "r[a,b,i,j,d] = sum(t[a,c,i,d] * w[c,b,j]) - sum(s[a,k,j] * u[k,b,i,d])"
    " + sum(x[a,b,c] * y[c,i,j,d])",
    "z[a,b,i,j] = sum(t[a,c,i] * w[c,b,j]) - sum(s[a,k,j] * u[k,b,i])\n"
    "e[a] = sum(z[a,b,i,j] * z[a,b,i,j] / v[a,b,i,j])",
    "e[a] = sum(s[a,b,i,j] * s[a,b,i,j] / v[j,i,b,a])",
)
LARGE_SUITES = ("shuffled", "near-gemm", "dense3x3")
# A schedule's time leaves out what the planner adds to it, and an idle machine has no late thread.
# The core's rates are in its manual, and they fix the length of a cycle.
NEVER_FITTED = ("plan.", "threads.late", "core.multiply_adds_per", "core.loads_per")
NOTES_VERSION = 1
TIMING_SECONDS, TIMING_ROUNDS = 0.004, 3
LEAST_GAIN, MOST_TRIALS = 0.002, 10  # The fit stops at a step that gains less, or after so many.
STEP = 0.02  # A constant's logarithm moves this far to find its slope.
OUTLIER = 0.2  # A larger error in log time counts for less than its square.
MOST_CHANGE = log(8)


class Measured(NamedTuple):
    """One problem's plans under one record of costs. The record's own choice comes first."""

    plans: list[Plan]
    seconds: list[float]
    best_seconds: float  # This is the least under any of the records that were compared.


# A timer takes a problem, its type and its plans, and returns their seconds.
Timer = Callable[..., list[float]]


def constants_of(record: tuple, prefix: str = "") -> dict[str, float]:
    """Returns the floats of a record by their paths, such as `memory.l3.restart_bytes`."""
    found = {}
    for name, value in record._asdict().items():
        if isinstance(value, tuple):
            found |= constants_of(value, f"{prefix}{name}.")
        elif type(record).__annotations__[name] is float:
            found[prefix + name] = value
    return found


def with_constants(record: tuple, constants: dict[str, float], prefix: str = "") -> tuple:
    return record._make(
        with_constants(value, constants, f"{prefix}{name}.")
        if isinstance(value, tuple)
        else constants.get(prefix + name, value)
        for name, value in record._asdict().items()
    )


def source_of(costs: Costs) -> str:
    """Returns an expression for the record, which names only what is not the default."""
    lines = ["Costs("]
    for name, part in costs._asdict().items():
        default = getattr(GENERIC, name)
        if changed := [(x, y) for x, y in part._asdict().items() if y != getattr(default, x)]:
            lines.append(f"    {name}={type(part).__name__}(")
            lines += [f"        {field}={value!r}," for field, value in changed]
            lines.append("    ),")
    return "\n".join([*lines, ")"])


def problems(seed: int, count: int) -> Iterator[tuple]:
    """Yields problems with their types. Every ten random ones bring a program and a large one."""
    draw = random.Random(seed)
    large = [x for name in LARGE_SUITES for _, x in suite(name, seed)]
    for number, (_, problem) in enumerate(suite("mixed", seed)[:count], 1):
        yield problem, as_dtype(problem.drawn.dtype)
        if number % 10 == 0:
            text = draw.choice(PROGRAMS)
            sizes = {
                x: draw.randint(10, 30) for x in "abcdijk" if f"{x}," in text or f",{x}" in text
            }
            for problem in (make_formula(text, sizes), draw.choice(large)):
                yield problem, as_dtype(draw.choice(("float32", "float64")))


def candidate_plans(problem, dtype, machine: Machine, threads: int) -> list[Plan]:
    """Returns the model's own plan, and then one for each rival of its longest step."""

    def plan_with(recipes):
        with tuned.watching(recipes) as watch:
            target = CpuTarget(machine, threads)
            return make_plan(problem.workload(dtype), {}, target, ALWAYS_KERNELS), watch.choices

    own, choices = plan_with({})
    if not choices or any(step.route in ("small", "numpy") for step in own.steps):
        return []
    key, (_, choice) = max(choices.items(), key=lambda item: item[1][1].seconds())
    recipes = [x for x in choice.neighbours({}) if x.keys() == {"candidate"}]
    rivals = {choice.fingerprint(x): x for x in recipes}
    rivals.pop(choice.fingerprint({}), None)
    return [own, *(plan_with({key: x})[0] for x in rivals.values())]


def real_seconds(problem, dtype, plans: list[Plan]) -> list[float]:
    """The plans take turns, so that a slow spell of the machine does not fall on one."""
    harness = TimingHarness(problem, dtype, ALWAYS_KERNELS, {})
    calls = [harness.call_of(plan) for plan in plans]
    repeats = [ceil(TIMING_SECONDS / harness.seconds(call, 1)) for call in calls]
    rounds = [list(map(harness.seconds, calls, repeats)) for _ in range(TIMING_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def fingerprint(plan: Plan) -> str:
    """Plans with the same fingerprint do the same work."""
    steps = [
        (count, x.route, x.schedule.threads, getattr(x.schedule, "fields", lambda: None)())
        for x, count in steps_in(plan.root)
    ]
    return repr((plan.workload.text, plan.layouts, steps))


class Notebook:
    """Keeps timings and fits in a file, so that a run which was stopped can go on."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._notes = json.loads(path.read_text()) if path and path.exists() else {}

    def recall(self, question: object, work_out: Callable[[], Any]) -> Any:
        key = hashlib.sha256(repr((NOTES_VERSION, question)).encode()).hexdigest()
        if key not in self._notes:
            self._notes[key] = work_out()
            if self._path:
                write_file(self._path, json.dumps(self._notes).encode())
        return self._notes[key]

    def seconds(self, problem, dtype, plans: list[Plan]) -> list[float]:
        question = list(map(fingerprint, plans))
        return self.recall(question, lambda: real_seconds(problem, dtype, plans))


def measure(cases, machines: list[Machine], threads: int, timer: Timer) -> list[list[Measured]]:
    """Returns the samples for each machine. All machines' plans for a problem take turns."""
    measured = []
    for problem, dtype in cases:
        # Threads blur the kernels' own costs, so every other problem runs on one.
        own_threads = threads if len(measured) % 2 else 1
        plans = [candidate_plans(problem, dtype, x, own_threads) for x in machines]
        if all(plans):
            distinct = {fingerprint(x): x for own in plans for x in own}
            times = dict(zip(distinct, timer(problem, dtype, [*distinct.values()]), strict=True))
            best = min(times.values())
            measured.append([Measured(x, [times[fingerprint(y)] for y in x], best) for x in plans])
    return [list(own) for own in zip(*measured, strict=True)]


def predicted_seconds(plans: list[Plan], machine: Machine) -> list[float]:
    """Prices one problem's plans on a machine whose costs they may not have been made for."""

    @cache
    def rivals(kind, view, threads):
        choice = kind(view, machine, threads)
        return choice, choice.ranked(machine)

    def cycles(step, threads):
        own = step.schedule
        if step.route == "pad":
            return pad.schedule_for(machine.costs, own.view, threads).cycles
        kind = CpuFusedChoice if isinstance(step.statement, Fused) else CpuProductChoice
        choice, ranked = rivals(kind, own.view, threads)
        return next((x for x in ranked if choice.idea(x) == choice.idea(own)), own).cycles

    return [
        sum(count * cycles(step, plan.target.threads) for step, count in steps_in(plan.root))
        / (machine.gigahertz * 1e9)
        for plan in plans
    ]


def log_errors(problem: Measured, machine: Machine) -> np.ndarray:
    return np.log(np.divide(predicted_seconds(problem.plans, machine), problem.seconds))


def centred(errors: list[np.ndarray]) -> np.ndarray:
    """A factor common to all times is the clock's, whose rate Linux may not report truly."""
    return (joined := np.concatenate(errors)) - joined.mean()


def fit(measured: list[Measured], machine: Machine, names: list[str], prior: float) -> Costs:
    """`prior` holds a constant near its old value, so that one the timings say little of stays."""
    start = constants_of(machine.costs)

    def costs_at(changes) -> Costs:
        values = {x: start[x] * float(np.exp(y)) for x, y in zip(names, changes, strict=True)}
        return with_constants(machine.costs, values)

    def errors_at(changes, only=None, known=None) -> list[np.ndarray]:
        own = replace(machine, costs=costs_at(changes))
        return [
            log_errors(x, own) if only is None or only[at] else known[at]
            for at, x in enumerate(measured)
        ]

    known, columns = errors_at(np.zeros(len(names))), []

    @cache
    def feeling(part: str) -> list[bool]:
        """Says which problems depend on a part of the record. Only those are priced again."""
        moved = errors_at(STEP * np.array([x.startswith(part) for x in names]))
        return [not np.array_equal(x, y) for x, y in zip(moved, known, strict=True)]

    for name, unit in zip(names, np.eye(len(names)), strict=True):
        moved = errors_at(STEP * unit, feeling(name[: name.index(".")]), known)
        rises = (np.concatenate(moved) - np.concatenate(known)) / STEP
        # No time is more than proportional to a constant, so a steeper rise is a change of blocks.
        columns.append(centred([np.where(abs(rises) > 2, 0, rises)]))
    slopes = np.vstack([np.transpose(columns), prior * np.eye(len(names))])

    best = least_squares(
        lambda changes: np.concatenate([centred(errors_at(changes)), prior * changes]),
        np.zeros(len(names)),
        lambda _: slopes.copy(),  # Slopes take minutes to find, so each round finds them once.
        bounds=(-MOST_CHANGE, MOST_CHANGE),
        loss="soft_l1",
        f_scale=OUTLIER,
        ftol=LEAST_GAIN,
        max_nfev=MOST_TRIALS,
    )
    fitted = constants_of(costs_at(best.x))
    return with_constants(machine.costs, {x: float(f"{fitted[x]:.3g}") for x in names})


def judge(measured: list[Measured], machine: Machine) -> tuple[float, float, float]:
    """Returns the typical factor of error, and the mean and worst of chosen over best time."""
    regrets = [x.seconds[0] / x.best_seconds for x in measured]
    error = float(np.exp(fmean(abs(centred([log_errors(x, machine) for x in measured])))))
    return error, geometric_mean(regrets), max(regrets)


def refitted(measured, machine: Machine, names: list[str], prior: float, notebook) -> Machine:
    question = [x.seconds for x in measured], machine.costs, names, prior
    constants = notebook.recall(
        question, lambda: constants_of(fit(measured, machine, names, prior))
    )
    return replace(machine, costs=with_constants(machine.costs, constants))


def main(
    count: int = typer.Option(300, "--problems", min=1, max=300),
    seed: int = 0,
    only: str = typer.Option("*", help="The constants to fit, as in 'memory.*,gemm.*'."),
    rounds: int = typer.Option(2, min=1, help="New costs change the blocks, which are timed anew."),
    prior: float = 0.3,
    notes: Annotated[Path | None, typer.Option(help="A file to keep the work so far in.")] = None,
) -> None:
    before = after = this_machine()
    threads, patterns, notebook = get_num_threads(), only.split(","), Notebook(notes)
    every = [x for x in constants_of(before.costs) if not x.startswith(NEVER_FITTED)]
    if not (names := [x for x in every if any(fnmatchcase(x, y.strip()) for y in patterns)]):
        raise typer.BadParameter(f"{only!r} matches none of: {', '.join(every)}")
    for _ in range(rounds):
        (measured,) = measure(problems(seed, count), [after], threads, notebook.seconds)
        after = refitted(measured, after, names, prior, notebook)
    print(f"# {before.name}, {before.isa.name}, {threads} thread(s); judged on seed {seed + 1}.")
    held_out = measure(problems(seed + 1, count), [before, after], threads, notebook.seconds)
    for label, machine, own in zip(("Before", "After"), (before, after), held_out, strict=True):
        error, regret, worst = judge(own, machine)
        print(f"# {label}: error {error:.2f}x; regret {regret:.3f}x, at worst {worst:.2f}x.")
    print(
        f'FAMILIES["{" ".join(processor_family())} {before.isa.name}"] = {source_of(after.costs)}'
    )


if __name__ == "__main__":
    typer.run(main)
