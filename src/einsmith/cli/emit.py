"""`einsmith emit`."""

from pathlib import Path
from typing import Annotated

import typer

from einsmith.backends import PlannedForGpu, gpu_named
from einsmith.cli.common import (
    AsJson,
    DTypeName,
    LayoutName,
    Precision,
    ProblemText,
    Sizes,
    Which,
    print_json,
    problem_from,
)
from einsmith.export.files import write_files
from einsmith.kernel import kernel_dtype
from einsmith.runtime.options import allows_tf32
from einsmith.runtime.plans import Policy


def emit(
    problem: ProblemText,
    sizes: Sizes = None,
    target: Annotated[str, typer.Option(help="As in cuda:sm_90.")] = "cpu",
    name: Annotated[str, typer.Option(help="Of the function and its files.")] = "contraction",
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder to write to.")
    ] = Path(),
    dtype: DTypeName = "float64",
    precision: Precision = None,
    which: Which = "forward",
    layout: LayoutName = "channels-first",
    as_json: AsJson = False,
) -> None:
    """Write a contraction as source that builds without einsmith."""
    from einsmith.export.cuda import export_cuda

    parsed, device = problem_from(problem, sizes, which, layout), gpu_named(target)
    if device is None:
        raise ValueError("emit writes CUDA only: give a target such as --target cuda:sm_90")
    policy = Policy(allows_tf32=allows_tf32(precision), fixes_shape=True)
    plan = PlannedForGpu(parsed, kernel_dtype(dtype), policy, device).plan
    paths = write_files(export_cuda(parsed.text, plan, device, name), output)
    if as_json:
        print_json({"name": name, "files": list(map(str, paths))})
    else:
        print("\n".join(map(str, paths)))
