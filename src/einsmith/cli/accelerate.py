"""Describes the `accelerate` command, which `__main__.py` starts without loading the others."""

import subprocess
import sys
from typing import Annotated

import typer


def accelerate(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="A Python file, or -m and a module."),
    ],
    precision: Annotated[
        str | None, typer.Option(help="fast lets PyTorch's convolutions use Winograd or the FFT.")
    ] = None,
) -> None:
    """Run a Python script unchanged, with its contractions and convolutions on our kernels."""
    # This process has loaded NumPy, so the script gets one of its own.
    arguments = ["--precision", precision, *arguments] if precision else arguments
    sys.exit(subprocess.call([sys.executable, "-m", "einsmith", "accelerate", *arguments]))
