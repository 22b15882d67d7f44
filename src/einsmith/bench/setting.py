"""Describes the device and the element type of one run of the benchmark."""

from typing import NamedTuple

from einsmith.ir.dtypes import DType, as_dtype

OURS = "einsmith"


class Setting(NamedTuple):
    dtype_name: str
    threads: int
    on_gpu: bool = False
    precision: str | None = None
    constant_weights: bool = False

    @property
    def dtype(self) -> DType:
        return as_dtype(self.dtype_name)

    @property
    def reference(self) -> str:
        """Returns the name of the peer whose result checks ours."""
        return "torch" if self.on_gpu else "numpy"
