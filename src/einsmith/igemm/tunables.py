"""Defines one kernel's tunable, and what makes it well formed."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

WAVE = 64
ELEMENT_BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "int4": 4}

Lengths = tuple[int, ...]  # There are two axes of K, then two of M or N.


class Fault(NamedTuple):
    key: str  # It names the field to look at.
    text: str


class Tunable(NamedTuple):
    """One kernel's parameters, with the names and the order that they have in a `.config` file."""

    gemm_m_per_block: int
    gemm_n_per_block: int
    gemm_k_per_block: int
    wave_tile_m: int
    wave_step_m: int
    wave_repeat_m: int
    wave_tile_n: int
    wave_step_n: int
    wave_repeat_n: int
    wave_tile_k: int
    tensor_a_thread_lengths: Lengths
    tensor_a_cluster_lengths: Lengths
    tensor_b_thread_lengths: Lengths
    tensor_b_cluster_lengths: Lengths
    tensor_layout: str
    direction: str
    precision: str
    nxb: int
    nxe: int

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.gemm_m_per_block, self.gemm_n_per_block, self.gemm_k_per_block

    @property
    def wave_rows(self) -> int:
        return self.wave_tile_m * self.wave_step_m * self.wave_repeat_m

    @property
    def wave_columns(self) -> int:
        return self.wave_tile_n * self.wave_step_n * self.wave_repeat_n

    @property
    def waves(self) -> int:
        rows, columns, _ = self.tile
        return (rows // self.wave_rows) * (columns // self.wave_columns)

    @property
    def threads(self) -> int:
        return WAVE * self.waves

    @property
    def filter_vector(self) -> int:
        """Returns the number of elements in one load of the filter, in a forward NCHW kernel."""
        return self.tensor_a_thread_lengths[1]

    @property
    def is_forward_nchw(self) -> bool:
        return (self.direction, self.tensor_layout) == ("fwd", "nchw")

    def bytes_of(self, elements: int) -> int:
        return elements * ELEMENT_BITS[self.precision] // 8

    @property
    def name(self) -> str:
        """Returns the name that MISA gives a kernel that has no optional keys."""
        parts = (
            f"igemm_{self.direction}_gtcx_{self.tensor_layout}_{self.precision}",
            f"bx{self.nxb}_ex{self.nxe}_bt{crossed(*self.tile)}",
            f"wt{crossed(self.wave_tile_m, self.wave_tile_n, self.wave_tile_k)}",
            f"ws{crossed(self.wave_step_m, self.wave_step_n)}",
            f"wr{crossed(self.wave_repeat_m, self.wave_repeat_n)}",
            f"ta{crossed(*self.tensor_a_thread_lengths)}_{crossed(*self.tensor_a_cluster_lengths)}",
            f"tb{crossed(*self.tensor_b_thread_lengths)}_{crossed(*self.tensor_b_cluster_lengths)}",
        )
        return "_".join(parts)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **self._asdict()}


def crossed(*numbers: int) -> str:
    return "x".join(map(str, numbers))


def malformations(tunable: Tunable) -> Iterator[Fault]:
    """Yields what makes a tunable malformed in any direction and layout."""
    rows, columns, tile_k = tunable.tile
    has_whole_waves = True
    for side, size, owned in (("m", rows, tunable.wave_rows), ("n", columns, tunable.wave_columns)):
        if size % owned:
            has_whole_waves = False
            yield Fault(
                f"gemm_{side}_per_block",
                f"gemm_{side}_per_block = {size} is no multiple of "
                f"wave_tile_{side} * wave_step_{side} * wave_repeat_{side} = {owned}",
            )
    if tile_k % tunable.wave_tile_k:
        yield Fault(
            "gemm_k_per_block",
            f"gemm_k_per_block = {tile_k} is no multiple of wave_tile_k = {tunable.wave_tile_k}",
        )
    for tensor, side, size, thread, cluster in (
        ("a", "m", rows, tunable.tensor_a_thread_lengths, tunable.tensor_a_cluster_lengths),
        ("b", "n", columns, tunable.tensor_b_thread_lengths, tunable.tensor_b_cluster_lengths),
    ):
        if has_whole_waves and prod(cluster) != tunable.threads:
            yield Fault(
                f"tensor_{tensor}_cluster_lengths",
                f"tensor_{tensor}_cluster_lengths arranges {prod(cluster)} threads, "
                f"but the {tunable.waves} wave(s) have {tunable.threads}",
            )
        for at, axis, wanted in ((0, "k", tile_k), (2, side, size)):
            if (covered := prod(thread[at : at + 2] + cluster[at : at + 2])) != wanted:
                yield Fault(
                    f"tensor_{tensor}_thread_lengths",
                    f"tensor_{tensor}_thread_lengths times tensor_{tensor}_cluster_lengths covers "
                    f"{covered} along axes {at} and {at + 1}, but gemm_{axis}_per_block = {wanted}",
                )
    yield from _nxb_faults(tunable)


def _nxb_faults(tunable: Tunable) -> Iterator[Fault]:
    nxb, columns = tunable.nxb, tunable.gemm_n_per_block
    if not nxb:
        if tunable.tensor_layout == "nchw":
            yield Fault("nxb", "nxb must be at least 1 for nchw")
        return
    images = tunable.tensor_b_thread_lengths[2] * tunable.tensor_b_cluster_lengths[2]
    if columns % nxb:
        yield Fault("nxb", f"nxb = {nxb} does not divide gemm_n_per_block = {columns}")
    # The columns of wrw are not images.
    elif tunable.direction != "wrw" and columns // nxb % images:
        yield Fault(
            "nxb",
            f"axis 2 of tensor b spans {images} images, which does not divide "
            f"gemm_n_per_block / nxb = {columns // nxb}",
        )
