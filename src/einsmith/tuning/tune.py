"""Tunes one problem within a budget, shows its progress, and reports."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import isfinite
from numbers import Real
from time import perf_counter

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from einsmith.frontends.presets import AnyProblem
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout
from einsmith.planning import tuned
from einsmith.planning.target import Policy
from einsmith.reports.explanation.report import Explanation
from einsmith.runtime import plan_cache
from einsmith.runtime.cpu import native
from einsmith.runtime.targets import gpu_named
from einsmith.tuning.harness import TimingHarness
from einsmith.tuning.search import TuningSearch, describe
from einsmith.units import format_seconds

_REFRESH_SECONDS = 0.2


def tune(
    problem: AnyProblem,
    dtype: DType,
    target: str,
    policy: Policy,
    seconds: float,
    layouts: Mapping[str, Layout] | None = None,
) -> Explanation:
    if not (isinstance(seconds, Real) and isfinite(seconds) and seconds > 0):
        raise ValueError(f"the budget must be a positive number of seconds, not {seconds!r:.80}")
    if empty := [index for index, size in problem.workload(dtype).sizes.items() if size == 0]:
        raise ValueError(f"index {empty[0]!r} has size 0, so there is nothing to tune")
    start = perf_counter()
    kind = TimingHarness
    with ExitStack() as stack:
        device = None if str(target).lower() == "cuda" else gpu_named(target)
        if device and device.gfx:
            raise ValueError(f"kernels for {device.target} are only exported, so cannot be tuned")
        if str(target).lower() == "cuda" or device:
            from einsmith.runtime.gpu.driver import card
            from einsmith.tuning.gpu_harness import GpuTimingHarness

            try:
                stack.enter_context(card(0).made_current())
            except RuntimeError as error:
                raise ValueError(f"tuning needs the GPU itself, but {error}") from None
            kind, policy = GpuTimingHarness, policy._replace(tiny=0)
        else:
            native.load_kernels([])  # without a compiler there would be nothing to time
        tuned.check_writable()
        stack.callback(plan_cache.clear)
        show = stack.enter_context(_progress(start, seconds))
        search = TuningSearch(kind(problem, dtype, policy, layouts or {}), show)
        search.run(start + seconds)
    return _report(search)


@contextmanager
def _progress(start: float, seconds: float) -> Iterator[Callable[[str], None]]:
    """It is drawn between timings, never during one."""
    console, drawn = Console(stderr=True), 0.0
    columns = (
        BarColumn(),
        TextColumn("{task.completed:.0f}/{task.total:g} s {task.description}", markup=False),
    )
    is_seen = console.is_jupyter or sys.stderr.isatty()
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not is_seen
    ) as bar:
        task = bar.add_task("the model's choice", total=seconds)

        def show(doing: str) -> None:
            nonlocal drawn
            now = perf_counter()
            bar.update(task, description=doing or None, completed=now - start)
            if now > drawn + _REFRESH_SECONDS:
                drawn = now
                bar.refresh()

        yield show


def _report(search: TuningSearch) -> Explanation:
    untuned, best = search.times()
    lines = []
    for outcome in search.outcomes:
        lines.append(outcome.step.splitlines()[-1])
        for recipe, speedup in outcome.trials:
            verdict = f"{speedup:5.2f}x" if speedup else "     -"
            fault = "" if speedup else ": dropped, since its result differs"
            lines.append(f"  {verdict}  {describe(recipe)}{fault}")
        lines.append(f"  winner  {describe(outcome.recipe)}")
        if not outcome.is_finished:
            lines.append("  The budget ended before every candidate was tried.")
    lines += ["No step has a kernel to choose."] * (not search.outcomes)
    lines.append(
        f"{format_seconds(untuned)} untuned, {format_seconds(best)} tuned: {untuned / best:.2f}x"
    )
    report = Explanation("\n".join(lines))
    report.data = {
        "untuned_seconds": untuned,
        "tuned_seconds": best,
        "speedup": untuned / best,
        "store": str(tuned.store_folder()),
        "steps": [
            {
                "statement": outcome.step,
                "winner": describe(outcome.recipe),
                "speedup": outcome.speedup,
                "finished": outcome.is_finished,
                "trials": [
                    {"candidate": describe(recipe), "correct": bool(speedup), "speedup": speedup}
                    for recipe, speedup in outcome.trials
                ],
            }
            for outcome in search.outcomes
        ],
    }
    return report
