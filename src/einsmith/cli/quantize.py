"""Implements `einsmith quantize`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from einsmith.cli import options
from einsmith.cli.common import answer
from einsmith.micro.chips import CHIPS

_SIZE = re.compile(r"(\d{1,12}(?:\.\d+(?= ?[km]))?) ?(?:([km])i?)?b?")
_DATA = "A .npy, .csv or .tsv file: a row for each example, perhaps with its label."


def _bytes(option: str, text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise ValueError(f"{option} takes bytes, as in 1500, 2K or 1M, not {text!r:.80}")
    return int(float(match[1]) * {None: 1, "k": 1 << 10, "m": 1 << 20}[match[2]])


def _pairs(texts: list[str]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        given, _, made = map(str.strip, text.partition("="))
        if given and made and given not in pairs:
            pairs[given] = made
        elif text.lower() != "none" or texts[1:]:
            raise ValueError(f"--state takes none, or INPUT=OUTPUT once for each, not {text!r:.80}")
    return pairs


def quantize(
    model: Annotated[
        Path,
        typer.Argument(
            help="An ONNX model, a .tflite file, a SeeDot program or its folder, "
            "or a ProtoNN or Bonsai trainer's folder."
        ),
    ],
    calibrate: Annotated[
        Path | None, typer.Option(help=f"{_DATA} It sets the scales. A quantised file needs none.")
    ] = None,
    test: Annotated[Path | None, typer.Option(help="Rows to score, in the same form.")] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="The label's column: its name, its position from 1, or last. "
            "Repeat it for several answers.",
        ),
    ] = None,
    bits: Annotated[
        str | None, typer.Option(help="8, 16 (the default), or mixed to choose for each tensor.")
    ] = None,
    target: Annotated[str, typer.Option(help=f"One of {', '.join(CHIPS)}.")] = "generic",
    name: Annotated[str, typer.Option(help="Of the files, the function and the macros.")] = "model",
    output: options.Output = Path(),
    scores: Annotated[
        bool, typer.Option("--scores", help="Give the scores instead of the label.")
    ] = False,
    all_outputs: Annotated[
        bool, typer.Option("--all-outputs", help="Give every output of an ONNX model.")
    ] = False,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=OUTPUT",
            help="An ONNX input that is the last call's output, or none. Repeat it for several. "
            "By default, names such as state or h0 decide.",
        ),
    ] = None,
    clip_tanh: Annotated[
        bool, typer.Option("--clip-tanh", help="tanh clips to [-1, 1], as in the SeeDot of 2019.")
    ] = False,
    max_loss: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="The most per cent of labels to change (5 by default), or of an output's spread "
            "to lose (10); for mixed, 0.5.",
        ),
    ] = None,
    ram: Annotated[str | None, typer.Option(help="The most static data, as in 1500 or 2K.")] = None,
    flash: Annotated[str | None, typer.Option(help="The most code and constants.")] = None,
    link: Annotated[
        list[Path] | None, typer.Option(help="A C file with functions that the program calls.")
    ] = None,
    in_place: Annotated[
        bool,
        typer.Option(
            "--in-place", help="Save RAM: keep the input and the output in the model's own memory."
        ),
    ] = False,
    section: Annotated[
        str | None, typer.Option(metavar="NAME", help="The linker's section for that memory.")
    ] = None,
    arena: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Share that memory among the models given this name, such as shared_arena.",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Compile a model to integer C for a microcontroller."""
    from einsmith.micro import model as library

    library.check_destination(output, name, overwrite, model, calibrate, test, *(link or ()))
    width: Any = None if bits is None else {"8": 8, "16": 16}.get(bits, bits.lower())
    quantized = library.quantize(
        model,
        calibrate=calibrate,
        test=test,
        bits=width,
        target=target,
        name=name,
        scores=scores,
        clip_tanh=clip_tanh,
        max_loss=max_loss,
        ram=_bytes("--ram", ram),
        flash=_bytes("--flash", flash),
        link=link or (),
        in_place=in_place,
        label=label,
        all_outputs=all_outputs,
        state=_pairs(state) if state else None,
        section=section,
        arena=arena,
    )
    paths = list(map(str, quantized.export(output, overwrite=overwrite)))
    answer(
        as_json,
        quantized.report | {"files": paths},
        f"{quantized}\n{'wrote':<11} {', '.join(paths)}",
    )
