"""Runs an exported `model.c` on simulated chips.

An ATmega328P runs in avr8js, a Cortex-M55 in QEMU, and the other cores in Unicorn.
"""

import importlib.util
import io
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from bisect import bisect
from collections import Counter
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
from einsmith.toolchain.errors import BuildError

from .timings import REFILL, TIMINGS

FIRMWARE = Path(__file__).parent
_STRICT = ("-std=c99", "-Wall", "-Wextra", "-Werror")
_LEAN = ("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections")
_FLASH, _RAM, _REGION = 0x6000_0000, 0x7000_0000, 1 << 23


class Simulated(NamedTuple):
    outputs: Array
    flash_bytes: int
    static_bytes: int  # This counts only the model's own.
    stack_bytes: int
    cycles: float  # This is a row's mean. It is an estimate but on an AVR.
    profile: dict[str, float]  # These are the instructions of a row in each function.

    @property
    def instructions(self) -> int:
        return round(sum(self.profile.values()))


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
    if target == "cortex-m55" and not shutil.which("qemu-system-arm"):
        return "apt install qemu-system-arm"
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
    return Simulated(outputs, len(flash), static, result["stack"], np.mean(result["cycles"]), {})


def _image(folder: Path, compiler: Compiler, entry: str, arguments: Sequence[object]) -> bytes:
    flags = ["-ffreestanding", f"-Wl,-T,{FIRMWARE / 'core.ld'}", f"-Wl,--entry={entry}"]
    arguments = [*flags, "-I", folder, folder / "model.c", *arguments]
    if not compiler.is_zig:
        return _linked(compiler, [*arguments, FIRMWARE / "memory.c", "-nostdlib", "-lgcc"])
    try:  # Zig takes many seconds to build a core's run-time library, which few models call.
        return _linked(compiler, [*arguments, FIRMWARE / "memory.c", "-rtlib=none"])
    except BuildError:
        return _linked(compiler, arguments)


def _sizes(sections: Sequence[ElfSection]) -> tuple[int, int]:
    return sum(len(x.content) for x in sections), sum(x.size for x in sections if x.is_writable)


class _Trace:
    """Counts the basic blocks that a core runs."""

    def __init__(self) -> None:
        self._blocks: Counter[tuple[int, int]] = Counter()
        self._jumps = self._next = 0

    def add(self, _: Any, address: int, size: int, __: Any = None) -> None:
        self._blocks[address, size] += 1
        self._jumps += address != self._next
        self._next = address + size

    def read(self, log: Path, text: ElfSection) -> None:
        """Reads QEMU's log, which lists a block's instructions once, and then names each run."""
        blocks, addresses = {}, []
        with log.open() as lines:
            for line in lines:
                if line.startswith(" ---- "):
                    addresses.append(int(line.split()[1], 16))
                elif line.startswith("Trace") and addresses:
                    start, last = int(line.split("/")[1], 16), addresses[-1] - addresses[0]
                    is_long = text.content[start + last - text.address + 1] >= 0xE8
                    blocks[line] = start, last + 2 + 2 * is_long
                    addresses = []
                if line in blocks and not line.endswith(" reset\n"):
                    self.add(None, *blocks[line])

    def totals(self, core: str, image: bytes, rows: int) -> tuple[float, dict[str, float]]:
        """Returns a row's cycles, and its instructions in each function."""
        symbols = ELFFile(io.BytesIO(image)).get_section_by_name(".symtab").iter_symbols()
        functions = (x for x in symbols if x["st_info"]["type"] == "STT_FUNC")
        starts, text = sorted((x["st_value"] & ~1, x.name) for x in functions), _text(image)
        cycles, profile = self._jumps * REFILL, Counter()
        for (address, size), count in self._blocks.items():
            each = TIMINGS[core](text.content[address - _FLASH : address - _FLASH + size])
            cycles += count * sum(each)
            profile[starts[bisect(starts, (address + 1,)) - 1][1]] += count * len(each) / rows
        return cycles / rows, dict(profile)


def _text(image: bytes) -> ElfSection:
    return next(x for x in read_elf(image)[1] if x.address == _FLASH)


