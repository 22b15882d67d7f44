"""Finds which keys each query sees: from an Attention node, or from the mask before a Softmax."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import nan

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Contraction, Node, Tensor
from einsmith.models.graph.redundancy import Mask
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.inference import fold
from einsmith.models.onnx.repeats import CONVERSIONS, RESHAPES
from einsmith.models.onnx.values import OnnxValue, constant

MAX_MASK_ELEMENTS = 1 << 26
MAX_QUERIES = 1 << 22

_MAX_DEPTH = 100  # This limits the chain of nodes that computes a mask.
_MAX_PATH = 12  # This limits the nodes between a product and its softmax.
_HIDING = -1e4  # BERT and GPT-2 use this for minus infinity. No milder value is in use.
_PADDING_MASK = "attention_mask"  # In Transformers, this input is 1 at each real token.
_WITH_BFLOAT16 = "biufV"  # These are NumPy's kinds of number.
_PRODUCTS = ("MatMul", "Einsum", "com.microsoft.FusedMatMul")


class _DependsOnData(Exception):
    """The value is not known before the model runs."""


class Masks:
    """Finds masks. `steps` has each output with its writer, and `load` reads a stored tensor."""

    def __init__(
        self,
        steps: Sequence[tuple[OnnxCall, OnnxValue]],
        results: Sequence[Tensor],
        load: Callable[[Tensor], OnnxValue | None],
    ) -> None:
        self.notes: list[str] = []
        self._steps, self._load = steps, load
        self._writers = {output.tensor: call for call, output in reversed(steps)}
        readers = {id(call): call for call, _ in steps if call.kind not in ("Shape", "Size")}
        self._uses = Counter([*results, *(x.tensor for y in readers.values() for x in y.reads)])
        self._numbers: dict[Hashable, int] = {}
        self._recipes: dict[Tensor, int] = {}
        self._known: dict[Hashable, Mask] = {}

    def applied_to(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """Gives its mask to each product that writes scores, or reads their softmax."""
        nodes = list(nodes)
        scores, weights = self._find({x: node for node in nodes for x in node.outputs})
        for node in nodes:
            if isinstance(product := node.operator, Contraction):
                statement = product.statement
                read = zip(node.inputs, statement.factors, strict=False)
                found = [(scores.get(node.outputs[0]), node.outputs[0], statement.output)]
                found += [(weights.get(tensor), tensor, access) for tensor, access in read]
                for mask, tensor, access in found:
                    indices = tuple(map(str, access.subscripts[-2:]))
                    if mask and tuple(map(product.sizes.get, indices)) == tensor.shape[-2:]:
                        masked = replace(product, mask=mask, masked_indices=indices)
                        node = replace(node, operator=masked)
            yield node

    def _find(self, nodes: Mapping[Tensor, Node]) -> tuple[dict[Tensor, Mask], dict[Tensor, Mask]]:
        """Takes the node that writes each tensor. Returns the masks of scores and of weights."""
        scores: dict[Tensor, Mask] = {}
        weights: dict[Tensor, Mask] = {}
        for call, output in self._steps:
            values = (*call.reads, output)
            if not (call.optional(0) and all(x.is_resolved and x.tensor.size for x in values)):
                continue
            tensor, node = output.tensor, nodes.get(output.tensor)
            if call.kind == "Attention":
                is_mapped = node and isinstance(node.operator, Contraction)
                if node and is_mapped and (mask := self._of_attention(call)):
                    weights[node.inputs[0]] = mask
                    is_raw = call.attribute("qk_matmul_output_mode", 0) < 2
                    if not (is_raw and any(call.proto.output[3:])):
                        scores[nodes[node.inputs[0]].inputs[0]] = mask
            elif call.kind == "Softmax" and _is_on_last_axis(call):
                mask, product = self._before_softmax(call.input(0))
                weights |= {tensor: mask} if mask else {}
                scores |= {product: mask} if mask and product else {}
            elif (kept := self._zeros_kept(call, output)) and kept.tensor in weights:
                weights[tensor] = weights[kept.tensor]
        return scores, weights

    def _zeros_kept(self, call: OnnxCall, output: OnnxValue) -> OnnxValue | None:
        """Returns the input whose zeros are the output's too."""
        kept = call.input(0) if call.kind in RESHAPES | CONVERSIONS | {"Mul", "Div"} else None
        if call.kind == "Where" and self._number(call.input(1)) == 0:
            kept = call.optional(2)  # PyTorch clears the rows that see nothing.
        return kept if kept and kept.shape[-2:] == output.shape[-2:] else None

    def _of_attention(self, call: OnnxCall) -> Mask | None:
        queries, offset = call.input(0).shape[-2], 0
        keys = call.input(1).shape[-2]
        if past := call.optional(4):
            offset = past.shape[-2]
            keys += offset
        elif filled := call.optional(6):
            lengths = filled.tensor.values
            keys = keys if lengths is None else min(keys, int(lengths.max(initial=0)))
            offset = keys - queries
        left, right = (call.attribute(f"{x}_window_size", -1) for x in ("left", "right"))
        right = 0 if call.attribute("is_causal") else right
        mask = None
        if queries > MAX_QUERIES:
            self._note(call, f"it has over {MAX_QUERIES:,} queries, which is the limit")
        elif max(left, right) >= 0 or call.optional(6):
            mask = _band(queries, keys, offset, left, right)
        if (given := call.optional(3)) and queries <= MAX_QUERIES:
            hides = np.logical_not if given.tensor.dtype.kind == "b" else _is_hiding
            mask = _both(mask, self._evaluated(call, given, hides, (queries, keys)))
        return mask

    def _before_softmax(self, value: OnnxValue) -> tuple[Mask | None, Tensor | None]:
        """Returns the mask, and the product's result if nothing else needs the hidden scores."""
        path = next(self._paths_to_product(value, 0), None)
        mask, shape = None, value.shape[-2:]
        for call, onward in path or ():
            if call.kind == "Tanh":  # A soft cap would bring hidden scores back.
                break
            if call.kind == "Add":
                added = call.input(int(call.input(0) is onward))
                mask = _both(mask, self._evaluated(call, added, _is_hiding, shape))
            elif call.kind == "Where":
                is_kept_if_true = call.input(1) is onward
                if self._number(call.input(2 if is_kept_if_true else 1)) <= _HIDING:
                    hides = np.logical_not if is_kept_if_true else np.asarray
                    mask = _both(mask, self._evaluated(call, call.input(0), hides, shape))
        if not path or any(self._uses[x.tensor] > 1 for x in (value, *(y for _, y in path))):
            return mask, None
        return mask, path[-1][1].tensor

    def _paths_to_product(
        self, value: OnnxValue, depth: int
    ) -> Iterator[list[tuple[OnnxCall, OnnxValue]]]:
        """Yields the nodes from `value` back to a product, each with the input that leads on."""
        call = self._writers.get(value.tensor)
        if call and call.kind in _PRODUCTS:
            yield []
        elif call and depth < _MAX_PATH:
            inputs = {"Add": call.reads, "Mul": call.reads, "Where": call.reads[1:]}
            passes = call.kind in RESHAPES | CONVERSIONS | {"Div", "Tanh"}
            for onward in inputs.get(call.kind, call.reads[:1] * passes):
                if not onward.is_constant and onward.shape[-2:] == value.shape[-2:]:
                    for rest in self._paths_to_product(onward, depth + 1):
                        yield [(call, onward), *rest]

    def _number(self, value: OnnxValue) -> float:
        """Returns NaN unless the value is one constant number."""
        try:
            if value.tensor.size == 1:
                self._recipe(value, 0)
                return float(self._elements(value, {}).item())
        except (_DependsOnData, ValueError, TypeError):
            pass
        return nan

    def _evaluated(
        self, call: OnnxCall, value: OnnxValue, hides: Callable[[Array], Array], shape: Shape
    ) -> Mask | None:
        """Evaluates a mask. Each layer may compute the same one, so it is cached by its recipe."""
        try:
            key = self._recipe(value, 0), hides, shape
            if key not in self._known:
                self._known[key] = _of_elements(hides(self._elements(value, {})), *shape)
            return self._known[key]
        except _DependsOnData:
            return None
        except (ValueError, TypeError) as error:
            self._note(call, str(error))
            return None

    def _note(self, call: OnnxCall, cause: str) -> None:
        if not self.notes:
            self.notes.append(f"Whatever {call.place} masks is counted too, since {cause}.")

    def _recipe(self, value: OnnxValue, depth: int) -> int:
        """Returns a number that values share if they are computed in the same way."""
        tensor, call = value.tensor, self._writers.get(value.tensor)
        if tensor not in self._recipes:
            key: Hashable = tensor
            if tensor.values is not None:
                key = tensor.shape, tensor.dtype, tensor.values.tobytes()
            elif call and call.kind != "Constant" and value.is_resolved and depth < _MAX_DEPTH:
                inputs = [x and self._recipe(x, depth + 1) for x in call.operands]
                attributes = [x.SerializeToString() for x in call.proto.attribute]
                place = list(call.proto.output).index(tensor.name) if call.kind == "Split" else 0
                key = call.kind, place, tensor.dtype, *attributes, *inputs
            elif depth >= _MAX_DEPTH or not (value.is_constant or tensor.name == _PADDING_MASK):
                raise _DependsOnData
            self._recipes[tensor] = self._numbers.setdefault(key, len(self._numbers))
        return self._recipes[tensor]

    def _elements(self, value: OnnxValue, done: dict[Tensor, Array]) -> Array:
        tensor, call = value.tensor, self._writers.get(value.tensor)
        if tensor.values is not None:
            return tensor.values
        if tensor.size > MAX_MASK_ELEMENTS:
            raise ValueError(f"a mask may have {MAX_MASK_ELEMENTS:,} elements at most")
        if tensor not in done:
            if stored := self._load(tensor):
                done[tensor] = self._elements(stored, done)
            elif call:
                done[tensor] = self._computed(call, value, done)
            else:
                done[tensor] = np.ones(tensor.shape, tensor.dtype)
        return done[tensor]

    def _computed(self, call: OnnxCall, value: OnnxValue, done: dict[Tensor, Array]) -> Array:
        known = [x and constant(x.tensor.name, self._elements(x, done)) for x in call.operands]
        filled = replace(call, inputs=[*known, *call.inputs[len(known) :]])
        arrays = fold(filled, [value.type], MAX_MASK_ELEMENTS, _WITH_BFLOAT16)
        if arrays is None:
            raise _DependsOnData
        return arrays[list(call.proto.output).index(value.tensor.name)]


