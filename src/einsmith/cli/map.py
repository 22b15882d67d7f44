"""Implements `einsmith map`."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from einsmith.cli import options
from einsmith.cli.common import answer
from einsmith.files import check_writable
from einsmith.frontends.problem import parse_sizes
from einsmith.reports.figures import check_plot
from einsmith.runtime.threads import set_num_threads
from einsmith.toolchain.errors import BuildError


def map_command(
    problem: Annotated[
        str,
        typer.Argument(
            metavar="PROBLEM",
            help=f"{options.PROBLEM_HELP}; a shipped workload, such as bert or resnet18; "
            "an ONNX, Timeloop or CSV file; or a folder of Timeloop's layers.",
        ),
    ],
    sizes: options.Sizes = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(
            help="eyeriss, gemmini, simba, tpu, or a file. Repeat it for each of Timeloop's files. "
            "The default is the one in the problem's file, or else eyeriss."
        ),
    ] = None,
    objective: Annotated[str, typer.Option(help="edp, energy or latency.")] = "edp",
    model: Annotated[str, typer.Option(help="default, or factorflow for its rules.")] = "default",
    mapping: Annotated[
        str | None, typer.Option(metavar="FILE", help="Evaluate this mapping, with no search.")
    ] = None,
    bind: Annotated[
        list[str] | None, typer.Option(help="Give indices their dimensions, as in a=M,b=N.")
    ] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Outputs start from stored values.")] = False,
    free_drains: Annotated[
        bool,
        typer.Option(
            "--free-drains", help="Charge no read when an output leaves, as Timeloop does."
        ),
    ] = False,
    fuse: Annotated[
        bool, typer.Option("--fuse", help="Fuse layers, to keep what is between them on chip.")
    ] = False,
    bits: Annotated[
        list[str] | None,
        typer.Option(help="The operands' widths, as in in=8,w=4,out=32; or 16; or model."),
    ] = None,
    remainders: Annotated[bool, typer.Option(help="Let a dimension's last tile be short.")] = True,
    pad: Annotated[
        bool, typer.Option("--pad", help="Try padded extents, in place of remainders.")
    ] = False,
    pareto: Annotated[
        bool, typer.Option("--pareto", help="Find the front of energy against latency.")
    ] = False,
    time_limit: Annotated[
        float | None, typer.Option(help="Give the best so far after so many seconds.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(help="Compare designs, as in GlobalBuffer.size=32768,65536. Repeatable."),
    ] = None,
    max_area: Annotated[
        float | None, typer.Option(metavar="MM2", help="Leave out the designs that are larger.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save the table.")] = None,
    timeloop: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Also write a file, or a folder, for timeloop-model."),
    ] = None,
    plot: options.Plot = None,
    which: options.Pass = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Find the best mapping onto an accelerator, with its energy and latency."""
    from einsmith.mapper import api, saving

    for path, check in ((csv, check_writable), (plot, check_plot)):
        if path:
            check(path, [problem, *(arch or ()), mapping or ""])
    if csv and plot and csv.resolve() == plot.resolve():
        raise ValueError(f"--csv and --plot both name {csv}")
    set_num_threads(threads)
    try:
        result = api.map(
            problem,
            parse_sizes(" ".join(sizes or ())),
            arch or None,
            objective=objective,
            model=model,
            mapping=mapping,
            bind=_bindings(bind or []),
            bias=bias,
            free_drains=free_drains,
            pad=pad,
            pareto=pareto,
            time_limit=time_limit,
            sweep=_sweeps(sweep) if sweep else None,
            which=which,
            fuse=fuse,
            bits=",".join(bits) if bits else None,
            remainders=remainders,
            max_area=max_area,
            timeloop=timeloop,
            log_progress=True,
        )
    except BuildError as error:
        sys.exit(f"einsmith: {error}")
    facts = result.to_dict()
    answer(as_json, facts, result)
    for path, save in ((csv, saving.save_csv), (plot, saving.save_plot)):
        if path:
            save(facts, path)


def _bindings(given: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    tight = "=".join(x.strip() for x in " ".join(given).split("="))
    for entry in re.sub("[,;]", " ", tight).split():
        index, _, name = entry.partition("=")
        if not index or not name:
            raise ValueError(f"cannot read --bind {entry!r:.80}; write it as in a=M,b=N")
        if names.setdefault(index, name) != name:
            raise ValueError(f"{index} is bound to both {names[index]} and {name}")
    return names


def _sweeps(given: list[str]) -> dict[str, list[Any]]:
    from einsmith.frontends.documents import parse_document

    sweeps: dict[str, list[Any]] = {}
    for text in given:
        path, _, values = text.rpartition("=")
        try:
            listed = parse_document(f"[{values.replace(';', ',')}]")
        except ValueError:
            listed = None
        if not path.strip() or not isinstance(listed, list):
            raise ValueError(
                f"cannot read --sweep {text!r:.80}; write it as in GlobalBuffer.size=32768,65536"
            )
        sweeps.setdefault(path.strip(), []).extend(listed)
    return sweeps