def _in_qemu(image: bytes, inputs: Array, like_output: Array, counts: bool) -> Simulated:
    with tempfile.TemporaryDirectory(prefix="einsmith-") as folder:
        Path(folder, "firmware").write_bytes(image)
        Path(folder, "rows").write_bytes(inputs.tobytes())
        board = ["-M", "mps3-an547", "-nodefaults", "-display", "none", "-semihosting"]
        tracing = ["-d", "op_opt,exec,nochain", "-D", "log"] * counts
        command = ["qemu-system-arm", *board, *tracing, "-kernel", "firmware"]
        subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=600)
        written = Path(folder, "results").read_bytes()
        trace = _Trace()
        if counts:
            trace.read(Path(folder, "log"), _text(image))
    outputs = np.frombuffer(written[:-4], like_output.dtype).reshape(len(inputs), -1)
    depth = int.from_bytes(written[-4:], "little")
    totals = trace.totals("cortex-m55", image, len(inputs))
    return Simulated(outputs, *_sizes(read_elf(image)[1]), depth, *totals)


class _Emulator:
    """A core in Unicorn that holds a program, and may count the blocks that it runs."""

    def __init__(self, core: str, image: bytes) -> None:
        import unicorn
        from unicorn import arm_const as arm
        from unicorn import riscv_const as riscv

        self._is_arm = core != "rv32"
        if self._is_arm:
            self.cpu = unicorn.Uc(
                unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS
            )
            self._registers = [getattr(arm, f"UC_ARM_REG_{x}") for x in ("R0", "R1", "SP", "LR")]
        else:
            self.cpu = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
            self._registers = [
                getattr(riscv, f"UC_RISCV_REG_{x}") for x in ("A0", "A1", "SP", "RA")
            ]
        self.entry, self.sections = read_elf(image)
        for start in (_FLASH, _RAM):
            self.cpu.mem_map(start, _REGION)
        for section in self.sections:
            self.cpu.mem_write(section.address, section.content)
        self.trace = _Trace()

    def start_counting(self) -> None:
        from unicorn import UC_HOOK_BLOCK

        self.cpu.hook_add(UC_HOOK_BLOCK, self.trace.add)

    def call(self, function: int, first: int, second: int) -> None:
        stop = _FLASH + _REGION - 4
        values = first, second, _RAM + _REGION, stop | self._is_arm
        for register, value in zip(self._registers, values, strict=True):
            self.cpu.reg_write(register, value)
        self.cpu.emu_start(function, stop)


def on_core(
    core: str,
    folder: Path,
    inputs: Array,
    like_output: Array,
    compiler: Compiler,
    counts: bool = True,
    flags: Sequence[object] = ("-O2",),
) -> Simulated:
    """Runs the model on a 32-bit core, which the compiler builds for."""
    in_place = _is_in_place(folder)
    if core == "cortex-m55":
        image = _image(folder, compiler, "reset", [FIRMWARE / "an547.c", *flags])
        ran = _in_qemu(image, inputs, like_output, counts)
        ports = 0 if in_place else inputs[0].nbytes + like_output.nbytes
        return ran._replace(static_bytes=ran.static_bytes - ports)
    entry, sources = ("locate", [FIRMWARE / "in_place.c"]) if in_place else ("model_run", [])
    image = _image(folder, compiler, entry, [*sources, *flags])
    emulator = _Emulator(core, image)
    cpu, run = emulator.cpu, emulator.entry
    given, taken = _RAM + _REGION // 2, _RAM + _REGION * 3 // 4
    if in_place:
        emulator.call(run, given, 0)
        run, given, taken = struct.unpack("<3I", cpu.mem_read(given, 12))
    if counts:
        emulator.start_counting()
    paint = b"\xa5" * 4096  # What the model leaves of it shows how deep its stack went.
    cpu.mem_write(_RAM + _REGION - len(paint), paint)
    outputs = []
    for row in inputs:
        cpu.mem_write(given, row.tobytes())
        emulator.call(run, given, taken)
        outputs.append(np.frombuffer(cpu.mem_read(taken, like_output.nbytes), like_output.dtype))
    depth = len(cpu.mem_read(_RAM + _REGION - len(paint), len(paint)).lstrip(paint[:1]))
    sizes = _sizes(emulator.sections)
    return Simulated(
        np.array(outputs), *sizes, depth, *emulator.trace.totals(core, image, len(inputs))
    )
