"""Checks the values of a call's index arrays, so that no kernel needs to."""

from typing import Any

import numpy as np

from einsmith.frontends.index_ranges import IndexRange
from einsmith.ir.dtypes import DType


class IndexCheck:
    def __init__(self, wanted: IndexRange, dtype: DType) -> None:
        self._wanted, self._allowed = wanted, wanted.allowed
        self._slices = [slice(start, start + n * step, step) for start, n, step in wanted.box]
        # Taken as unsigned, a negative number is too large, so one pass can test both ends.
        self._unsigned = np.dtype(f"u{dtype.itemsize}")
        self._limit = 0 if self._allowed.start > 0 else min(self._allowed.stop, np.iinfo(dtype).max)

    def __call__(self, array: Any) -> None:
        """Raises an IndexError that names an element out of range. A GPU is waited for."""
        part, allowed = array[*self._slices, ...], self._allowed
        if type(part) is np.ndarray and int(part.view(self._unsigned).max()) < self._limit:
            return
        for end, place_of in ((part.max, part.argmax), (part.min, part.argmin)):
            if (value := int(end())) not in allowed:
                within = np.unravel_index(int(place_of()), tuple(part.shape))
                place = [x.start + x.step * n for x, n in zip(self._slices, within, strict=True)]
                element = f"{self._wanted.table}[{', '.join(map(str, place))}]"
                rule = f"only {allowed.start} to {allowed.stop - 1}" if allowed else "no value"
                axis = f"axis {self._wanted.axis} of {self._wanted.tensor}"
                raise IndexError(f"{element} is {value}, but {axis} allows {rule}")
