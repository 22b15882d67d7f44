"""`einsmith explain`."""

from typing import Annotated

import typer

from einsmith import explanation
from einsmith.cli.common import AsJson, DTypeName, Sizes, Target, Threads, print_json, problem_from
from einsmith.kernel import check_target, kernel_dtype
from einsmith.runtime.plans import DEFAULT, plan_problem
from einsmith.runtime.threads import get_num_threads


def explain(
    problem: Annotated[str, typer.Argument(help="Einsum subscripts, in quotes.")],
    sizes: Sizes = None,
    dtype: DTypeName = "float64",
    target: Target = "cpu",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Show how a contraction would run, and what was rejected."""
    check_target(target)
    threads = threads or get_num_threads()
    parsed = problem_from(problem, sizes)
    plan = plan_problem(parsed, kernel_dtype(dtype), DEFAULT, threads)
    explained = explanation.explain(str(parsed.subscripts), plan, threads)
    if as_json:
        print_json(explained.data)
    else:
        print(explained)
