"""Defines the command's entry point."""

import sys
from typing import Annotated

import typer

import einsmith
from einsmith.cli.accelerate import accelerate
from einsmith.cli.bench import bench
from einsmith.cli.doctor import doctor
from einsmith.cli.igemm import igemm
from einsmith.cli.kernels import emit, explain, tune
from einsmith.cli.map import map_command
from einsmith.cli.quantize import quantize
from einsmith.frontends.miopen import with_command_quoted

BAD_INPUT = 2

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# All that follows the script's name is the script's own.
app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})(
    accelerate
)
for command in (bench, explain, emit, tune, map_command, quantize, doctor):
    app.command(command.__name__.removesuffix("_command"))(command)
app.add_typer(igemm, name="igemm")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"einsmith {einsmith.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Write the tensor expression; get the fastest code for your hardware."""


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(with_command_quoted(sys.argv[1:]), prog_name="einsmith")
    except (ValueError, TypeError, MemoryError) as error:
        print(f"einsmith: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
