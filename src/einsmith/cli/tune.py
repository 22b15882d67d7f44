"""Implements `einsmith tune`."""

import sys
from typing import Annotated

import typer

from einsmith.api.kernel import TUNING_SECONDS
from einsmith.cli.common import (
    DTypeOption,
    JsonOption,
    LayoutOption,
    PassOption,
    PrecisionOption,
    ProblemArgument,
    ResultsOption,
    ShapesOption,
    SizesArgument,
    ThreadsOption,
    dtype_of,
    print_json,
    problem_from,
    with_tensors,
)
from einsmith.planning.target import Policy
from einsmith.runtime.options import allows_tf32
from einsmith.runtime.threads import set_num_threads


def tune(
    problem: ProblemArgument,
    sizes: SizesArgument = None,
    seconds: Annotated[float, typer.Option(help="The budget.")] = TUNING_SECONDS,
    dtype: DTypeOption = None,
    target: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    precision: PrecisionOption = None,
    threads: ThreadsOption = None,
    which: PassOption = None,
    layout: LayoutOption = None,
    results: ResultsOption = None,
    shapes: ShapesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the model's best candidates, and remember the winner."""
    from einsmith.tuning import tune as tuning

    parsed = with_tensors(problem_from(problem, sizes, which, layout), results, shapes)
    policy = Policy(allows_tf32=allows_tf32(precision))
    set_num_threads(threads)
    try:
        report = tuning.tune(parsed, dtype_of(parsed, dtype), target, policy, seconds)
    except RuntimeError as error:
        sys.exit(f"einsmith: cannot tune: {error}")
    if as_json:
        print_json(report.data)
    else:
        print(report)
