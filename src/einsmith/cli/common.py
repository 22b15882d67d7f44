"""Defines the arguments and the output that the commands share."""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from einsmith.api.kernel import kernel_dtype
from einsmith.frontends.formula import Formula, make_formula
from einsmith.frontends.presets import PRESETS, AnyProblem, command_of, problem_in
from einsmith.frontends.problem import parse_sizes
from einsmith.ir.dtypes import DType

_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}

SizesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SIZES]...", help="Each index's extent, as in a=53.", show_default=False
    ),
]
PROBLEM_HELP = (
    "Subscripts, index notation or an MIOpenDriver line in quotes, a file of it, "
    f"or one of: {', '.join(PRESETS)}"
)
ProblemArgument = Annotated[str, typer.Argument(metavar="PROBLEM", help=f"{PROBLEM_HELP}.")]
PassOption = Annotated[
    str | None,
    typer.Option(
        "--pass", help="Of a preset or an MIOpenDriver line: forward, input-grad or filter-grad."
    ),
]
LayoutOption = Annotated[
    str | None,
    typer.Option(
        "--layout",
        help="row-major or column-major; for a convolution, channels-first or channels-last.",
    ),
]
TargetOption = Annotated[
    str, typer.Option(help="Where it runs: cpu, cuda, or as in cuda:sm_90 or hip:gfx942.")
]
DTypeOption = Annotated[
    str | None,
    typer.Option(
        "--dtype", help="The element type. By default float64, or an MIOpenDriver line's."
    ),
]
PrecisionOption = Annotated[
    str | None, typer.Option(help="tf32 lets a GPU round single-precision operands.")
]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, max=256, help="By default, as many as the library would use.")
]
ResultsOption = Annotated[
    str | None,
    typer.Option(help="The tensors of a program to return, as in 'u,v'. By default, the last."),
]
ShapesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        help="Of a program's input, as in x=8,32,100. By default, its largest subscripts.",
    ),
]
PlotOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also save a plot: PNG, SVG or PDF.")
]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that einsmith did not write.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def problem_from(
    text: str, sizes: Sequence[str] | None, which: str | None, layout: str | None
) -> AnyProblem:
    problem = problem_in(text, parse_sizes(" ".join(sizes or ())), which, layout)
    if which is None and (command := command_of(problem)) and command.passes[1:]:
        first, *others = command.passes
        note(f"this is the {first} pass; the line also asks for {' and '.join(others)}: see --pass")
    return problem


def dtype_name_of(problem: AnyProblem, given: str | None) -> str:
    if given is not None:
        return _SHORT_DTYPES.get(given.lower(), given)
    command = command_of(problem)
    if not command:
        return "float64"
    # MIOpen sums int8 into a wider result, and a kernel has one type for all its arrays.
    return "int32" if command.dtype == "int8" else command.dtype


def dtype_of(problem: AnyProblem, given: str | None) -> DType:
    name = dtype_name_of(problem, given)
    if given is None and name == "int32":
        note("every array is int32, as MIOpen's result is; with --dtype int8, sums wrap around")
    return kernel_dtype(name)


def note(text: str) -> None:
    print(f"einsmith: note: {text}", file=sys.stderr)


def with_tensors(problem: AnyProblem, results: str | None, shapes: list[str] | None) -> AnyProblem:
    if results is None and not shapes:
        return problem
    if not isinstance(problem, Formula):
        raise ValueError("--results and --shape name tensors, so they need index notation")
    known = {}
    for text in shapes or ():
        name, _, extents = text.partition("=")
        if not re.fullmatch(r"[(\[]?\d{1,18}( ?[,x] ?\d{1,18})*,?[)\]]?", extents.strip()):
            raise ValueError(f"cannot read the shape {text!r:.80}; write it as in x=8,32,100")
        known[name.strip()] = tuple(map(int, re.findall(r"\d+", extents)))
    names = None if results is None else results.replace(",", " ").split()
    named = make_formula(problem.text, problem.sizes, known, names)
    return replace(named, is_column_major=problem.is_column_major)


def plain_console(stderr: bool = False) -> Console:
    """Returns a console that reads nothing in users' text as markup."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def print_json(facts: dict[str, Any]) -> None:
    print(json.dumps(facts, indent=2))
