"""Describes the targets of `quantize`, which change how the C is written but not its results."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class CycleCosts(NamedTuple):
    """Cycles for each unit of work, as benchmarks/fit_cycles.py fits them to simulated cores."""

    core: str  # They hold for this one.
    product: float = 0  # A microkernel does one multiply-add.
    weight: float = 0  # It loads one weight.
    tap: float = 0  # A depthwise kernel does one multiply-add.
    level: float = 0  # Either turns a sum into a level.
    copy: float = 0  # A byte is gathered.
    run: float = 0  # A run of them is started.
    call: float = 0
    maximum: float = 0  # A pooling window takes in one element.
    element: float = 0
    rescaling: float = 0
    loop_product: float = 0  # The rest are the steps of general loops.
    guard: float = 0  # A subscript is tested against the padding.
    dot8: float = 0
    dot16: float = 0
    dot_call: float = 0
    operation: float = 0
    wide: float = 0  # It is an operation on 64 bits.
    division: float = 0


@dataclass(frozen=True)
class Chip:
    name: str
    description: str
    cycles: CycleCosts
    gcc: tuple[str, ...] = ()  # These are its own compiler, and the flags that select it.
    zig: tuple[str, ...] = ()  # These are Zig's flags, if Zig can build for it.
    optimisation: str = "-O2"
    may_be_avr: bool = False  # An AVR's flash needs instructions of its own.
    is_avr: bool = False
    has_dsp: bool = False  # These are Arm's instructions on pairs of 16-bit numbers.
    kernels: Literal["plain", "portable", "dsp", "helium"] = "portable"  # They run the products.
    tile_pixels: int = 1  # The registers hold four sums for each of so many pixels.
    loads_signed_bytes: bool = True  # Otherwise each takes a second instruction.
    unseen_stack: int = 64  # Our assembly, and the compiler's own routines, take at most this.
    most_constant_bytes: int = 1 << 31
    most_array_bytes: int = 1 << 31


class CodeOptions(NamedTuple):
    """How a model's C is to be written."""

    chip: Chip
    name: str
    in_place: bool
    ram: int | None = None  # Speed is given up to stay within it.
    section: str | None = None  # The linker puts the arena there.
    arena: str | None = None  # Models that give their arenas one name share its memory.
    saves_flash: bool = False  # Rescaling is then a call, where it would be inlined.


_CYCLES = {
    "cortex-m4": CycleCosts(
        "a Cortex-M4", product=1.4, weight=0.17, tap=2.6, level=11, copy=0.97, run=8.6, call=210,
        maximum=3.4, element=5.3, rescaling=27, loop_product=7.8, guard=6.2, dot8=3.6, dot16=2.5,
        dot_call=3.5, operation=1.3, wide=29, division=28,
    ),
    "generic": CycleCosts(
        "a Cortex-M4", product=1.7, weight=1.8, tap=2.7, level=25, copy=5.2, run=2.9, call=62,
        maximum=12, element=5.4, rescaling=27, loop_product=9.4, guard=4.7, dot8=8.5, dot16=8,
        dot_call=11, operation=1.3, wide=29, division=26,
    ),
    "cortex-m55": CycleCosts(
        "a Cortex-M55", product=0.15, weight=0.022, tap=1.1, level=5.1, copy=0.35, run=8, call=110,
        maximum=0.68, element=3.5, rescaling=6.3, loop_product=9.6, guard=4, dot8=1.4, dot16=0.9,
        dot_call=1.2, operation=1.2, wide=28, division=7.1,
    ),
    "cortex-m0": CycleCosts(
        "a Cortex-M0", weight=5.4, tap=4.2, level=48, copy=10, run=19, call=170, maximum=15,
        element=6.7, rescaling=54, loop_product=33, guard=2.3, dot8=7.2, dot16=11, dot_call=73,
        operation=2.5, wide=65, division=60,
    ),
    "rv32": CycleCosts(
        "an Ibex core", product=3.3, weight=1.5, tap=4.3, level=24, copy=7.6, maximum=11,
        element=6.1, rescaling=34, loop_product=9.8, guard=4.2, dot8=12, dot16=12, dot_call=2,
        operation=2.1, wide=34, division=32,
    ),
    "avr": CycleCosts(
        "an ATmega", maximum=41, element=31, rescaling=480, loop_product=39, guard=8.9, dot8=15,
        dot16=36, dot_call=14, operation=7.5, wide=650, division=360,
    ),
}  # fmt: skip

CHIPS = {
    chip.name: chip
    for chip in (
        Chip("generic", "any processor", _CYCLES["generic"], may_be_avr=True, tile_pixels=2),
        Chip(
            "avr",
            "an 8-bit AVR",
            _CYCLES["avr"],
            unseen_stack=32,
            gcc=("avr-gcc", "-mmcu=atmega328p"),
            optimisation="-Os",
            may_be_avr=True,
            is_avr=True,
            kernels="plain",
            most_constant_bytes=63 << 10,  # 16-bit pointers reach this much, after the vectors.
            most_array_bytes=(1 << 15) - 1,
        ),
        Chip(
            "cortex-m0",
            "an Arm Cortex-M0",
            _CYCLES["cortex-m0"],
            unseen_stack=112,
            gcc=("arm-none-eabi-gcc", "-mcpu=cortex-m0", "-mthumb"),
            zig=("-target", "thumb-freestanding-eabi", "-mcpu=cortex_m0"),
            loads_signed_bytes=False,
        ),
        Chip(
            "cortex-m4",
            "an Arm Cortex-M4",
            _CYCLES["cortex-m4"],
            gcc=("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb"),
            zig=("-target", "thumb-freestanding-eabi", "-mcpu=cortex_m4"),
            has_dsp=True,
            kernels="dsp",
        ),
        Chip(
            "cortex-m55",
            "an Arm Cortex-M55",
            _CYCLES["cortex-m55"],
            unseen_stack=96,
            gcc=("arm-none-eabi-gcc", "-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard"),
            zig=("-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m55+mve"),
            has_dsp=True,
            kernels="helium",
            tile_pixels=2,
        ),
        Chip(
            "rv32",
            "a 32-bit RISC-V core",
            _CYCLES["rv32"],
            gcc=("riscv64-unknown-elf-gcc", "-march=rv32imc", "-mabi=ilp32"),
            zig=("-target", "riscv32-freestanding-none", "-mcpu=generic_rv32+m+c"),
            tile_pixels=4,
        ),
    )
}


def chip_named(name: object) -> Chip:
    if not isinstance(name, str) or name.lower() not in CHIPS:
        raise ValueError(f"the target is one of {', '.join(CHIPS)}, not {name!r:.80}")
    return CHIPS[name.lower()]
