"""Implements `einsmith bench`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from einsmith.api.kernel import kernel_dtype
from einsmith.bench.harness import QUICK_SECONDS, run_benchmark
from einsmith.bench.overheads import measure_overheads
from einsmith.bench.peers import Setting, is_installed
from einsmith.bench.plot import save_plot
from einsmith.bench.problems import elements_of, own_dtype
from einsmith.bench.processes import PeerFailure
from einsmith.bench.races.runner import RACES, Race, peers_of, races_of, run_races
from einsmith.bench.scaling import measure_scaling
from einsmith.bench.suites import SUITES, suite
from einsmith.cli import bench_report, options
from einsmith.cli.common import dtype_name_of, plain_console, print_json, problem_from
from einsmith.frontends.cases import (
    Case,
    driver_cases,
    table_of_cases,
    with_each_pass,
)
from einsmith.frontends.convolution import Pass
from einsmith.frontends.presets import PRESETS, Layer, in_variant
from einsmith.ir.dtypes import BFLOAT16, name_of
from einsmith.planning.target import precision_named
from einsmith.reports.facts import Facts
from einsmith.reports.figures import check_plot
from einsmith.runtime.memory import check_memory
from einsmith.runtime.targets import gpu_named
from einsmith.runtime.threads import get_num_threads

OVERHEADS = "overheads"
_QUICK_RACES = 5  # --quick takes one of so many.
_NAMES = ", ".join((*SUITES, *RACES, OVERHEADS))

Named = TypeVar("Named", Case, Race)


def bench(
    problem: Annotated[
        str, typer.Argument(help=f"{options.PROBLEM_HELP}; a CSV file; or one of: {_NAMES}.")
    ] = "tccg",
    sizes: options.Sizes = None,
    dtype: options.DType = None,
    target: options.Target = "cpu",
    precision: options.Precision = None,
    threads: options.Threads = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Time a sample, within 3 minutes.")
    ] = False,
    only: Annotated[str, typer.Option(help="Cases by name, as in 'tccg0*,tccg31'.")] = "*",
    peers: Annotated[
        str | None, typer.Option(help="As in 'torch,tblis'. By default, all that are installed.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For the generated suites.")] = 0,
    which: options.Pass = None,
    layout: options.Layout = None,
    constant_weights: Annotated[
        bool, typer.Option("--constant-weights", help="Compile a convolution's weights in.")
    ] = False,
    seconds: Annotated[
        float, typer.Option(min=1, help="The time that --quick may take.")
    ] = QUICK_SECONDS,
    scaling: Annotated[
        bool, typer.Option("--scaling", help="Time einsmith alone, on 1, 2, 4, ... threads.")
    ] = False,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Run, check and time contractions beside the peers and the floor."""
    threads = threads or get_num_threads()
    if scaling and (plot or peers is not None or problem == OVERHEADS or gpu_named(target)):
        raise ValueError(
            "--scaling times einsmith alone on the CPU, with no --peers, --plot or overheads"
        )
    if plot:
        check_plot(plot, [problem])
    if problem == OVERHEADS and not sizes:
        if plot:
            raise ValueError("--plot draws the speed of cases, and overheads has none")
        _bench_overheads(_setting(dtype or "float64", target, precision, threads), as_json)
        return

    if (name := problem.lower()) in RACES and not sizes:
        others = dtype, precision, which, layout, constant_weights, scaling, plot, gpu_named(target)
        if any(others):
            raise ValueError(f"{name} takes only --seed, --only, --quick, --peers and --threads")
        races = _select(races_of(name, seed), only)
        _bench_races(
            races[::_QUICK_RACES] if quick else races, _rivals(name, peers), threads, as_json
        )
        return

    # MIOpenDriver lines and mixed cases bring their own types, and a run has one.
    runs: dict[Setting, list[Case]] = {}
    for case in _select(_cases(problem, sizes, seed, which, layout), only):
        type_name = dtype_name_of(case.problem, dtype or own_dtype(case.problem))
        setting = _setting(type_name, target, precision, threads)
        runs.setdefault(setting._replace(constant_weights=constant_weights), []).append(case)
    for setting, cases in runs.items():
        _check(cases, setting)
    allowed = quick * seconds / len(runs)
    try:
        reports = [
            measure_scaling(cases, setting, allowed, _with_progress)
            if scaling
            else run_benchmark(cases, setting, _peers(peers, setting), allowed, _with_progress)
            for setting, cases in runs.items()
        ]
    except PeerFailure as failure:
        sys.exit(f"einsmith: cannot run the benchmark: {failure}")
    _show(
        reports, bench_report.print_scaling if scaling else bench_report.print_report, plot, as_json
    )


def _bench_overheads(setting: Setting, as_json: bool) -> None:
    if setting.on_gpu:
        raise ValueError("overheads is for the CPU; on a GPU every suite reports the host's time")
    (print_json if as_json else bench_report.print_overheads)(measure_overheads(setting.threads))


def _bench_races(races: Sequence[Race], peers: Sequence[str], threads: int, as_json: bool) -> None:
    raced = run_races(races, peers, threads, _with_progress)
    (print_json if as_json else bench_report.print_races)(raced)
    if not all(row["correct"] for row in raced["cases"]):
        raise typer.Exit(1)


