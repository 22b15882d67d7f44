"""Lists the ways to cover a workgroup's tile with matrix instructions.

The figures and their order are those of AMD's MISA and of its enumerator, fronteer/config-tools.
"""

import re
from functools import cache
from typing import NamedTuple

from einsmith.igemm.tunables import WAVE, Tunable

# An entry is macro tile : wave tile : steps : repeats. The enumerator leaves out those with a mark
# unless it is asked for all, and MISA has no instruction for the one with a "!".
_TABLES = {
    "fp32": """
        256x128:64x32x1:1x1:2x2    256x128:32x32x2:2x1:2x2    128x256:32x64x1:1x1:2x2
        128x256:32x32x2:1x2:2x2    256x64:64x16x1:1x1:2x2     256x64:32x32x2:1x1:2x2
        64x256:16x64x1:1x1:2x2     64x256:32x32x2:1x1:2x2     256x32:64x4x1:1x2:2x2
        256x32:32x32x2:1x1:2x1     32x256:4x64x1:2x1:2x2      32x256:32x32x2:1x1:1x2
        256x16:64x4x1:1x1:2x2      16x256:4x64x1:1x1:2x2      128x128:32x32x1:1x1:2x2
        128x128:32x32x2:1x1:2x2    128x128:32x64x1:2x1:1x1?   128x64:32x8x1:1x2:2x2
        128x64:32x32x2:1x1:2x1     64x128:8x32x1:2x1:2x2      64x128:32x64x1:1x1:1x1?
        64x128:64x32x1:1x1:1x1?    64x128:32x32x2:1x1:1x2     128x32:32x8x1:1x1:2x2
        128x32:16x16x4:1x1:2x2     32x128:8x32x1:1x1:2x2      32x128:16x64x1:1x1:1x1?
        32x128:16x16x4:1x1:2x2     64x64:16x16x1:1x1:2x2      64x64:16x16x4:1x1:2x2
        64x64:32x32x2:1x1:1x1      128x16:64x16x1:1x1:1x1     128x16:16x16x4:1x1:2x1
        16x128:16x64x1:1x1:1x1     16x128:16x16x4:1x1:1x2     64x32:32x8x1:1x2:1x1
        64x32:16x16x4:1x1:2x1      32x64:8x32x1:2x1:1x1       32x64:16x16x4:1x1:1x2
        32x32:16x16x1:1x1:1x1      32x32:16x16x4:1x1:1x1      64x16:64x4x1:1x1:1x1
        64x16:16x16x4:1x1:1x1      16x64:4x64x1:1x1:1x1       16x64:16x16x4:1x1:1x1?
        16x64:16x16x4:1x1:1x2      64x16:64x4x1:1x2:1x1       16x64:4x64x1:2x1:1x1
        64x8:64x4x1:1x1:1x1        8x64:4x64x1:1x1:1x1        32x16:32x8x1:1x1:1x1
        32x16:16x16x4:1x1:1x1      16x32:8x32x1:1x1:1x1       16x32:16x16x4:1x1:1x1
        32x16:32x8x1:1x2:1x1       16x32:8x32x1:2x1:1x1       64x4:64x4x1:1x1:1x1
        4x64:4x64x1:1x1:1x1        16x16:16x16x1:1x1:1x1      16x16:16x16x4:1x1:1x1
    """,
    "fp16": """
        256x128:64x32x4:1x1:2x2    256x128:32x32x8:2x1:2x2?   128x256:32x64x4:1x1:2x2
        128x256:32x32x8:1x2:2x2?   256x64:64x16x4:1x1:2x2     128x128:32x32x4:1x1:2x2
        128x128:32x32x8:1x1:2x2?   128x128:16x16x16:2x2:2x2?  128x128:32x64x4:2x1:1x1?
        64x256:16x64x4:1x1:2x2     64x256:32x64x4:1x2:1x1?    64x256:32x32x8:1x1:2x2?
        256x32:64x4x4:1x2:2x2      128x64:16x16x16:2x1:2x2?   128x64:32x8x4:1x2:2x2
        64x128:8x32x4:2x1:2x2      64x128:32x64x4:1x1:1x1?    64x128:64x32x4:1x1:1x1?
        64x128:32x32x8:1x2:1x1!    32x256:4x64x4:2x1:2x2      256x16:64x4x4:1x1:2x2
        128x32:32x8x4:1x1:2x2      64x64:16x16x4:1x1:2x2      64x64:16x16x16:1x1:2x2?
        64x64:16x16x16:2x2:1x1?    32x128:8x32x4:1x1:2x2      32x128:16x64x4:1x1:1x1?
        16x256:4x64x4:1x1:2x2      128x16:64x16x4:1x1:1x1     64x32:32x8x4:1x2:1x1
        32x64:8x32x4:2x1:1x1       16x128:16x64x4:1x1:1x1     64x16:64x4x4:1x1:1x1
        64x16:64x4x4:1x2:1x1?      32x32:16x16x4:1x1:1x1      32x32:16x16x16:1x1:1x1?
        16x64:4x64x4:1x1:1x1       16x64:4x64x4:2x1:1x1?      64x8:64x4x4:1x1:1x1
        32x16:32x8x4:1x1:1x1       32x16:32x8x4:1x2:1x1       16x32:8x32x4:1x1:1x1
        16x32:8x32x4:2x1:1x1       8x64:4x64x4:1x1:1x1        64x4:64x4x4:1x1:1x1
        16x16:16x16x4:1x1:1x1      4x64:4x64x4:1x1:1x1
    """,
}
PRECISIONS = tuple(_TABLES)

# The enumerator prefers macro tiles in this order.
TILE_ORDER = (
    (256, 128), (128, 256), (64, 256), (128, 128), (256, 64), (32, 256), (64, 128), (128, 64),
    (256, 32), (16, 256), (32, 128), (64, 64), (128, 32), (256, 16), (16, 128), (32, 64), (64, 32),
    (128, 16), (16, 64), (32, 32), (64, 16), (8, 64), (16, 32), (32, 16), (64, 8), (4, 64),
    (16, 16), (64, 4),
)  # fmt: skip


class WaveMapping(NamedTuple):
    gemm_m_per_block: int
    gemm_n_per_block: int
    wave_tile_m: int
    wave_tile_n: int
    wave_tile_k: int
    wave_step_m: int
    wave_step_n: int
    wave_repeat_m: int
    wave_repeat_n: int

    @property
    def threads(self) -> int:
        rows = self.wave_tile_m * self.wave_step_m * self.wave_repeat_m
        columns = self.wave_tile_n * self.wave_step_n * self.wave_repeat_n
        return WAVE * self.gemm_m_per_block * self.gemm_n_per_block // (rows * columns)


@cache
def _marks(precision: str) -> dict[WaveMapping, str]:
    return {
        WaveMapping(*map(int, re.findall(r"\d+", entry))): entry.lstrip("0123456789x:")
        for entry in _TABLES[precision].split()
    }


def mappings(precision: str, every: bool = False) -> list[WaveMapping]:
    return [mapping for mapping, mark in _marks(precision).items() if every or not mark]


def has_known_mapping(tunable: Tunable) -> bool:
    """Tells whether MISA is known to take the mapping. Its own table has more than this one."""
    mapping = WaveMapping(*(getattr(tunable, key) for key in WaveMapping._fields))
    return _marks(tunable.precision).get(mapping, "!") != "!"
