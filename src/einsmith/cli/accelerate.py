"""Describes the `accelerate` command, which `__main__.py` starts without loading the others."""

from typing import Annotated

import typer

from einsmith.integrations.switch.script import run_script


def accelerate(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="A Python file, or -m and a module."),
    ],
) -> None:
    """Run a Python script unchanged, with its contractions and convolutions on our kernels."""
    run_script(arguments)
