"""The element types and the expressions, as the kernels spell them."""

from typing import Any

from einsmith.ir import Expression
from einsmith.ir.dtypes import DType, name_of
from einsmith.targets.epilogues import expression_text

_INFINITY = "infinite()"

_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}


def has_type(dtype: DType) -> bool:
    return name_of(dtype) in _TYPES


def type_name(dtype: DType) -> str:
    return _TYPES[name_of(dtype)]


def epilogue_text(expression: Expression, *spellings: Any) -> str:
    """Returns the expression in the type `Sum`. `spellings` are as for `expression_text`."""
    return expression_text(expression, _INFINITY, *spellings).replace("constant(", "constant<Sum>(")
