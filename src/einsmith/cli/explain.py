"""Implements `einsmith explain`."""

from functools import partial

from einsmith.backends import plan_for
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
from einsmith.reports import roofline
from einsmith.reports.figures import check_plot, save_picture
from einsmith.runtime.options import allows_tf32
from einsmith.runtime.plans import Policy
from einsmith.runtime.threads import get_num_threads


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
    parsed.workload(element_type).check_limits()
    planned = plan_for(target, parsed, element_type, policy, threads or get_num_threads())
    explained = planned.explain()
    if as_json:
        print_json(explained.data)
    else:
        print(explained)
    if plot:
        save_picture(partial(roofline.paint, explained.data), plot)
