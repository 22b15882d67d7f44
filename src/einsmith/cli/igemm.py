"""Implements `einsmith igemm`."""

from pathlib import Path
from typing import Annotated

import typer

from einsmith.cli import options
from einsmith.cli.common import note, print_json
from einsmith.files import write_file
from einsmith.frontends.convolution import Pass
from einsmith.frontends.presets import Layer, problem_in
from einsmith.frontends.problem import parse_sizes
from einsmith.targets.gpu.devices import AMD_DEVICES

igemm = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Tunables for MISA, AMD's generator of convolutions in assembly.",
)

_PRECISIONS = {"fp32": "fp32", "fp16": "fp16", "float32": "fp32", "float16": "fp16"}

ArchOption = Annotated[
    str | None,
    typer.Option(
        help=f"One of {', '.join(AMD_DEVICES)}. By default, the file's or else the first."
    ),
]
OriginalOption = Annotated[
    bool, typer.Option("--original", help="Do as AMD's enumerator does, faults included.")
]


@igemm.command()
def configs(
    precision: Annotated[str, typer.Option(help="fp32 or fp16.")] = "fp32",
    is_sorted: Annotated[
        bool, typer.Option("--sorted", help="List them in order of preference.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, print it.")
    ] = None,
    arch: ArchOption = None,
    all_mappings: Annotated[
        bool, typer.Option("--all-mappings", help="Also use the mappings that are off by default.")
    ] = False,
    original: OriginalOption = False,
    as_json: options.Json = False,
) -> None:
    """Enumerate the forward NCHW tunables as a .config file."""
    from einsmith.igemm import enumeration
    from einsmith.igemm.checking import device_for
    from einsmith.igemm.config import config_text

    if precision.lower() not in _PRECISIONS:
        raise ValueError(f"there is no precision {precision!r:.80}; choose from: fp32, fp16")
    precision, device = _PRECISIONS[precision.lower()], device_for(arch)
    tunables = enumeration.list_tunables(precision, device, original, all_mappings)
    if is_sorted:
        tunables = enumeration.in_order_of_preference(tunables, original)
    text = config_text(tunables, device.gfx)
    if output == Path("-"):
        output = None
    if output:
        write_file(output, text.encode())
    if as_json:
        facts = {"file": output and str(output), "precision": precision, "arch": device.gfx}
        print_json(facts | {"count": len(tunables), "tunables": [x.to_dict() for x in tunables]})
    elif output:
        print(f"{output}: {len(tunables)} {precision} tunables for {device.gfx}")
    else:
        print(text, end="")


@igemm.command()
def select(
    problem: Annotated[
        str, typer.Argument(help="An MIOpenDriver line, a file of one, or the preset conv.")
    ],
    sizes: options.Sizes = None,
    path: Annotated[
        Path | None,
        typer.Option(
            "--configs", metavar="FILE", help="By default, what `configs --sorted` lists."
        ),
    ] = None,
    arch: ArchOption = None,
    dtype: Annotated[
        str | None, typer.Option(help="float32 or float16. By default, the line's or the first.")
    ] = None,
    which: options.Pass = None,
    layout: options.Layout = None,
    original: OriginalOption = False,
    every: Annotated[bool, typer.Option("--all", help="Give a line to every tunable.")] = False,
    as_json: options.Json = False,
) -> None:
    """Say which tunables are valid for a convolution, and which to use."""
    from einsmith.cli import igemm_report
    from einsmith.igemm import checking, enumeration, selection
    from einsmith.igemm.validity import Gemm

    layer = _forward_layer(problem, sizes, which, layout)
    dtype = dtype or (layer.command.dtype if layer.command else "float32")
    if dtype.lower() not in _PRECISIONS:
        raise ValueError(f"the tunables are for float32 and float16, not {dtype:.80}; see --dtype")
    gemm = Gemm(layer.convolution, _PRECISIONS[dtype.lower()])
    if path:
        config = checking.read_config(path, arch)
        if config.errors:
            line, message = config.errors[0]
            raise ValueError(f"{path}, line {line}: {message}; `igemm check` lists every error")
        if unchecked := config.sections - len(config.tunables):
            raise ValueError(f"{path} has {unchecked} section(s) of a kind that cannot be judged")
        device, tunables, lines = config.device, [*config.tunables.values()], [*config.tunables]
    else:
        device, lines = checking.device_for(arch), []
        tunables = enumeration.usual_tunables(gemm.precision, device, original)
    if layer.has_bias:
        note("MISA's kernels add no bias, so this is for the convolution alone")
    found = selection.select(tunables, gemm, device, original)
    facts = igemm_report.selection_facts(found, tunables, lines, gemm, device, original)
    if as_json:
        print_json(facts)
    else:
        igemm_report.print_selection(facts, found, every)


def _forward_layer(
    text: str, sizes: list[str] | None, which: str | None, layout: str | None
) -> Layer:
    """Parses a forward convolution, which a transposed one's input gradient also is."""
    problem = problem_in(text, parse_sizes(" ".join(sizes or ())), which, layout)
    if not isinstance(problem, Layer):
        raise ValueError("the tunables are for convolutions: give an MIOpenDriver line")
    if not (layer := next((x for x in problem.each_pass(which) if x.which is Pass.FORWARD), None)):
        fitting = "forward" if problem.text == "conv" else "input-grad"
        raise ValueError(
            "the rules of validity are known only for a convolution's forward pass; "
            f"see --pass {fitting}"
        )
    if any(map(layer.has_channels_last, "xwy")):
        raise ValueError(
            "the rules of validity are known only for NCHW; see --layout channels-first"
        )
    if (rank := len(layer.convolution.image)) > 2:
        raise ValueError(f"MISA's convolutions have two spatial axes, and this has {rank}")
    if not layer.convolution.multiply_adds:
        raise ValueError("a size is 0, so there is nothing to compute")
    return layer


@igemm.command()
def check(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A .config file.")],
    arch: ArchOption = None,
    as_json: options.Json = False,
) -> None:
    """Report a .config file's malformed tunables by line."""
    from einsmith.cli import igemm_report
    from einsmith.igemm.checking import read_config

    facts = igemm_report.check_facts(path, read_config(path, arch))
    (print_json if as_json else igemm_report.print_check)(facts)
    if facts["errors"]:
        raise typer.Exit(1)
