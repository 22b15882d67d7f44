"""Arguments and output that the commands share."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from rich.console import Console

from einsmith.frontends.problem import Problem, make_problem, parse_sizes

Sizes = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SIZES]...", help="Each index's extent, as in a=53.", show_default=False
    ),
]
DTypeName = Annotated[str, typer.Option("--dtype", help="The element type.")]
Target = Annotated[str, typer.Option(help="Where it runs: cpu, cuda, or as in cuda:sm_90.")]
Precision = Annotated[
    str | None, typer.Option(help="tf32 lets a GPU round single-precision operands.")
]
Threads = Annotated[
    int | None, typer.Option(min=1, max=256, help="By default, as many as the library would use.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def problem_from(subscripts: str, sizes: Sequence[str] | None) -> Problem:
    return make_problem(subscripts, parse_sizes(" ".join(sizes or ())))


def plain_console(stderr: bool = False) -> Console:
    """Users' text stays text: nothing in it is read as markup."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def print_json(facts: dict[str, Any]) -> None:
    print(json.dumps(facts, indent=2))
