"""A product in a semiring as a program in index notation, which PyTorch can record."""

from collections.abc import Sequence
from typing import Any

from einsmith.ir.dtypes import as_dtype, name_of
from einsmith.ir.semirings import Semiring
from einsmith.pytorch.operations import NotationOperation
from einsmith.pytorch.program import apply


def product_in_semiring(
    semiring: Semiring, subscripts: str, tensors: Sequence[Any], dtype: Any
) -> Any:
    """`subscripts` has one symbol for each axis."""
    *inputs, output = ([f"i{ord(x)}" for x in y] for y in subscripts.replace("->", ",").split(","))
    named = {f"x{at}": x.to(dtype) for at, x in enumerate(tensors)}
    sizes = {
        x: n for y, z in zip(inputs, tensors, strict=True) for x, n in zip(y, z.shape, strict=True)
    }
    factors = [f"{name}[{','.join(x)}]" for name, x in zip(named, inputs, strict=True)]
    value = f" {semiring.times} ".join(factors)
    if reduced := [n for x, n in sizes.items() if x not in output]:
        value = f"{semiring.reduction}({value})"
    if semiring.zero == 0 and any(n == 0 for n in reduced):
        value = f"max({value}, 0)"
    text, type_name = f"out[{','.join(output)}] = {value}", name_of(as_dtype(dtype))
    operation = NotationOperation(
        text, type_name, tuple(named), ("out",), tuple(sizes), (), None, False
    )
    return apply(operation, sizes, named)["out"]
