"""Interprets the argument `bits`, and finds the widths that a model gives its own tensors."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from einsmith.frontends.documents import check_known
from einsmith.ir.dtypes import bits_of
from einsmith.mapper.accelerator.architecture import (
    DEFAULT_WORD_BITS,
    OPERANDS,
    Architecture,
    Bytes,
)
from einsmith.mapper.accelerator.nest import MappedNest
from einsmith.mapper.layers import LayerList, NetworkLayer
from einsmith.models.graph import Contraction, Graph, Node

MAX_BITS = 1024


def parse_bits(given: Any) -> dict[str, int]:
    """Reads a width for all operands, or some by name. `"model"` names none."""
    if isinstance(given, str):
        words = re.sub("[,;]", " ", re.sub(r"\s*[=:]\s*", "=", given.lower())).split()
        pairs = [word.partition("=")[::2] for word in words if word != "model"]
        if len(pairs) == 1 and pairs[0][0].isdecimal() and not pairs[0][1]:
            pairs = [(name, pairs[0][0]) for name in OPERANDS]
        if not words or not all(re.fullmatch("[0-9]{1,9}", bits) for _, bits in pairs):
            raise ValueError(
                f"cannot read the bits {given!r:.80}; write in=8,w=4,out=32, or 16, or model"
            )
        listed: list[tuple[str, Any]] = [(name, int(bits)) for name, bits in pairs]
    elif isinstance(given, Mapping):
        listed = [(str(name).lower(), bits) for name, bits in given.items()]
    else:
        listed = [(name, given) for name in OPERANDS]
    widths: dict[str, int] = {}
    for name, bits in listed:
        check_known("bits", "operand", name, OPERANDS)
        if (
            isinstance(bits, bool)
            or not isinstance(bits, Integral)
            or not 1 <= int(bits) <= MAX_BITS
        ):
            raise ValueError(
                f"bits: {name} must be a whole number from 1 to {MAX_BITS}, not {bits!r:.80}"
            )
        if widths.setdefault(name, int(bits)) != bits:
            raise ValueError(f"bits: {name} is given both {widths[name]} and {bits}")
    return widths


class OperandBits:
    """Gives each layer's operands their widths: those asked for, or else a model's own.

    Unasked, only a size in bytes calls for a model's. All designs then have them, so they compare.
    """

    def __init__(self, given: Any, network: LayerList, designs: Iterable[Architecture]) -> None:
        is_model = isinstance(network.source, Graph)
        self._asked = None if given is None else parse_bits(given)
        if self._asked == {} and not is_model:
            raise ValueError("only an ONNX model has bits of its own; write in=8,w=4,out=32")
        self.notes: list[str] = []
        sizes = (memory.size for x in designs for memory in x.memories.values())
        if given is None and is_model and any(isinstance(x, Bytes) for x in sizes):
            self._asked = {}
            self.notes = ["A size is in bytes, so values have the model's own widths; see --bits."]

    def of(self, layer: NetworkLayer, nest: MappedNest) -> tuple[int, ...] | None:
        """Returns the bits of in, w and out."""
        if self._asked is None:
            return None
        node, own = layer.origin, [DEFAULT_WORD_BITS] * 3
        if isinstance(node, Node) and isinstance(node.operator, Contraction):
            factors = sorted(layer.statement.factors, key=lambda x: x.tensor == nest.weights)
            tensors, stored = (
                (factors[0], factors[-1], layer.statement.output),
                node.operator.stored_bits,
            )
            own = [stored.get(x.tensor, bits_of(x.dtype)) for x in tensors]
        return tuple(self._asked.get(x, n) for x, n in zip(OPERANDS, own, strict=True))
