"""Implements `einsmith emit`."""

from pathlib import Path
from typing import Annotated

import typer

from einsmith.cli.common import (
    DTypeOption,
    JsonOption,
    LayoutOption,
    OverwriteOption,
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
from einsmith.export.folder import Destination
from einsmith.planning.target import Policy
from einsmith.runtime.options import allows_tf32
from einsmith.runtime.targets import gpu_named
from einsmith.runtime.threads import get_num_threads


def emit(
    problem: ProblemArgument,
    sizes: SizesArgument = None,
    target: Annotated[str, typer.Option(help="cpu, or as in cuda:sm_90 or hip:gfx942.")] = "cpu",
    name: Annotated[str, typer.Option(help="Of the function and its files.")] = "contraction",
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder to write to.")
    ] = Path(),
    dtype: DTypeOption = None,
    precision: PrecisionOption = None,
    which: PassOption = None,
    layout: LayoutOption = None,
    results: ResultsOption = None,
    shapes: ShapesOption = None,
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="Take any extents; the sizes only guide the tiling.")
    ] = False,
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a problem as source that builds without einsmith."""
    from einsmith.export.package import write_export

    parsed = with_tensors(problem_from(problem, sizes, which, layout), results, shapes)
    device = gpu_named(target)
    policy = Policy(allows_tf32=allows_tf32(precision), fixes_shape=not dynamic)
    destination = Destination(output, name, overwrite, inputs=(problem,))
    paths = write_export(
        parsed, dtype_of(parsed, dtype), device, policy, threads or get_num_threads(), destination
    )
    if as_json:
        print_json({"name": name, "files": list(map(str, paths))})
    else:
        print("\n".join(map(str, paths)))
