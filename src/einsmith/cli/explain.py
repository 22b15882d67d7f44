"""`einsmith explain`."""

from functools import partial

from einsmith.backends import plan_for
from einsmith.cli.common import (
    AsJson,
    DTypeName,
    LayoutName,
    Plot,
    Precision,
    ProblemText,
    Results,
    Shapes,
    Sizes,
    Target,
    Threads,
    Which,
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
    problem: ProblemText,
    sizes: Sizes = None,
    dtype: DTypeName = None,
    target: Target = "cpu",
    precision: Precision = None,
    threads: Threads = None,
    which: Which = None,
    layout: LayoutName = None,
    results: Results = None,
    shapes: Shapes = None,
    plot: Plot = None,
    as_json: AsJson = False,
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
