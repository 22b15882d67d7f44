"""Runs an exported `model.c` on simulated chips: an ATmega328P in avr8js, a Cortex-M in Unicorn."""

import importlib.util
import io
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from einsmith.ir.dtypes import Array, DType
from einsmith.micro.chips import CHIPS
from einsmith.toolchain.compilers import Compiler
from einsmith.toolchain.cross import cross_compilers

FIRMWARE = Path(__file__).parent
_STRICT = ("-std=c99", "-Wall", "-Wextra", "-Werror")
_LEAN = ("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections")
_RAM, _REGION = 0x2000_0000, 1 << 23


class Simulated(NamedTuple):
    outputs: Array
    counts: list[int]  # These are cycles on an AVR, and instructions on a Cortex-M.
    flash_bytes: int
    static_bytes: int  # This counts only the model's own.
    stack_bytes: int


class ElfSection(NamedTuple):
    address: int
    size: int
    is_writable: bool
    content: bytes  # It is empty if the section starts as zeros.


def read_elf(image: bytes) -> tuple[int, list[ElfSection]]:
    """Returns the entry point, and the sections that occupy memory when the program runs."""
    elf = ELFFile(io.BytesIO(image))
    return elf["e_entry"], [
        ElfSection(
            x["sh_addr"],
            x["sh_size"],
            bool(x["sh_flags"] & SH_FLAGS.SHF_WRITE),
            b"" if x["sh_type"] == "SHT_NOBITS" else x.data(),
        )
        for x in elf.iter_sections()
        if x["sh_flags"] & SH_FLAGS.SHF_ALLOC
    ]


def _node(*arguments: str, text: str = "") -> subprocess.CompletedProcess[str]:
    """Runs Node.js, which also looks for avr8js in the virtual environment."""
    paths = [os.environ.get("NODE_PATH", ""), str(Path(sys.prefix, "node_modules"))]
    environment = os.environ | {"NODE_PATH": os.pathsep.join(filter(None, paths))}
    command = ["node", *arguments]
    return subprocess.run(command, input=text, env=environment, capture_output=True, text=True)


@cache
def lacking(target: str) -> str | None:
    """Returns what to install, if the target cannot be simulated here."""
    if target != "avr":
        has_compiler = cross_compilers(CHIPS[target].gcc, CHIPS[target].zig)
        is_ready = has_compiler and importlib.util.find_spec("unicorn")
        return None if is_ready else "pip install ziglang unicorn"
    if not (shutil.which("avr-gcc") and shutil.which("node")):
        return "apt install gcc-avr avr-libc npm"
    has_simulator = not _node("--eval", "require('avr8js')").returncode
    return None if has_simulator else f"npm install --prefix {sys.prefix} avr8js"


def _linked(compiler: Compiler, arguments: Sequence[object]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="einsmith-") as folder:
        built = Path(folder, "firmware.elf")
        compiler.run([*_STRICT, *_LEAN, *map(str, arguments), "-o", str(built)])
        return built.read_bytes()


def _is_in_place(folder: Path) -> bool:
    """Tells whether the model keeps its input and output in its own memory."""
    return "#define MODEL_IN_PLACE" in (folder / "model.h").read_text(encoding="utf-8")


def on_avr(folder: Path, inputs: Array, output_type: DType, optimisation: str = "-Os") -> Simulated:
    compiler = cross_compilers(CHIPS["avr"].gcc, CHIPS["avr"].zig)[0]
    sources = (FIRMWARE / "avr.c", folder / "model.c")
    _, sections = read_elf(_linked(compiler, [optimisation, "-flto", "-I", folder, *sources]))
    flash = b"".join(x.content for x in sorted(sections, key=lambda section: section.address))
    job = json.dumps({"flash": flash.hex(), "input": inputs.tobytes().hex()})
    done = _node(str(FIRMWARE / "avr.js"), text=job)
    done.check_returncode()
    result = json.loads(done.stdout)
    outputs = np.frombuffer(bytes.fromhex(result["output"]), output_type).reshape(len(inputs), -1)
    ports = 0 if _is_in_place(folder) else inputs[0].nbytes + outputs[0].nbytes
    static = sum(x.size for x in sections if x.is_writable) - ports
    return Simulated(outputs, result["cycles"], len(flash), static, result["stack"])


def on_cortex(
    folder: Path,
    inputs: Array,
    like_output: Array,
    compiler: Compiler,
    counts_instructions: bool = True,
    optimisation: str = "-O2",
) -> Simulated:
    import unicorn
    from unicorn import arm_const as arm

    flags = [optimisation, "-ffreestanding", f"-Wl,-T,{FIRMWARE / 'cortex.ld'}", folder / "model.c"]
    runtime = [] if compiler.is_zig else [FIRMWARE / "memory.c", "-nostdlib", "-lgcc"]
    if in_place := _is_in_place(folder):
        flags += ["-I", folder, FIRMWARE / "in_place.c"]
    flags += [f"-Wl,--entry={'locate' if in_place else 'model_run'}"]
    entry, sections = read_elf(_linked(compiler, [*flags, *runtime]))
    cpu = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
    for start in (0, _RAM):
        cpu.mem_map(start, _REGION)
    for section in sections:
        cpu.mem_write(section.address, section.content)
    given, taken, stack, stop = (
        _RAM + _REGION // 2,
        _RAM + _REGION * 3 // 4,
        _RAM + _REGION,
        _REGION - 4,
    )
    counts: list[int] = []

    def call(function: int, first: int, second: int) -> None:
        for register, value in (("R0", first), ("R1", second), ("SP", stack), ("LR", stop | 1)):
            cpu.reg_write(getattr(arm, f"UC_ARM_REG_{register}"), value)
        cpu.emu_start(function, stop)

    @cache
    def instructions_in(address: int, size: int) -> int:
        """Counts a block's Thumb instructions. One that starts with 11101 or more has 32 bits."""
        halves, found = iter(struct.unpack(f"<{size // 2}H", cpu.mem_read(address, size))), 0
        for half in halves:
            found += 1
            if half >= 0xE800:
                next(halves)
        return found

    def count(_: Any, address: int, size: int, __: Any) -> None:
        counts[-1] += instructions_in(address, size)

    if in_place:
        call(entry, given, 0)
        entry, given, taken = struct.unpack("<3I", cpu.mem_read(given, 12))
    if counts_instructions:
        cpu.hook_add(unicorn.UC_HOOK_BLOCK, count)
    paint = b"\xa5" * 4096  # What the model leaves of it shows how deep its stack went.
    cpu.mem_write(stack - len(paint), paint)
    outputs = []
    for row in inputs:
        counts.append(0)
        cpu.mem_write(given, row.tobytes())
        call(entry, given, taken)
        outputs.append(np.frombuffer(cpu.mem_read(taken, like_output.nbytes), like_output.dtype))
    depth = len(cpu.mem_read(stack - len(paint), len(paint)).lstrip(paint[:1]))
    flash, static = (
        sum(len(x.content) for x in sections),
        sum(x.size for x in sections if x.is_writable),
    )
    return Simulated(np.array(outputs), counts, flash, static, depth)
