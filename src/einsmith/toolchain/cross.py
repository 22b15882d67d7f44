"""Compiles C for another processor, and reads what the result occupies."""

import shutil
import struct
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from einsmith.toolchain.compilers import Compiler, find_compilers, zig_tool
from einsmith.toolchain.errors import BuildError

_WRITABLE, _ALLOCATED = 1, 2
_NO_CONTENT = 8


class Section(NamedTuple):
    """One that takes up memory when the program runs."""

    name: str
    address: int
    size: int
    is_writable: bool
    content: bytes  # empty where it starts as zeros


def sections_of(elf: bytes) -> list[Section]:
    if elf[:4] != b"\x7fELF" or elf[5] != 1:
        raise BuildError("the compiler wrote no little-endian ELF file")
    word = "I" if elf[4] == 1 else "Q"
    table, step, count, of_names = struct.unpack_from(f"<24x{word * 3}10x3H", elf)[2:]
    headers = [struct.unpack_from(f"<2I4{word}", elf, table + at * step) for at in range(count)]
    names, sections = elf[headers[of_names][4] :], []
    for name_at, kind, flags, address, start, size in headers:
        if flags & _ALLOCATED:
            name = names[name_at : names.index(0, name_at)].decode()
            content = b"" if kind == _NO_CONTENT else elf[start : start + size]
            sections.append(Section(name, address, size, bool(flags & _WRITABLE), content))
    return sections


def cross_compilers(gcc: Sequence[str], zig: Sequence[str]) -> list[Compiler]:
    """The chip's own GCC, then Zig; or with neither named, this machine's."""
    if not gcc:
        return list(find_compilers())
    found = []
    if path := shutil.which(gcc[0]):
        found.append(Compiler((path, *gcc[1:]), Path(path)))
    if zig and (compiler := zig_tool("cc", *zig, "-fno-sanitize=all", "-g0")):
        found.append(compiler)
    return found


def write_sources(files: Mapping[str, str], folder: str) -> list[str]:
    """Gives the paths of those that are not headers."""
    for name, text in files.items():
        Path(folder, name).write_text(text, encoding="utf-8")
    return [str(Path(folder, name)) for name in files if name.endswith(".c")]


def flash_bytes(compiler: Compiler, files: Mapping[str, str], optimisation: str) -> int:
    """Of code and constants and, with a chip's own GCC, the library routines that it calls."""
    is_cross_gcc = compiler.program.name.endswith("-gcc") and len(compiler.command) > 1
    with tempfile.TemporaryDirectory(prefix="einsmith-") as folder:
        built = Path(folder, "model.o")
        flags = ["-std=c99", optimisation, "-ffreestanding", "-fno-asynchronous-unwind-tables"]
        linking = ["-nostdlib", "-r", "-lgcc"] if is_cross_gcc else ["-c"]
        compiler.run([*flags, *write_sources(files, folder), *linking, "-o", str(built)])
        return sum(len(section.content) for section in sections_of(built.read_bytes()))
