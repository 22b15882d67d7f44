"""Declares the arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from einsmith.frontends.presets import PRESETS

Sizes = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SIZES]...", help="Each index's extent, as in a=53.", show_default=False
    ),
]
PROBLEM_HELP = (
    "Subscripts, index notation or an MIOpenDriver line in quotes, a file of it, "
    f"or one of: {', '.join(PRESETS)}"
)
Problem = Annotated[str, typer.Argument(metavar="PROBLEM", help=f"{PROBLEM_HELP}.")]
Pass = Annotated[
    str | None,
    typer.Option(
        "--pass", help="Of a preset or an MIOpenDriver line: forward, input-grad or filter-grad."
    ),
]
Layout = Annotated[
    str | None,
    typer.Option(
        "--layout",
        help="row-major or column-major; for a convolution, channels-first or channels-last.",
    ),
]
Target = Annotated[
    str, typer.Option(help="Where it runs: cpu, cuda, or as in cuda:sm_90 or hip:gfx942.")
]
DType = Annotated[
    str | None,
    typer.Option(
        "--dtype", help="The element type. By default float64, or an MIOpenDriver line's."
    ),
]
Precision = Annotated[
    str | None,
    typer.Option(help="tf32 lets a GPU round operands; fast lets a CPU use Winograd or the FFT."),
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
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also save a plot: PNG, SVG or PDF.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that einsmith did not write.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")]