def _is_hiding(values: Array) -> Array:
    return np.asarray(values <= _HIDING)


def _is_on_last_axis(call: OnnxCall) -> bool:
    rank = len(call.input(0).shape)
    return rank > 1 and call.attribute("axis", -1 if call.opset >= 13 else 1) in (-1, rank - 1)


@lru_cache(maxsize=4)
def _band(queries: int, keys: int, offset: int, left: int, right: int) -> Mask:
    """Returns the mask of a sliding window. A negative reach is unbounded."""
    own = np.arange(queries) + offset
    starts = own - min(left, keys + queries) if left >= 0 else np.zeros_like(own)
    ends = own + min(right, keys + queries) + 1 if right >= 0 else np.full_like(own, keys)
    return Mask(starts.clip(0, keys), ends.clip(0, keys))


def _of_elements(is_hidden: Array, queries: int, keys: int) -> Mask:
    """Returns the mask of the keys that any head or batch entry sees."""
    is_hidden = np.atleast_2d(is_hidden)
    seen = np.asarray(~is_hidden.all(axis=tuple(range(is_hidden.ndim - 2))))
    width = keys if seen.shape[1] == 1 else seen.shape[1]
    ends = (width - seen[:, ::-1].argmax(axis=1)) * seen.any(axis=1)
    starts = seen.argmax(axis=1)
    return Mask(np.broadcast_to(starts, queries), np.broadcast_to(ends, queries))


def _both(first: Mask | None, second: Mask | None) -> Mask | None:
    if not (first and second):
        return first or second
    ends = np.minimum(first.ends, second.ends)
    return Mask(np.maximum(first.starts, second.starts).clip(None, ends), ends)
