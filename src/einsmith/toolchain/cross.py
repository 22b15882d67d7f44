"""Compiles C for another processor, and reads what the result occupies."""

import io
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from einsmith.toolchain.compilers import Compiler, find_compilers, zig_tool
from einsmith.toolchain.errors import BuildError


def cross_compilers(gcc: Sequence[str], zig: Sequence[str]) -> list[Compiler]:
    """Returns the chip's own GCC and then Zig, or this machine's compilers if no GCC is named."""
    if not gcc:
        return list(find_compilers())
    found = []
    if path := shutil.which(gcc[0]):
        found.append(Compiler((path, *gcc[1:]), Path(path)))
    if zig and (compiler := zig_tool("cc", *zig, "-fno-sanitize=all", "-g0")):
        found.append(compiler)
    return found


def write_sources(files: Mapping[str, str], folder: str) -> list[str]:
    """Writes the files, and returns the paths of those that are not headers."""
    for name, text in files.items():
        Path(folder, name).write_text(text, encoding="utf-8")
    return [str(Path(folder, name)) for name in files if name.endswith(".c")]


def flash_bytes(compiler: Compiler, files: Mapping[str, str], optimisation: str) -> int:
    """Measures code and constants and, with a chip's own GCC, the library routines called."""
    is_cross_gcc = compiler.program.name.endswith("-gcc") and len(compiler.command) > 1
    with tempfile.TemporaryDirectory(prefix="einsmith-") as folder:
        built = Path(folder, "model.o")
        flags = ["-std=c99", optimisation, "-ffreestanding", "-fno-asynchronous-unwind-tables"]
        linking = ["-nostdlib", "-r", "-lgcc"] if is_cross_gcc else ["-c"]
        compiler.run([*flags, *write_sources(files, folder), *linking, "-o", str(built)])
        return _stored_bytes(built.read_bytes())


def _stored_bytes(image: bytes) -> int:
    """Adds up the sections of an ELF file that a chip holds, but for those that start as zeros."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.constants import SH_FLAGS
    from elftools.elf.elffile import ELFFile

    try:
        sections = ELFFile(io.BytesIO(image)).iter_sections()
    except ELFError:
        raise BuildError("the compiler wrote no ELF file") from None
    held = (x for x in sections if x["sh_flags"] & SH_FLAGS.SHF_ALLOC)
    return sum(x["sh_size"] for x in held if x["sh_type"] != "SHT_NOBITS")
