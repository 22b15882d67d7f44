"""Element types: NumPy's own, and bfloat16, which NumPy can hold but not compute with."""

import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = "np.dtype[Any]"
Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

# A record type, so that NumPy moves the bits but refuses arithmetic on them.
BFLOAT16: DType = np.dtype([("bfloat16", np.uint16)])
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
INT64: DType = np.dtype(np.int64)


def as_dtype(given: Any) -> DType:
    """Does what `numpy.dtype` does, and also takes PyTorch's types and bfloat16."""
    if type(given).__module__ == "torch":
        given = str(given).removeprefix("torch.")
    if isinstance(given, str) and given == "bfloat16":
        return BFLOAT16
    dtype = np.dtype(given)
    return BFLOAT16 if dtype.type.__name__ == "bfloat16" else dtype


def name_of(dtype: DType) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name if dtype.isnative else dtype.str


def bits_of(dtype: DType) -> int:
    """Returns a type's width. One of 4 bits takes a byte in NumPy, so only its name tells."""
    width = re.search("[0-9]+", dtype.name)
    return int(width[0]) if width else 8 * dtype.itemsize


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufcO" or dtype == BFLOAT16


def common_type(dtypes: Iterable[DType]) -> DType:
    """Promotes as NumPy does. bfloat16 ranks beside float16, and float32 holds both."""
    distinct = set(dtypes)
    if BFLOAT16 not in distinct:
        return np.result_type(*distinct).newbyteorder("=")
    others = distinct - {BFLOAT16}
    if all(dtype.itemsize == 1 for dtype in others):
        return BFLOAT16
    return np.result_type(FLOAT32, *others)


def can_cast(source: DType, target: DType, casting: Any) -> bool:
    if source == target:
        return True
    if target == BFLOAT16 and casting == "safe":
        return common_type((source, target)) == target
    if BFLOAT16 in (source, target) and casting in ("no", "equiv"):
        return False
    source, target = (FLOAT32 if dtype == BFLOAT16 else dtype for dtype in (source, target))
    return np.can_cast(source, target, casting)


def summed_in(dtype: DType) -> DType:
    """Returns the type of the sums, and of intermediate tensors, for a result of this type."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def convert(array: Array, dtype: DType) -> Array:
    """Does what `astype` does, but copies only if it must, and knows bfloat16."""
    if array.dtype == dtype:
        return array
    if array.dtype == BFLOAT16:
        array = np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(FLOAT32)
    if dtype != BFLOAT16:
        return array.astype(dtype, copy=False)
    single = array.astype(FLOAT32, copy=False)
    bits = single.view(np.uint32).astype(np.uint64)
    to_nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(single), 0x7FC0, to_nearest_even).astype(np.uint16).view(BFLOAT16)


def is_all_finite(array: Array) -> bool:
    """NumPy has no test of its own for bfloat16, so 16-bit floats are widened first."""
    return bool(np.isfinite(convert(array, summed_in(array.dtype))).all())
