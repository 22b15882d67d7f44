"""Describes tensors to Hopper's copy engine.

The driver wants a map on a multiple of 64 bytes. The bindings' cuTensorMapEncodeTiled has it write
into a new Python object, which is aligned to only 16, so that one function is called directly.
"""

from ctypes import CFUNCTYPE, c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from einsmith.runtime.gpu.driver import api, check
from einsmith.targets.gpu.schedule import TensorMap

_CUDA_VERSION = 12000  # in which the function has this signature
_ENCODE = CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)


@cache
def _encoder() -> Any:
    status, function, _ = api().cuGetProcAddress(b"cuTensorMapEncodeTiled", _CUDA_VERSION, 0)
    return _ENCODE(int(check((status, function), "find cuTensorMapEncodeTiled")))


def encode_map(at: int, layout: TensorMap, address: int) -> Any:
    """Writes the map of the tensor at `address` to host memory `at`, and returns a handle to it."""
    cuda, rank = api(), len(layout.extents)
    status = _encoder()(
        at,
        int(getattr(cuda.CUtensorMapDataType, layout.element)),
        rank,
        address,
        (c_uint64 * rank)(*layout.extents),
        (c_uint64 * (rank - 1))(*layout.strides),
        (c_uint32 * rank)(*layout.box),
        (c_uint32 * rank)(*[1] * rank),
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    check((cuda.CUresult(status),), "describe a tensor to the copy engine")
    return cuda.CUtensorMap(at)
