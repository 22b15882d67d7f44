"""Runs a plan's Fourier transforms on NumPy's pocketfft, which lets go of Python's lock."""

from collections.abc import Mapping

import numpy as np

from einsmith.ir import Access
from einsmith.ir.dtypes import Array, convert
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import evaluated
from einsmith.planning.plan import Plan, Transform
from einsmith.planning.view import index_strides, origin_of
from einsmith.runtime.cpu.numpy_executor import array_at
from einsmith.runtime.heap import raise_thresholds

_WORKING_LINES = 16  # A transform's twiddles and scratch take less than so many lines.


class FftStep:
    def __init__(self, transform: Transform, plan: Plan) -> None:
        (source,), output = transform.factors, transform.output
        others = [index for index in output.indices if index not in transform.along]

        def lines(access: Access, along: str) -> tuple[str, int, Layout]:
            strides = plan.layouts[access.tensor].strides
            steps, indices = index_strides(access, strides), (*others, along)
            shape, pitches = (tuple(x[index] for index in indices) for x in (plan.sizes, steps))
            return access.tensor, origin_of(access, strides), Layout(shape, pitches, access.dtype)

        self._ends = list(map(lines, (source, output), transform.along))
        self._function, self._scale = getattr(np.fft, transform.function), transform.terms[0].scale
        self._length = max(plan.sizes[index] for index in transform.along)
        real = np.finfo(output.dtype).dtype
        self._dtype = real if transform.function == "rfft" else np.result_type(real, np.complex64)
        # Each call would otherwise fault in the memory that pocketfft allocates and frees.
        raise_thresholds(_WORKING_LINES * self._length * self._dtype.itemsize)

    def run(self, addresses: Mapping[str, int], variables: Mapping[str, int]) -> None:
        source, output = (
            array_at(addresses[name] + evaluated(origin, variables), layout)
            for name, origin, layout in self._ends
        )
        self._transform(convert(source, self._dtype), output)

    @np.errstate(all="ignore")  # A later step tests the results.
    def _transform(self, source: Array, output: Array) -> None:
        # With its default scaling NumPy widens float32, and takes several times as long.
        self._function(source, self._length, norm="ortho", out=output)
        if self._scale != 1:
            output *= self._scale
