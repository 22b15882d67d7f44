"""What one run of the benchmark is on, and in which type."""

from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import BFLOAT16, DType, as_dtype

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
        """The peer whose result checks ours."""
        return "torch" if self.on_gpu else "numpy"

    @property
    def tolerance(self) -> float:
        """Half the digits, as a share of the largest result."""
        if self.dtype == BFLOAT16:
            return 2**-3.5
        if self.dtype.kind not in "fc":
            return 0
        return float(np.finfo(np.float16 if self.precision else self.dtype).eps ** 0.5)
