"""Finds a SeeDot program and its parameters on disk."""

from pathlib import Path

from einsmith.files import read_text
from einsmith.models.data.tables import read_array
from einsmith.models.graph import Graph
from einsmith.models.seedot.syntax import MAX_CHARACTERS
from einsmith.models.seedot.trainers import write_program
from einsmith.models.seedot.translate import translate


def read_seedot(path: Path, clips_tanh: bool = False) -> Graph:
    """Reads a graph from a program, its folder, or a trainer's folder."""
    try:
        if path.is_dir():
            programs = sorted(x for x in path.iterdir() if x.suffix.lower() == ".sd")
            if not programs and (written := write_program(path)):
                return translate(written.text, written.parameters.__getitem__, clips_tanh)
            path = _the_program(path, programs)
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None
    if path.exists() and path.suffix.lower() != ".sd":
        kinds = "an .onnx or .tflite file, a .sd file, its folder, or a trainer's folder"
        raise ValueError(f"{path} is no model: give {kinds}")
    text = read_text(path, MAX_CHARACTERS)
    try:
        return translate(
            text, lambda name: read_array(path.with_name(f"{name}.npy")), clips_tanh, str(path)
        )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _the_program(folder: Path, programs: list[Path]) -> Path:
    programs = [x for x in programs if x.name.lower() == "input.sd"] or programs
    if not programs:
        raise ValueError(f"{folder} has no .sd file, nor the files of a ProtoNN or Bonsai trainer")
    if programs[1:]:
        raise ValueError(f"{folder} has {len(programs)} programs; name one, as in {programs[0]}")
    return programs[0]
