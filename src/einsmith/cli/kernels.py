"""Implements `einsmith explain`, `emit` and `tune`, which each plan one problem."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from einsmith.api.kernel import TUNING_SECONDS
from einsmith.cli import options
from einsmith.cli.common import answer, dtype_of, problem_from, with_tensors
from einsmith.export.folder import Destination
from einsmith.frontends.cases import Case, driver_cases, table_of_cases
from einsmith.frontends.formula import Formula
from einsmith.frontends.presets import AnyProblem, in_variant
from einsmith.planning.planner import make_plan
from einsmith.planning.target import Policy
from einsmith.reports import roofline
from einsmith.reports.explanation import plans
from einsmith.reports.figures import check_plot, save_picture
from einsmith.runtime.targets import gpu_named, target_named
from einsmith.runtime.threads import get_num_threads, set_num_threads


def _policy_for(problem: AnyProblem, precision: str | None) -> Policy:
    """Index notation runs by way of `compile`, which builds it for its sizes."""
    return Policy(fixes_shape=isinstance(problem, Formula)).with_precision(precision)


def explain(
    problem: options.Problem,
    sizes: options.Sizes = None,
    dtype: options.DType = None,
    target: options.Target = "cpu",
    precision: options.Precision = None,
    threads: options.Threads = None,
    which: options.Pass = None,
    layout: options.Layout = None,
    results: options.Results = None,
    shapes: options.Shapes = None,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Show how a contraction would run, and what was rejected."""
    if plot:
        check_plot(plot, [problem])
    parsed = with_tensors(problem_from(problem, sizes, which, layout), results, shapes)
    policy = _policy_for(parsed, precision)
    element_type = dtype_of(parsed, dtype)
    workload = parsed.workload(element_type)
    workload.check_limits()
    plan = make_plan(workload, {}, target_named(target, policy, threads), policy)
    explained = plans.explain(plan)
    answer(as_json, explained.data, explained)
    if plot:
        save_picture(partial(roofline.paint, explained.data), plot)


def emit(
    problem: options.Problem,
    sizes: options.Sizes = None,
    target: Annotated[str, typer.Option(help="cpu, or as in cuda:sm_90 or hip:gfx942.")] = "cpu",
    name: Annotated[
        str, typer.Option(help="Of the function, or the library, and its files.")
    ] = "contraction",
    output: options.Output = Path(),
    dtype: options.DType = None,
    precision: options.Precision = None,
    which: options.Pass = None,
    layout: options.Layout = None,
    results: options.Results = None,
    shapes: options.Shapes = None,
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="Take any extents; the sizes only guide the tiling.")
    ] = False,
    blas: Annotated[
        bool, typer.Option("--blas", help="Take alpha, beta and strides, as BLAS does.")
    ] = False,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a problem, or a table of them, as source that builds without einsmith."""
    from einsmith.export.package import write_export

    is_log = not problem.lower().endswith((".csv", ".tsv")) and driver_cases(problem)
    listed = [] if is_log else table_of_cases(problem, sizes)
    if listed and (results or shapes):
        raise ValueError("--results and --shape name the tensors of one problem, not of a table")
    cases = [Case(own, in_variant(x, which, layout)) for own, x in listed]
    first = cases[0].problem if cases else problem_from(problem, sizes, which, layout)
    parsed = cases or with_tensors(first, results, shapes)
    device = gpu_named(target)
    policy = Policy(fixes_shape=not dynamic).with_precision(precision)
    destination = Destination(output, name, overwrite, inputs=(problem,))
    paths = write_export(
        parsed,
        dtype_of(first, dtype),
        device,
        policy,
        threads or get_num_threads(),
        destination,
        blas,
    )
    answer(as_json, {"name": name, "files": list(map(str, paths))}, "\n".join(map(str, paths)))


def tune(
    problem: options.Problem,
    sizes: options.Sizes = None,
    seconds: Annotated[float, typer.Option(help="The budget.")] = TUNING_SECONDS,
    dtype: options.DType = None,
    target: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    precision: options.Precision = None,
    threads: options.Threads = None,
    which: options.Pass = None,
    layout: options.Layout = None,
    results: options.Results = None,
    shapes: options.Shapes = None,
    as_json: options.Json = False,
) -> None:
    """Time the model's best candidates, and remember the winner."""
    from einsmith.tuning import tune as tuning

    parsed = with_tensors(problem_from(problem, sizes, which, layout), results, shapes)
    policy = _policy_for(parsed, precision)
    set_num_threads(threads)
    try:
        report = tuning.tune(parsed, dtype_of(parsed, dtype), target, policy, seconds)
    except RuntimeError as error:
        sys.exit(f"einsmith: cannot tune: {error}")
    answer(as_json, report.data, report)
