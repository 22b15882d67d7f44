"""Describes the targets of `quantize`, which change how the C is written but not its results."""

from dataclasses import dataclass
from typing import NamedTuple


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
    most_constant_bytes: int = 1 << 31
    most_array_bytes: int = 1 << 31


class CodeOptions(NamedTuple):
    """How a model's C is to be written."""

    chip: Chip
    name: str
    in_place: bool


def _cortex(core: str, has_dsp: bool = False) -> Chip:
    gcc = ("arm-none-eabi-gcc", f"-mcpu=cortex-{core}", "-mthumb")
    zig = ("-target", "thumb-freestanding-eabi", f"-mcpu=cortex_{core}")
    return Chip(f"cortex-{core}", f"an Arm Cortex-{core.upper()}", gcc, zig, has_dsp=has_dsp)


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("generic", "any processor", may_be_avr=True),
        Chip(
            "avr",
            "an 8-bit AVR",
            gcc=("avr-gcc", "-mmcu=atmega328p"),
            optimisation="-Os",
            may_be_avr=True,
            is_avr=True,
            most_constant_bytes=63 << 10,  # 16-bit pointers reach this much, after the vectors.
            most_array_bytes=(1 << 15) - 1,
        ),
        _cortex("m0"),
        _cortex("m4", has_dsp=True),
    )
}


def chip_named(name: object) -> Chip:
    if not isinstance(name, str) or name.lower() not in CHIPS:
        raise ValueError(f"the target is one of {', '.join(CHIPS)}, not {name!r:.80}")
    return CHIPS[name.lower()]
