"""Implements `einsmith explain`."""

from functools import partial

from einsmith.cli.common import (
    DTypeOption,
    JsonOption,
    LayoutOption,
    PassOption,
    PlotOption,
    PrecisionOption,
    ProblemArgument,
    ResultsOption,
    ShapesOption,
    SizesArgument,
    TargetOption,
    ThreadsOption,
    dtype_of,
    print_json,
    problem_from,
    with_tensors,
)
from einsmith.planning.planner import make_plan
from einsmith.planning.target import Policy
from einsmith.reports import roofline
from einsmith.reports.explanation import plans
from einsmith.reports.figures import check_plot, save_picture
from einsmith.runtime.options import allows_tf32
from einsmith.runtime.targets import target_named


def explain(
    problem: ProblemArgument,
    sizes: SizesArgument = None,
    dtype: DTypeOption = None,
    target: TargetOption = "cpu",
    precision: PrecisionOption = None,
    threads: ThreadsOption = None,
    which: PassOption = None,
    layout: LayoutOption = None,
    results: ResultsOption = None,
    shapes: ShapesOption = None,
    plot: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how a contraction would run, and what was rejected."""
    if plot:
        check_plot(plot, [problem])
    parsed = with_tensors(problem_from(problem, sizes, which, layout), results, shapes)
    policy = Policy(allows_tf32=allows_tf32(precision))
    element_type = dtype_of(parsed, dtype)
    workload = parsed.workload(element_type)
    workload.check_limits()
    plan = make_plan(workload, {}, target_named(target, policy, threads), policy)
    explained = plans.explain(plan)
    if as_json:
        print_json(explained.data)
    else:
        print(explained)
    if plot:
        save_picture(partial(roofline.paint, explained.data), plot)
