"""Describes the targets of `quantize`, which change how the C is written but not its results."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Chip:
    name: str
    description: str
    gcc: tuple[str, ...] = ()  # These are its own compiler, and the flags that select it.
    zig: tuple[str, ...] = ()  # These are Zig's flags, if Zig can build for it.
    optimisation: str = "-O2"
    may_be_avr: bool = False  # An AVR's flash needs instructions of its own.
    is_avr: bool = False
    has_dsp: bool = False  # These are Arm's instructions on pairs of 16-bit numbers.
    kernels: Literal["plain", "portable", "dsp", "helium"] = "portable"  # They run the products.
    tile_pixels: int = 1  # The registers hold four sums for each of so many pixels.
    loads_signed_bytes: bool = True  # Otherwise each takes a second instruction.
    most_constant_bytes: int = 1 << 31
    most_array_bytes: int = 1 << 31


class CodeOptions(NamedTuple):
    """How a model's C is to be written."""

    chip: Chip
    name: str
    in_place: bool


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("generic", "any processor", may_be_avr=True, tile_pixels=2),
        Chip(
            "avr",
            "an 8-bit AVR",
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
            gcc=("arm-none-eabi-gcc", "-mcpu=cortex-m0", "-mthumb"),
            zig=("-target", "thumb-freestanding-eabi", "-mcpu=cortex_m0"),
            loads_signed_bytes=False,
        ),
        Chip(
            "cortex-m4",
            "an Arm Cortex-M4",
            gcc=("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb"),
            zig=("-target", "thumb-freestanding-eabi", "-mcpu=cortex_m4"),
            has_dsp=True,
            kernels="dsp",
        ),
        Chip(
            "cortex-m55",
            "an Arm Cortex-M55",
            gcc=("arm-none-eabi-gcc", "-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard"),
            zig=("-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m55+mve"),
            has_dsp=True,
            kernels="helium",
            tile_pixels=2,
        ),
        Chip(
            "rv32",
            "a 32-bit RISC-V core",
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
