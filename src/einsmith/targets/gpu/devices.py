"""The hardware as data: one typical card of each architecture, from its maker's whitepapers."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

WARP, WAVE = 32, 64
SECTOR_BYTES = 32
LINE_BYTES = 128  # also one pass over the banks of shared memory
VECTOR_BYTES = 16  # the widest access of one thread
REGISTERS = 64 << 10  # on a multiprocessor
MAX_THREAD_REGISTERS = 255
RESERVED_SHARED_BYTES = 1024  # for each block
MAX_BLOCKS = 2**31 - 1


class Rates(NamedTuple):
    """Multiply-adds that a multiprocessor sustains in a cycle; 0 if it lacks the instruction."""

    fma32: int
    fma64: int
    mma64: int = 0
    tf32: int = 0
    mma16: int = 0
    wgmma: int = 0


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    capability: int  # 80 for sm_80; 0 on AMD's chips
    multiprocessors: int
    gigahertz: float
    gigabytes_per_second: float  # of a copy, counting reads and writes
    l2_bytes: int
    shared_bytes: int  # on a multiprocessor
    resident_threads: int
    rates: Rates
    l2_bytes_per_cycle: int = 36  # for each multiprocessor
    gfx: str = ""  # AMD's name for the architecture
    memory_bytes: int = 0  # It is known only for a card that is at hand.

    @property
    def lanes(self) -> int:
        """The number of lanes in a warp, which AMD calls a wave."""
        return WAVE if self.gfx else WARP

    @property
    def registers(self) -> int:
        """The number of registers on a multiprocessor, which AMD calls a compute unit."""
        return 2 * REGISTERS if self.gfx else REGISTERS

    @property
    def thread_registers(self) -> int:
        """The most that a thread may have. On AMD's chips, any past 256 are only accumulators."""
        return 512 if self.gfx else MAX_THREAD_REGISTERS

    @property
    def issue_rate(self) -> int:
        """How many instructions for 32 lanes a multiprocessor issues in a cycle."""
        return 2 if self.gfx else 4

    @property
    def target(self) -> str:
        return f"hip:{self.gfx}" if self.gfx else f"cuda:sm_{self.capability}"

    @property
    def splits_registers(self) -> bool:
        """Whether half of the registers serve only as MFMA's accumulators."""
        return self.gfx == "gfx908"

    @property
    def architecture(self) -> str:
        """The compiler's name for the architecture. Only `sm_90a` has wgmma."""
        return self.gfx or f"sm_{self.capability}{'a' if self.rates.wgmma else ''}"

    @property
    def copies_async(self) -> bool:
        return self.capability >= 80

    @property
    def block_shared_bytes(self) -> int:
        return self.shared_bytes - self.reserved_shared_bytes

    @property
    def reserved_shared_bytes(self) -> int:
        return 0 if self.gfx else RESERVED_SHARED_BYTES

    @property
    def memory_bytes_per_cycle(self) -> float:
        return self.gigabytes_per_second / self.gigahertz


KIB, MIB = 1 << 10, 1 << 20

_TYPICAL = (
    Device("V100", 70, 80, 1.5, 800, 6 * MIB, 96 * KIB, 2048, Rates(64, 32)),
    Device("T4", 75, 40, 1.5, 260, 4 * MIB, 64 * KIB, 1024, Rates(64, 2)),
    Device("A100", 80, 108, 1.4, 1750, 40 * MIB, 164 * KIB, 2048, Rates(64, 32, 64, 512, 1024)),
    Device("A40", 86, 84, 1.7, 600, 6 * MIB, 100 * KIB, 1536, Rates(128, 2, 0, 256, 512)),
    Device("L40S", 89, 142, 2.5, 750, 96 * MIB, 100 * KIB, 1536, Rates(128, 2, 0, 256, 512)),
    # On Hopper and later, mma.sync reaches about two thirds of wgmma's rate on narrow types.
    Device("H100", 90, 132, 1.75, 3000, 50 * MIB, 228 * KIB, 2048,
           Rates(128, 64, 128, 640, 1280, 2048), l2_bytes_per_cycle=52),
    Device("B200", 100, 148, 1.9, 6800, 126 * MIB, 228 * KIB, 2048,
           Rates(128, 64, 64, 640, 1280), l2_bytes_per_cycle=52),
    Device("RTX 5090", 120, 170, 2.4, 1550, 96 * MIB, 100 * KIB, 1536, Rates(128, 2, 0, 128, 256)),
)  # fmt: skip

# An MI250X is two such devices. An MI300X's L2 is in eight parts, with a larger cache behind them.
AMD_DEVICES = {device.gfx: device for device in (
    Device("MI100", 0, 120, 1.5, 1000, 8 * MIB, 64 * KIB, 2560, Rates(64, 32), 34, "gfx908"),
    Device("MI250X", 0, 110, 1.7, 1350, 8 * MIB, 64 * KIB, 2048, Rates(64, 64), 37, "gfx90a"),
    Device("MI300X", 0, 304, 2.1, 4200, 32 * MIB, 64 * KIB, 2048, Rates(64, 64), 54, "gfx942"),
)}  # fmt: skip

CAPABILITIES = tuple(device.capability for device in _TYPICAL)


def typical_device(capability: int) -> Device:
    """Returns the listed card. An unlisted architecture gets the figures of the one before it."""
    older = [device for device in _TYPICAL if device.capability <= capability]
    if not older:
        raise ValueError(f"sm_{capability} is too old: einsmith needs sm_70 or later")
    if older[-1].capability == capability:
        return older[-1]
    return replace(older[-1], capability=capability, rates=older[-1].rates._replace(wgmma=0))


def device_named(architecture: str) -> Device | None:
    match = re.fullmatch(r"sm_?([0-9]{2,3})a?", architecture)
    return typical_device(int(match[1])) if match and int(match[1]) in CAPABILITIES else None


def amd_device_named(architecture: str) -> Device | None:
    """Returns the chip, ignoring modes as in `gfx90a:sramecc+:xnack-`: our code runs in all."""
    match = re.fullmatch(r"(?:hip:)?(\w+)(?::(?:sramecc|xnack)[-+])*", architecture.strip().lower())
    return AMD_DEVICES.get(match[1]) if match else None
