"""The ways to multiply, as data. NVIDIA's lane layouts are in kernels/hardware.cuh."""

from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, name_of
from einsmith.targets.gpu.devices import AMD_DEVICES, VECTOR_BYTES, WAVE, Device
from einsmith.targets.gpu.product import GpuProduct

_WORD, _INT8, _INT32 = np.dtype(np.uint32), np.dtype(np.int8), np.dtype(np.int32)
_SLICE_BYTES = 32  # of K, in an instruction of NVIDIA's on a type narrower than float64
_FLUSHING = ("gfx90a",)  # Their 16-bit matrix instructions take subnormal numbers as zero.


class Mfma(NamedTuple):
    """Adds a `side` x `k` by `k` x `side` product to accumulators that a wave of 64 lanes holds.

    Lane l is in group l / side. Of each operand it gives row (or column) l % side, at as many
    adjacent values of K as the groups leave it. Of the result it has column l % side, and the
    groups take `rows_together` rows each in turn. The figures are from AMD's Matrix Instruction
    Calculator.
    """

    element: DType
    side: int
    k: int
    builtin: str
    cycles: tuple[int, int, int]  # on gfx908, gfx90a and gfx942; 0 where it is missing
    rows_together: int = 4

    def rate(self, device: Device) -> float:
        """Returns the multiply-adds that a compute unit's four matrix cores do in a cycle."""
        cycles = dict(zip(AMD_DEVICES, self.cycles, strict=True)).get(device.gfx)
        return 4 * self.side**2 * self.k / cycles if cycles else 0


MFMAS = (
    Mfma(FLOAT32, 32, 2, "f32_32x32x2f32", (64, 64, 64)),
    Mfma(FLOAT32, 16, 4, "f32_16x16x4f32", (32, 32, 32)),
    Mfma(FLOAT16, 32, 8, "f32_32x32x8f16", (64, 64, 32)),
    Mfma(FLOAT16, 16, 16, "f32_16x16x16f16", (32, 32, 16)),
    Mfma(BFLOAT16, 32, 8, "f32_32x32x8bf16_1k", (0, 64, 32)),
    Mfma(BFLOAT16, 16, 16, "f32_16x16x16bf16_1k", (0, 32, 16)),
    Mfma(BFLOAT16, 32, 4, "f32_32x32x4bf16", (64, 64, 0)),
    Mfma(BFLOAT16, 16, 8, "f32_16x16x8bf16", (32, 32, 0)),
    Mfma(np.dtype(np.float64), 16, 4, "f64_16x16x4f64", (0, 32, 32), rows_together=1),
    Mfma(_INT8, 32, 8, "i32_32x32x8i8", (64, 64, 0)),
    Mfma(_INT8, 16, 16, "i32_16x16x16i8", (32, 32, 0)),
    Mfma(_INT8, 32, 16, "i32_32x32x16_i8", (0, 0, 32)),
    Mfma(_INT8, 16, 32, "i32_16x16x32_i8", (0, 0, 16)),
)


