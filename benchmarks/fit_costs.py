"""Fits the CPU's cost model to this machine, and prints a record for targets/cpu/costs.py.

    python benchmarks/fit_costs.py --problems 300

It times the candidate schedules of random problems, fits the constants by least squares on the
logarithm of time, and judges both records on the problems of the next seed. It needs SciPy, and a
machine that is otherwise idle.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from math import ceil, log
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
import typer
from scipy.optimize import least_squares

from einsmith.bench.mixed import mixed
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
TIMING_SECONDS, TIMING_ROUNDS = 0.02, 3
STEP = 0.02  # A constant's logarithm moves this far to find its slope.
OUTLIER = 0.2  # A larger error in log time counts for less than its square.
MOST_CHANGE = log(8)


class Sample(NamedTuple):
    plan: Plan
    seconds: float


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
    """Yields contractions and convolutions, and a program for every ten, each with its type."""
    draw = random.Random(seed)
    for number, (_, problem) in enumerate(mixed(seed)[:count], 1):
        yield problem, as_dtype(problem.drawn.dtype)
        if number % 10 == 0:
            text = draw.choice(PROGRAMS)
            sizes = {
                x: draw.randint(10, 30) for x in "abcdijk" if f"{x}," in text or f",{x}" in text
            }
            yield make_formula(text, sizes), as_dtype(draw.choice(("float32", "float64")))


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


def measure(cases, machine: Machine, threads: int, timer: Timer) -> list[list[Sample]]:
    """Returns each problem's samples, the model's own choice first."""
    measured = []
    for problem, dtype in cases:
        # Threads blur the kernels' own costs, so every other problem runs on one.
        if plans := candidate_plans(problem, dtype, machine, threads if len(measured) % 2 else 1):
            measured.append(list(map(Sample, plans, timer(problem, dtype, plans))))
    return measured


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


def log_errors(measured: list[list[Sample]], machine: Machine) -> np.ndarray:
    predicted = [x for own in measured for x in predicted_seconds([y.plan for y in own], machine)]
    return np.log(np.divide(predicted, [x.seconds for own in measured for x in own]))


def fit(measured: list[list[Sample]], machine: Machine, names: list[str], prior: float) -> Costs:
    """`prior` holds a constant near its old value, so that one the timings say little of stays."""
    start = constants_of(machine.costs)

    def costs_at(changes) -> Costs:
        values = {x: start[x] * float(np.exp(y)) for x, y in zip(names, changes, strict=True)}
        return with_constants(machine.costs, values)

    @cache
    def residuals(changes: tuple) -> np.ndarray:
        errors = log_errors(measured, replace(machine, costs=costs_at(changes)))
        return np.concatenate([errors, prior * np.array(changes)])

    def slopes(changes: np.ndarray) -> np.ndarray:
        moved = [residuals(tuple(changes + STEP * unit)) for unit in np.eye(len(names))]
        rises = (np.array(moved) - residuals(tuple(changes))).T / STEP
        # No time is more than proportional to a constant, so a steeper rise is a change of blocks.
        return np.where(abs(rises) > 2, 0, rises)

    best = least_squares(
        lambda changes: residuals(tuple(changes)),
        np.zeros(len(names)),
        slopes,
        bounds=(-MOST_CHANGE, MOST_CHANGE),
        loss="soft_l1",
        f_scale=OUTLIER,
        ftol=1e-3,
        max_nfev=12,
    )
    fitted = constants_of(costs_at(best.x))
    return with_constants(machine.costs, {x: float(f"{fitted[x]:.3g}") for x in names})


def judge(measured: list[list[Sample]], machine: Machine) -> tuple[float, float, float]:
    """Returns the typical factor of error, and the mean and worst of chosen over best time."""
    regrets = [own[0].seconds / min(x.seconds for x in own) for own in measured]
    error = float(np.exp(fmean(abs(log_errors(measured, machine)))))
    return error, geometric_mean(regrets), max(regrets)


def main(
    count: int = typer.Option(300, "--problems", min=1, max=300),
    seed: int = 0,
    only: str = typer.Option("*", help="The constants to fit, as in 'memory.*,gemm.*'."),
    rounds: int = typer.Option(2, min=1, help="New costs change the blocks, which are timed anew."),
    prior: float = 0.1,
) -> None:
    before = after = this_machine()
    threads, patterns = get_num_threads(), only.split(",")
    # A schedule's time leaves out what the planner adds to it.
    every = [x for x in constants_of(before.costs) if not x.startswith("plan.")]
    if not (names := [x for x in every if any(fnmatchcase(x, y.strip()) for y in patterns)]):
        raise typer.BadParameter(f"{only!r} matches none of: {', '.join(every)}")
    for _ in range(rounds):
        measured = measure(problems(seed, count), after, threads, real_seconds)
        after = replace(after, costs=fit(measured, after, names, prior))
    print(f"# {before.name}, {before.isa.name}, {threads} thread(s); judged on seed {seed + 1}.")
    for label, machine in (("Before", before), ("After", after)):
        held_out = measure(problems(seed + 1, count), machine, threads, real_seconds)
        error, regret, worst = judge(held_out, machine)
        print(f"# {label}: error {error:.2f}x; regret {regret:.2f}x, at worst {worst:.2f}x.")
    print(f'FAMILIES["{" ".join(processor_family())}"] = {source_of(after.costs)}')


if __name__ == "__main__":
    typer.run(main)
