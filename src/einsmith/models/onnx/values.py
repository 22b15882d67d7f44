"""Holds what is known of each of a file's tensors before the model runs."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo

from einsmith.ir.dtypes import FLOAT32, Array, DType, as_dtype
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Tensor

MAX_LOADED_ELEMENTS = 1 << 12
UNKNOWN = -1


@dataclass(frozen=True)
class OnnxValue:
    tensor: Tensor
    type: onnx.TypeProto  # It can also describe a sequence, or a shape known in part.
    is_constant: bool = False
    trouble: str = ""  # It says why the shape is not known.

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def is_resolved(self) -> bool:
        return UNKNOWN not in self.shape


def shape_in(type_: onnx.TypeProto) -> Shape:
    if not type_.tensor_type.HasField("shape"):
        return (UNKNOWN,)
    dims = type_.tensor_type.shape.dim
    return tuple(max(x.dim_value, UNKNOWN) if x.HasField("dim_value") else UNKNOWN for x in dims)


def dtype_of(element_type: int) -> DType:
    try:
        return as_dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise ValueError(f"element type {element_type} is not known; upgrade onnx") from None


def texts_of(array: Array) -> tuple[str, ...]:
    return tuple(x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat)


def typed(
    name: str, type_: onnx.TypeProto, is_constant: bool = False, trouble: str = ""
) -> OnnxValue:
    element_type = type_.tensor_type.elem_type
    tensor = Tensor(name, shape_in(type_), dtype_of(element_type) if element_type else FLOAT32)
    return OnnxValue(tensor, type_, is_constant, trouble if UNKNOWN in tensor.shape else "")


def tensor_type(dtype: DType, shape: Sequence[int]) -> onnx.TypeProto:
    is_bfloat16 = dtype.names is not None
    code = onnx.TensorProto.BFLOAT16 if is_bfloat16 else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return onnx.helper.make_tensor_type_proto(code, shape)


def constant(name: str, array: Array) -> OnnxValue:
    tensor = Tensor(name, array.shape, as_dtype(array.dtype), array)
    return OnnxValue(tensor, tensor_type(array.dtype, array.shape), is_constant=True)


def stored(name: str, proto: onnx.TensorProto, folder: Path) -> OnnxValue:
    """Returns an initializer. A small one may give a shape, so its elements are read if there."""
    type_ = _stored_type(name, proto)
    if dtype_of(proto.data_type).kind in "biuf" and math.prod(proto.dims) <= MAX_LOADED_ELEMENTS:
        # A node whose shape needs the elements will say that they are missing.
        with suppress(ValueError):
            return constant(name, _elements(proto, folder))
    return typed(name, type_, is_constant=True)


def loaded(name: str, proto: onnx.TensorProto, folder: Path) -> OnnxValue:
    """Returns an initializer with its elements, or raises an error that says why not."""
    type_ = _stored_type(name, proto)
    try:
        array = _elements(proto, folder)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"tensor {name!r:.200} cannot be read: {error}") from None
    return OnnxValue(Tensor(name, array.shape, array.dtype, array), type_, is_constant=True)


def _stored_type(name: str, proto: onnx.TensorProto) -> onnx.TypeProto:
    if any(extent < 0 for extent in proto.dims):
        raise ValueError(f"tensor {name!r} has the shape {tuple(proto.dims)}")
    return onnx.helper.make_tensor_type_proto(proto.data_type, proto.dims)


def _elements(proto: onnx.TensorProto, folder: Path) -> Array:
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        length = math.prod(proto.dims) * dtype_of(proto.data_type).itemsize
        data = _external_bytes(proto, folder, length)
        proto = onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=data)
    array: Array = onnx.numpy_helper.to_array(proto)
    return array


def _external_bytes(proto: onnx.TensorProto, folder: Path, length: int) -> bytes:
    """Reads the data here, since onnx's loader refuses links even within the model's folder."""
    info = ExternalDataInfo(proto)
    location, offset = info.location, info.offset or 0
    where = f"its external data {location!r:.200}"
    if offset < 0 or info.length not in (None, length):
        raise ValueError(f"{where} has an offset or a length that does not fit its shape")
    try:
        path = Path(os.path.realpath(folder / location))
        if not path.is_relative_to(folder.resolve()):
            raise ValueError(f"{where} lies outside the model's folder")
        if not path.is_file():
            raise ValueError(f"{where} is missing; keep that file beside the model")
        if (size := path.stat().st_size) < (end := offset + length):
            raise ValueError(f"{where} is cut short: it has {size:,} bytes, and needs {end:,}")
        return np.fromfile(path, np.uint8, length, offset=offset).tobytes()
    except OSError as error:
        raise ValueError(f"{where} cannot be read: {error.strerror}") from None
