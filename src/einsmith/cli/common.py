"""Reads a command's problem, and prints its answer."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Table

from einsmith.api.kernel import kernel_dtype
from einsmith.frontends.formula import Formula, make_formula
from einsmith.frontends.presets import AnyProblem, command_of, problem_in
from einsmith.frontends.problem import parse_sizes
from einsmith.ir.dtypes import DType
from einsmith.reports.facts import Facts

_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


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
    """Applies --results and --shape."""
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


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: range) -> None:
    """Prints a table whose cells fold to fit a terminal. The columns in `numbers` align right."""
    table = Table(box=box.SIMPLE_HEAD)
    for at, heading in enumerate(headings):
        table.add_column(heading, justify="right" if at in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    plain_console().print(table)


def print_json(facts: Facts) -> None:
    print(json.dumps(facts, indent=2))


def answer(as_json: bool, facts: Facts, text: object) -> None:
    print(json.dumps(facts, indent=2) if as_json else text)
