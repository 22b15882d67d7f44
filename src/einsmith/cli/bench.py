"""`einsmith bench`."""

import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from os.path import isfile
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from einsmith.backends import gpu_named
from einsmith.bench.cases import Case, read_cases
from einsmith.bench.harness import run_benchmark
from einsmith.bench.overheads import measure_overheads
from einsmith.bench.peers import is_installed, peers_for
from einsmith.bench.processes import PeerFailure
from einsmith.bench.setting import Setting
from einsmith.bench.suites import SUITES, suite
from einsmith.cli import bench_report
from einsmith.cli.common import (
    AsJson,
    DTypeName,
    Precision,
    Sizes,
    Target,
    Threads,
    plain_console,
    print_json,
    problem_from,
)
from einsmith.ir.dtypes import BFLOAT16, name_of
from einsmith.kernel import kernel_dtype
from einsmith.runtime.options import allows_tf32
from einsmith.runtime.plans import Layout, check_fits
from einsmith.runtime.threads import get_num_threads

OVERHEADS = "overheads"
_NAMES = ", ".join((*SUITES, OVERHEADS))


def bench(
    problem: Annotated[
        str, typer.Argument(help=f"Einsum subscripts in quotes, a CSV file, or one of: {_NAMES}.")
    ] = "tccg",
    sizes: Sizes = None,
    dtype: DTypeName = "float64",
    target: Target = "cpu",
    precision: Precision = None,
    threads: Threads = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Time a sample, within 3 minutes.")
    ] = False,
    only: Annotated[str, typer.Option(help="Cases by name, as in 'tccg0*,tccg31'.")] = "*",
    peers: Annotated[
        str | None, typer.Option(help="As in 'torch,tblis'. By default, all that are installed.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For the generated suites.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Run, check and time contractions beside the peers and the floor."""
    setting = _setting(dtype, target, precision, threads or get_num_threads())
    if problem == OVERHEADS and not sizes:
        if setting.on_gpu:
            raise ValueError(
                "overheads is for the CPU; on a GPU every suite reports the host's time"
            )
        figures = measure_overheads(setting.threads)
        (print_json if as_json else bench_report.print_overheads)(figures)
        return

    cases = _select(_cases(problem, sizes, seed), only)
    for case in cases:
        check_fits(Layout((case.problem.elements,), (), setting.dtype), f"the data of {case.name}")
    try:
        report = run_benchmark(cases, setting, _peers(peers, setting), quick, _with_progress)
    except PeerFailure as failure:
        sys.exit(f"einsmith: cannot run the benchmark: {failure}")
    (print_json if as_json else bench_report.print_report)(report)
    if any("error" in row or row["correct"] is False for row in report["cases"]):
        raise typer.Exit(1)


def _setting(dtype: str, target: str, precision: str | None, threads: int) -> Setting:
    element_type, on_gpu = kernel_dtype(dtype), gpu_named(target) is not None
    if on_gpu and target.lower() != "cuda":
        raise ValueError("bench runs on this machine's own GPU: give --target cuda")
    if on_gpu and element_type.kind in "iu":
        raise TypeError("bench checks results against PyTorch, whose GPU einsum takes no integers")
    if not on_gpu and element_type == BFLOAT16:
        raise TypeError("bench checks results against NumPy, which has no bfloat16; try float16")
    is_single = name_of(element_type) in ("float32", "complex64")
    lowers = allows_tf32(precision) and on_gpu and is_single
    return Setting(name_of(element_type), threads, on_gpu, "tf32" if lowers else None)


def _cases(problem: str, sizes: Sequence[str] | None, seed: int) -> list[Case]:
    if isfile(problem) or problem.lower().endswith((".csv", ".tsv")) or "/" in problem:
        if sizes:
            raise ValueError(f"{problem} gives its own sizes, so {sizes[0]!r} has no place")
        return read_cases(Path(problem))
    if not sizes and problem.lower() in SUITES:
        return suite(problem.lower(), seed)
    if not sizes and problem.isalpha():
        raise ValueError(f"{problem!r} is not a file, subscripts with sizes, or one of: {_NAMES}")
    return [Case(problem, problem_from(problem, sizes))]


def _select(cases: list[Case], only: str) -> list[Case]:
    patterns = [pattern.strip() for pattern in only.split(",")]
    chosen = [case for case in cases if any(fnmatchcase(case.name, x) for x in patterns)]
    if not chosen:
        raise ValueError(f"--only {only!r} matches no case; the first is called {cases[0].name!r}")
    return chosen


def _peers(listed: str | None, setting: Setting) -> list[str]:
    known = peers_for(setting.on_gpu)
    installed = [name for name, peer in known.items() if is_installed(peer)]
    names = installed if listed is None else listed.lower().replace(",", " ").split()
    for name in (setting.reference, *names):
        if name not in known:
            raise ValueError(f"there is no peer {name!r}; the peers are: {', '.join([*known][1:])}")
        if name not in installed:
            package = known[name].module.replace("nvmath", "nvmath-python")
            raise ValueError(f"the peer {name!r} needs `pip install {package}`")
    return names


def _with_progress(cases: Sequence[Case]) -> Iterator[Case]:
    console = plain_console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # A slow refresh, since drawing takes a core from whatever is being timed.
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