def _show(
    reports: list[Facts], print_one: Callable[[Facts], None], plot: Path | None, as_json: bool
) -> None:
    """Prints and plots the reports. The command then fails if any case did."""
    result = {"runs": reports} if reports[1:] else reports[0]
    if as_json:
        print_json(result)
    else:
        for report in reports:
            print_one(report)
    if plot:
        save_plot(result, plot)
    if any("error" in row or row["correct"] is False for x in reports for row in x["cases"]):
        raise typer.Exit(1)


def _check(cases: Sequence[Case], setting: Setting) -> None:
    for case in cases:
        is_plain_layer = (
            isinstance(case.problem, Layer)
            and case.problem.asked is Pass.FORWARD
            and not any(map(case.problem.has_channels_last, "xwy"))
            and not case.problem.has_bias
        )
        if not isinstance(case.problem, Layer) and case.problem.is_column_major:
            raise ValueError("bench takes row-major arrays; reverse each tensor's subscripts")
        if setting.constant_weights and (setting.on_gpu or not is_plain_layer):
            raise ValueError(
                "--constant-weights is for a convolution's forward pass, channels first, on a CPU, "
                "with no bias"
            )
        if isinstance(case.problem, Layer) and setting.dtype.kind in "biu":
            raise TypeError(f"bench times convolutions of floats, not {setting.dtype}; see --dtype")
        size = elements_of(case.problem, setting.dtype) * setting.dtype.itemsize
        check_memory(size, f"the data of {case.name}")


def _setting(dtype: str, target: str, precision: str | None, threads: int) -> Setting:
    element_type, on_gpu = kernel_dtype(dtype), gpu_named(target) is not None
    if on_gpu and target.lower() != "cuda":
        raise ValueError("bench runs on this machine's own GPU: give --target cuda")
    if on_gpu and element_type.kind in "iu":
        raise TypeError("bench checks results against PyTorch, whose GPU einsum takes no integers")
    if not on_gpu and element_type == BFLOAT16:
        raise TypeError(
            "bench checks results against NumPy, which has no bfloat16; try --dtype float16"
        )
    is_single = name_of(element_type) in ("float32", "complex64")
    precision = precision_named(precision)
    applies = (on_gpu and is_single) if precision == "tf32" else not on_gpu
    return Setting(name_of(element_type), threads, on_gpu, precision if applies else None)


def _cases(
    problem: str, sizes: Sequence[str] | None, seed: int, which: str | None, layout: str | None
) -> list[Case]:
    if not sizes and (logged := driver_cases(problem)):
        cases = logged
    elif listed := table_of_cases(problem, sizes):
        cases = listed
    elif not sizes and problem.lower() in SUITES:
        cases = suite(problem.lower(), seed)
        if own_dtype(cases[0].problem) and (which or layout):
            raise ValueError(f"{problem} draws its own passes and layouts")
    elif not sizes and problem.isalpha() and problem.lower() not in PRESETS:
        raise ValueError(f"{problem!r} is not a file, subscripts with sizes, or one of: {_NAMES}")
    else:
        return [Case(" ".join(problem.split())[:60], problem_from(problem, sizes, which, layout))]
    return [Case(name, in_variant(x, which, layout)) for name, x in with_each_pass(cases, which)]


def _select(cases: list[Named], only: str) -> list[Named]:
    patterns = [pattern.strip() for pattern in only.split(",")]
    chosen = [case for case in cases if any(fnmatchcase(case.name, x) for x in patterns)]
    if not chosen:
        raise ValueError(f"--only {only!r} matches no case; the first is called {cases[0].name!r}")
    return chosen


def _peers(listed: str | None, setting: Setting) -> list[str]:
    known = setting.peers
    installed = [name for name, peer in known.items() if is_installed(peer)]
    names = installed if listed is None else listed.lower().replace(",", " ").split()
    for name in (setting.reference, *names):
        if name not in known:
            raise ValueError(f"there is no peer {name!r}; the peers are: {', '.join([*known][1:])}")
        if name == "onnxruntime" and listed and not find_spec("onnx"):
            raise ValueError("the peer 'onnxruntime' needs `pip install onnx` too")
        if name not in installed:
            package = known[name].module.replace("nvmath", "nvmath-python")
            raise ValueError(f"the peer {name!r} needs `pip install {package}`")
    return names


def _rivals(suite: str, listed: str | None) -> list[str]:
    installed = peers_of(suite)
    names = [x for x in installed if not listed or x in listed.lower().replace(",", " ").split()]
    if not (names := [name for name in names if installed[name]]):
        raise ValueError(f"--peers names no installed peer; {suite} has: {', '.join(installed)}")
    return names


def _with_progress(cases: Sequence[Named]) -> Iterator[Named]:
    console = plain_console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # The refresh is slow, since drawing takes a core from whatever is being timed.
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=1,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=case.name, completed=done, refresh=True)
            if not console.is_terminal and len(cases) > 1:
                console.print(f"[{done + 1}/{len(cases)}] {case.name}")
            yield case
