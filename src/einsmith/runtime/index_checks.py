"""Checks the values of a call's index arrays, so that no kernel needs to."""

from typing import Any

import numpy as np

from einsmith.frontends.index_ranges import IndexRange


def check_indices(array: Any, wanted: IndexRange) -> None:
    """Raises an IndexError that names an element out of range. A GPU is waited for."""
    slices = [slice(start, start + count * step, step) for start, count, step in wanted.box]
    part, allowed = array[*slices, ...], wanted.allowed
    if isinstance(part, np.ndarray) and not allowed.start and part.dtype.isnative:
        # Taken as unsigned, a negative number is too large, so one pass tests both ends.
        limit = min(allowed.stop, np.iinfo(part.dtype).max + 1)
        if int(part.view(f"u{part.itemsize}").max()) < limit:
            return
    for end, place_of in ((part.max, part.argmax), (part.min, part.argmin)):
        if (value := int(end())) not in allowed:
            within = np.unravel_index(int(place_of()), tuple(part.shape))
            place = ", ".join(
                str(x.start + x.step * n) for x, n in zip(slices, within, strict=True)
            )
            rule = f"only {allowed.start} to {allowed.stop - 1}" if allowed else "no value"
            raise IndexError(f"{wanted.table}[{place}] is {value}, but {wanted.use} allows {rule}")
