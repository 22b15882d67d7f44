"""`einsmith explain`."""

from typing import Annotated

import typer

from einsmith.backends import plan_for
from einsmith.cli.common import (
    AsJson,
    DTypeName,
    Precision,
    Sizes,
    Target,
    Threads,
    print_json,
    problem_from,
)
from einsmith.kernel import kernel_dtype
from einsmith.runtime.options import allows_tf32
from einsmith.runtime.plans import Policy
from einsmith.runtime.threads import get_num_threads


def explain(
    problem: Annotated[str, typer.Argument(help="Einsum subscripts, in quotes.")],
    sizes: Sizes = None,
    dtype: DTypeName = "float64",
    target: Target = "cpu",
    precision: Precision = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Show how a contraction would run, and what was rejected."""
    parsed, policy = problem_from(problem, sizes), Policy(allows_tf32=allows_tf32(precision))
    planned = plan_for(target, parsed, kernel_dtype(dtype), policy, threads or get_num_threads())
    explained = planned.explain()
    if as_json:
        print_json(explained.data)
    else:
        print(explained)
