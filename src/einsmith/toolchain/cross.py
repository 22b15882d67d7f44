"""Compiles C for another processor, and reads what the result occupies."""

import io
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from einsmith.toolchain.compilers import Compiler, find_compilers, zig_tool
from einsmith.toolchain.errors import BuildError


class CodeSizes(NamedTuple):
    flash: int
    stack: int  # No call goes deeper than this.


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


def measured(
    compiler: Compiler, files: Mapping[str, str], optimisation: str, unseen_stack: int
) -> CodeSizes:
    """Compiles one C file. Flash counts the library routines called, with a chip's own GCC.

    The compiler gives no frame for assembly or a library's routine, so each gets `unseen_stack`.
    """
    is_cross_gcc = compiler.program.name.endswith("-gcc") and len(compiler.command) > 1
    with tempfile.TemporaryDirectory(prefix="einsmith-") as folder:
        built, linked, usage = (Path(folder, x) for x in ("model.o", "linked.o", "model.su"))
        flags = ["-std=c99", optimisation, "-ffreestanding", "-fno-asynchronous-unwind-tables"]
        flags += ["-ffunction-sections", "-fstack-usage", "-c", "-o", str(built)]
        flags += ["-Xclang", "-stack-usage-file", "-Xclang", str(usage)] * compiler.is_zig
        compiler.run([*flags, *write_sources(files, folder)])
        if is_cross_gcc:
            compiler.run([str(built), "-nostdlib", "-r", "-lgcc", "-o", str(linked)])
        flash = _stored_bytes(_elf(linked if is_cross_gcc else built))
        return CodeSizes(flash, _deepest_stack(_calls(_elf(built)), _frames(usage), unseen_stack))


def _elf(path: Path) -> Any:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        return ELFFile(io.BytesIO(path.read_bytes()))
    except ELFError:
        raise BuildError("the compiler wrote no ELF file") from None


def _stored_bytes(elf: Any) -> int:
    """Adds up the code and the constants."""
    from elftools.elf.constants import SH_FLAGS

    kinds = SH_FLAGS.SHF_ALLOC | SH_FLAGS.SHF_WRITE
    held = (x for x in elf.iter_sections() if x["sh_flags"] & kinds == SH_FLAGS.SHF_ALLOC)
    return sum(x["sh_size"] for x in held)


def _stem(function: str) -> str:
    """Drops the suffix of a compiler's clone, which its symbols and its reports spell apart."""
    return function.partition(".")[0]


def _frames(usage: Path) -> Counter[str]:
    frames: Counter[str] = Counter()
    for place, size, _ in (x.rsplit("\t", 2) for x in usage.read_text("utf-8").splitlines()):
        frames |= Counter({_stem(place.rpartition(":")[2]): int(size)})
    return frames


def _calls(elf: Any) -> dict[str, set[str]]:
    """Returns what each function calls, from the relocations of its own section."""
    symbols = list(elf.get_section_by_name(".symtab").iter_symbols())
    owners = {x["st_shndx"]: _stem(x.name) for x in symbols if x["st_info"]["type"] == "STT_FUNC"}
    calls: dict[str, set[str]] = {name: set() for name in owners.values()}
    for section in elf.iter_sections():
        if section["sh_type"] in ("SHT_REL", "SHT_RELA") and (
            name := owners.get(section["sh_info"])
        ):
            for target in (symbols[x["r_info_sym"]] for x in section.iter_relocations()):
                is_outside = target["st_shndx"] == "SHN_UNDEF"
                callee = target.name if is_outside else owners.get(target["st_shndx"])
                calls[name] |= {callee} if callee and callee != name else set()
    return calls


def _deepest_stack(calls: Mapping[str, set[str]], frames: Counter[str], unseen: int) -> int:
    depths: dict[str, int] = {}
    for name in TopologicalSorter(calls).static_order():
        depths[name] = frames[name] + max(map(depths.__getitem__, calls.get(name, ())), default=0)
        depths[name] = depths[name] or unseen
    return max(depths.values())
