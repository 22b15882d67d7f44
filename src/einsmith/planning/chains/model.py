"""What the search asks of a target: rough costs, which take far less time than schedules do."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, Protocol

from einsmith.ir import Access, Sizes
from einsmith.ir.layouts import Layout
from einsmith.planning.view import index_strides


class Strided(NamedTuple):
    """A tensor as one statement goes through it."""

    name: str
    bytes: int
    strides: dict[str, int]  # The fastest index comes first.

    @staticmethod
    def of(access: Access, sizes: Sizes, layout: Layout) -> "Strided":
        steps = index_strides(access, layout.strides).items()
        strides = {x: abs(y) for x, y in sorted(steps, key=lambda x: abs(x[1])) if y}
        return Strided(
            access.tensor, access.dtype.itemsize * prod(map(sizes.__getitem__, strides)), strides
        )


class RoughModel(Protocol):
    """It is made for one type of sums. Cycles are those of one thread."""

    @property
    def cache_bytes(self) -> int:
        """The cache that a thread has to itself."""

    def peak_cycles(self, multiply_adds: int) -> float: ...

    def memory_cycles(self, size: float, run_bytes: float, footprint: float) -> float:
        """Returns the cost of going through `size` bytes, in runs, among `footprint` bytes."""

    def ways(
        self, factors: Sequence[Strided], output: Strided, is_free: bool, sizes: Sizes
    ) -> list[tuple[float, list[str]]]:
        """Returns the cycles of some ways to make a product whose tensors are in cache.

        If the output's layout `is_free`, each comes with the indices that it wants innermost.
        """