class LaneLayout(NamedTuple):
    """The layout of a warp's lanes over its tile (kernels/store.cuh). The default is NVIDIA's."""

    down: int = 8
    across: int = 4
    adjacent_columns: int = 2
    go_down: bool = False  # Neighbouring lanes differ in their row.

    @property
    def number(self) -> int:
        return self.down * self.across

    def place(self, lane: int) -> tuple[int, int]:
        return (lane % self.down, lane // self.down) if self.go_down else divmod(lane, self.across)


class GpuInstruction(NamedTuple):
    kind: str  # a member of `Instruction` in kernels/elements.cuh
    element: DType  # in shared memory
    register: DType  # as the instruction takes it
    accumulator: DType
    k: int  # of a slice
    rate: float  # of the problem's own multiply-adds, in a cycle on a multiprocessor
    mfma: Mfma | None = None

    @property
    def lanes(self) -> LaneLayout:
        """The lanes' layout. For plain multiply-adds, each half of a wave acts as a warp."""
        if mfma := self.mfma:
            return LaneLayout(mfma.side, WAVE // mfma.side, mfma.rows_together, True)
        return LaneLayout()

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns of one instruction's result, of which a warp's tile is made."""
        if self.mfma:
            return self.mfma.side, self.mfma.side
        return 16, 16 if self.kind == "MMA_8_BIT" else 8  # Bytes are transposed 16 rows at a time.

    def takes_as_it_is(self, dtype: DType) -> bool:
        """Tells whether an operand's bits reach shared memory unchanged."""
        return dtype == self.element or dtype.itemsize == self.element.itemsize == 1

    @property
    def name(self) -> str:
        if mfma := self.mfma:
            return f"{name_of(self.element)} MFMA {mfma.side}x{mfma.side}x{mfma.k}"
        element = "TF32" if self.element == FLOAT32 else name_of(self.element)
        return {
            "FMA": f"{name_of(self.element)} multiply-adds",
            "MMA_FLOAT64": "float64 mma.sync",
            "MMA_TF32": "TF32 mma.sync",
            "WGMMA": f"{element} wgmma",
        }.get(self.kind, f"{element} mma.sync")

    @property
    def real_products(self) -> int:
        return 4 if self.element.kind == "c" else 1


def _mfmas(element: DType, sums: DType, device: Device) -> list[GpuInstruction]:
    """Returns the fastest MFMA of each size. A slice of K gives every lane one vector."""
    usable = [x for x in MFMAS if x.element == element and x.rate(device)]
    fastest = {x.side: x for x in sorted(usable, key=lambda x: x.rate(device))}
    own_k = VECTOR_BYTES // element.itemsize
    return [
        GpuInstruction("MFMA", element, element, sums, WAVE // side * own_k, x.rate(device), x)
        for side, x in fastest.items()
    ]


def _on_tensor_cores(
    kind: str, element: DType, sums: DType, device: Device
) -> list[GpuInstruction]:
    """Returns mma.sync and wgmma for a narrow type. Bytes go at twice the rate of 16 bits."""
    k, rates = _SLICE_BYTES // element.itemsize, {kind: device.rates.mma16}
    rates["WGMMA"] = device.rates.wgmma
    return [GpuInstruction(x, element, _WORD, sums, k, y * k / 16) for x, y in rates.items() if y]


def _on_bytes(product: GpuProduct, device: Device) -> list[GpuInstruction]:
    """Returns the matrix instructions for 8-bit integers, whose sums wrap around at 32 bits."""
    a, b, c = product.dtypes
    if c.itemsize > 4 or any(x.itemsize > 1 or x.kind not in "iu" for x in (a, b)):
        return []
    # AMD's take only signed bytes, but the signs make no difference to a sum's lowest byte.
    on_amd = _mfmas(_INT8, _INT32, device) if a == b == _INT8 or c.itemsize == 1 else []
    return on_amd + _on_tensor_cores("MMA_8_BIT", a if a == b else _INT8, _INT32, device)


def instructions_for(product: GpuProduct, device: Device) -> list[GpuInstruction]:
    """Returns the instructions worth weighing. None loses precision, unless TF32 is allowed."""
    rates, sums = device.rates, product.sum_type
    a, b, _ = product.dtypes
    is_16_bit = a == b and a in (FLOAT16, BFLOAT16) and sums == np.float32
    is_16_bit &= device.gfx not in _FLUSHING or product.allows_tf32
    if is_16_bit and rates.mma16:
        return _on_tensor_cores("MMA_16_BIT", a, sums, device)
    if sums.kind == "b":
        return []
    if on_matrix_cores := _mfmas(a if is_16_bit else sums, sums, device):
        return on_matrix_cores

    parts = 2 if sums.kind == "c" else 1
    is_single = sums.itemsize == 4 * parts
    if is_single and sums.kind != "u" and product.allows_tf32 and rates.tf32:
        mma = GpuInstruction("MMA_TF32", sums, sums, sums, 8, rates.tf32 / parts**2)
        wgmma = mma._replace(kind="WGMMA", rate=rates.wgmma / 2)
        return [mma, wgmma] if wgmma.rate and parts == 1 else [mma]
    plain_rate: float = rates.fma32 if is_single else rates.fma64
    if sums.kind == "u":
        plain_rate = rates.fma32 / (2 if is_single else 8)
    plain = GpuInstruction(
        "FMA", sums, sums, sums, VECTOR_BYTES // sums.itemsize, plain_rate / parts**2
    )
    if sums.kind == "u":
        return [*_on_bytes(product, device), plain]
    if rates.mma64 < plain_rate:
        return [plain]
    # Single precision can go through the double-precision tensor cores too. They are as fast as its
    # own multiply-adds, and leave the issue slots free for moving data.
    double = np.result_type(sums, np.float64)
    wide = GpuInstruction("MMA_FLOAT64", sums, double, double, 8, rates.mma64 / parts**2)
    return [wide, plain] if is_single else [wide]
