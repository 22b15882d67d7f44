"""Arguments and output that the commands share."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer
from rich.console import Console

from einsmith.frontends.formula import Formula, make_formula
from einsmith.frontends.presets import PRESETS, AnyProblem, problem_in
from einsmith.frontends.problem import parse_sizes

Sizes = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SIZES]...", help="Each index's extent, as in a=53.", show_default=False
    ),
]
PROBLEM_HELP = (
    f"Subscripts or index notation in quotes, a file of it, or one of: {', '.join(PRESETS)}"
)
ProblemText = Annotated[str, typer.Argument(metavar="PROBLEM", help=f"{PROBLEM_HELP}.")]
Which = Annotated[
    str, typer.Option("--pass", help="Of a preset: forward, input-grad or filter-grad.")
]
LayoutName = Annotated[
    str,
    typer.Option(
        "--layout",
        help="row-major or column-major; for a convolution, channels-first or channels-last.",
    ),
]
DTypeName = Annotated[str, typer.Option("--dtype", help="The element type.")]
Target = Annotated[
    str, typer.Option(help="Where it runs: cpu, cuda, or as in cuda:sm_90 or hip:gfx942.")
]
Precision = Annotated[
    str | None, typer.Option(help="tf32 lets a GPU round single-precision operands.")
]
Threads = Annotated[
    int | None, typer.Option(min=1, max=256, help="By default, as many as the library would use.")
]
Results = Annotated[
    str | None,
    typer.Option(help="The tensors of a program to return, as in 'u,v'. By default, the last."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        help="Of a program's input, as in x=8,32,100. By default, its largest subscripts.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def problem_from(text: str, sizes: Sequence[str] | None, which: str, layout: str) -> AnyProblem:
    return problem_in(text, parse_sizes(" ".join(sizes or ())), which, layout)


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
    """Users' text stays text: nothing in it is read as markup."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def print_json(facts: dict[str, Any]) -> None:
    print(json.dumps(facts, indent=2))
