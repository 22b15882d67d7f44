"""Runs a file's own nodes in `onnx.reference`, so that a fault in the reader shows in the figures.

It goes a node at a time, in double precision, so that float32's rounding is not taken for a fault.
Only a mask's sum with the scores of a softmax is rounded, since models rely on what that loses.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from einsmith.ir.dtypes import Array
from einsmith.models.graph import Graph
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.ends import USUAL_ENDS
from einsmith.models.onnx.runnable import LoweredNode, Runnable, RunnableReader
from einsmith.models.onnx.values import OnnxValue, dtype_of

_ELEMENTS_AT_ONCE = 1 << 22
_TOLERANCE = 1e-5  # It is a share of a tensor's greatest value.
_SOUND_BATCH_NORM = 15  # In earlier opsets the evaluator takes it to be training.
_COARSE = 2.0**17  # From here on, float32's steps show in a softmax.
_SUMS = ("Add", "Sub", "Sum")
_PASS_MASKS = (*_SUMS, "Mul", "Div", "Where", "Reshape", "Transpose", "Flatten", "Cast", "Identity")


class _Evaluation(NamedTuple):
    lowered: LoweredNode
    inputs: list[Sequence[Any]]  # Each has all the rows.
    outputs: dict[int, Sequence[Array]]  # The keys are positions.


def _doubled(array: Any) -> Any:
    """Widens real arrays to float64. Kind `V` is that of the narrow floats."""
    is_real = array is not None and np.asarray(array).dtype.kind in "fV"
    return np.asarray(array).astype(np.float64) if is_real else array


def _single(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _coarsened(array: Array) -> Array:
    return np.where(abs(array) < _COARSE, array, array.astype(np.float32))


def _sums_of_scores(lowered_nodes: Sequence[LoweredNode]) -> set[int]:
    """Returns the `id` of each float32 sum on its way to a softmax."""
    scores: set[int] = set()
    sums: set[int] = set()
    for call, (output, *_) in reversed(lowered_nodes):
        if call.kind.endswith("Softmax") or (call.kind in _PASS_MASKS and id(output) in scores):
            scores.update(map(id, call.reads))
            if call.kind in _SUMS and output.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
                sums.add(id(output))
    return sums


def _is_misjudged(lowered: LoweredNode) -> bool:
    """Tells whether `onnx.reference` is known to depart from ONNX Runtime on this node."""
    call = lowered.call

    def has(*names: str) -> bool:
        values = (call.attribute(name, 0) for name in names)
        return any(
            x not in ("NOTSET", "VALID") if isinstance(x, str) else np.any(x) for x in values
        )

    match call.kind:
        case "AveragePool" | "MaxPool":
            return has("pads", "auto_pad", "ceil_mode")
        case "ConvTranspose":
            return call.attribute("group", 1) > 1 or has("auto_pad", "output_shape")
        case "GRU" | "LSTM" | "RNN":
            is_reversed = call.attribute("direction") == "reverse"
            is_unusual = has("clip", "__cell_clip", "input_forget")
            return is_reversed or is_unusual or bool(call.attribute("activations"))
        case "LogSoftmax" | "Softmax":
            rank = len(call.input(0).shape)
            return call.opset < 13 and call.attribute("axis", 1) % rank != rank - 1
        case "Resize":  # Its coordinates are in double precision, so ties fall otherwise.
            before, after, scales = call.input(0).shape, lowered.outputs[0].shape, call.optional(2)
            has_fractions = scales is not None and (np.asarray(scales.tensor.values) % 1).any()
            keeps_ratio = call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
            is_uneven = has_fractions or np.remainder(after, before).any()
            return bool(call.opset < 11 or keeps_ratio or is_uneven)
        case "ai.onnx.ml.Normalizer":
            return bool(call.attribute("norm", "MAX") == "MAX")
    return False


class OnnxReference:
    """Evaluates a file's nodes. `run_graph` stands in for one that the evaluator gets wrong."""

    def __init__(self, runnable: Runnable, run_graph: Callable[[Graph, Array], Array]) -> None:
        self._runnable, self._run_graph = runnable, run_graph
        self._sums_of_scores = _sums_of_scores(runnable.lowered_nodes)
        self.elements = sum(x.tensor.size for each in runnable.lowered_nodes for x in each.outputs)

    def values(self, wanted: OnnxValue, rows: Array) -> Array:
        """Returns that tensor's elements for each row."""
        start = 0
        for given in self._runnable.given:
            if given is wanted:
                return rows[:, start : start + given.tensor.size]
            start += given.tensor.size
        count = max(1, _ELEMENTS_AT_ONCE // max(1, self.elements))
        found: list[Array] = []
        for first in range(0, len(rows), count):
            results: Sequence[Array] = [np.asarray(wanted.tensor.values)] * len(
                rows[first : first + count]
            )
            for evaluation in self._evaluations(wanted, rows[first : first + count]):
                *_, results = evaluation.outputs.values()
            found += map(np.ravel, results)
        return np.array(found)

    def first_misread(self, wanted: OnnxValue, rows: Array) -> OnnxCall | None:
        """Finds the first node that the reader takes to mean something else."""
        for lowered, inputs, outputs in self._evaluations(wanted, rows):
            for position, expected in outputs.items():
                with suppress(ValueError, TypeError):
                    error = np.subtract(self._as_read(lowered, inputs, position), expected)
                    if abs(error).max() > _TOLERANCE * np.abs(expected).max():
                        return lowered.call
        return None

    def _evaluations(self, wanted: OnnxValue, rows: Array) -> Iterator[_Evaluation]:
        needed, lowered_nodes = {id(wanted)}, []
        for lowered in reversed(self._runnable.lowered_nodes):
            if not needed.isdisjoint(map(id, lowered.outputs)):
                lowered_nodes.append(lowered)
                needed.update(id(x) for x in lowered.call.operands if x)
        known: dict[int, Sequence[Any]] = {}
        for given in self._runnable.given:
            own, rows = np.hsplit(rows, [given.tensor.size])
            dtype = dtype_of(given.type.tensor_type.elem_type)
            if dtype.kind in "biu" and np.array_equal(own.astype(dtype), own):
                own = own.astype(dtype)  # A node's other inputs have that type.
            known[id(given)] = list(own.reshape(-1, *given.shape))
        for lowered in reversed(lowered_nodes):
            inputs = [
                known.get(id(x)) or [_doubled(x and x.tensor.values)] * len(rows)
                for x in lowered.call.operands
            ]
            positions = [at for at, x in enumerate(lowered.outputs) if id(x) in needed]
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                outputs = self._by_evaluator(lowered, inputs, positions) or {
                    at: self._as_read(lowered, inputs, at) for at in positions
                }
                if id(lowered.outputs[0]) in self._sums_of_scores:
                    outputs = {0: list(map(_coarsened, outputs[0]))}
            known |= {id(lowered.outputs[at]): x for at, x in outputs.items()}
            yield _Evaluation(lowered, inputs, outputs)

    def _by_evaluator(
        self, lowered: LoweredNode, inputs: list[Sequence[Any]], positions: list[int]
    ) -> dict[int, Sequence[Array]]:
        """Returns nothing if the evaluator is known to be wrong here, fails or overflows."""
        if _is_misjudged(lowered):
            return {}
        call, opsets = lowered.call, dict(lowered.call.opsets)
        if call.kind == "BatchNormalization":
            opsets[""] = max(call.opset, _SOUND_BATCH_NORM)
        # A label comes from the sums, whose order the sigmoids may flatten into ties.
        is_label = call.proto.op_type == "LinearClassifier" and positions == [0]
        node = _plain_node(call, without="post_transform" if is_label else None)
        feeds = [dict(zip(node.input, row, strict=True)) for row in zip(*inputs, strict=True)]
        names = [node.output[at] for at in positions]
        try:
            evaluator = ReferenceEvaluator(_model_of(node, feeds[0], {}, names, opsets))
            results = [list(map(_doubled, evaluator.run(None, x))) for x in feeds]
        except Exception:  # The evaluator passes on whatever NumPy raises.
            return {}
        if not _are_finite(results) and _are_finite(inputs):
            return {}
        return dict(zip(positions, zip(*results, strict=True), strict=True))

    def _as_read(
        self, lowered: LoweredNode, inputs: list[Sequence[Any]], position: int
    ) -> list[Array]:
        """Runs the reader's version of one node, in which one input is data."""
        node, shape = _plain_node(lowered.call), lowered.outputs[position].type.tensor_type.shape
        operands = lowered.call.operands
        data, *others = (at for at, x in enumerate(operands) if x and x.tensor.values is None)
        count, results = 1 if others else len(inputs[data]), []
        for first in range(0, len(inputs[data]), count):
            constants = {name: x[first] for name, x in zip(node.input, inputs, strict=True)}
            given = {node.input[data]: constants.pop(node.input[data])}
            if node.op_type == "Resize":  # Its scales are float32, whatever its data is.
                constants = {name: _single(x) for name, x in constants.items() if name}
            model = _model_of(node, given, constants, [node.output[position]], lowered.call.opsets)
            graph = RunnableReader(model, Path()).read_runnable(False, [], USUAL_ENDS).graph
            rows = np.reshape(inputs[data][first : first + count], (count, -1)).astype(float)
            results += list(self._run_graph(graph, rows))
        return [x.reshape([axis.dim_value for axis in shape.dim]) for x in results]


def _plain_node(call: OnnxCall, without: str | None = None) -> onnx.NodeProto:
    """Returns a copy with a name of its own for each input, and a `Cast` for a `CastLike`."""
    names = [f"input{at}" if x else "" for at, x in enumerate(call.operands)]
    outputs = [f"output{at}" for at in range(len(call.proto.output))]
    if call.kind == "CastLike":
        to = call.input(1).type.tensor_type.elem_type
        return onnx.helper.make_node("Cast", names, outputs, to=to)
    node = onnx.helper.make_node(call.proto.op_type, names, outputs, domain=call.proto.domain)
    node.attribute.extend(x for x in call.proto.attribute if x.name != without)
    return node


def _model_of(
    node: onnx.NodeProto,
    inputs: Mapping[str, Any],
    constants: Mapping[str, Any],
    outputs: Sequence[str],
    opsets: Mapping[str, int],
) -> onnx.ModelProto:
    def declared(name: str, array: Array) -> onnx.ValueInfoProto:
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return onnx.helper.make_tensor_value_info(name, code, array.shape)

    graph = onnx.GraphProto(
        node=[node],
        input=[declared(name, np.asarray(x)) for name, x in inputs.items() if name],
        output=[onnx.ValueInfoProto(name=name) for name in outputs],
        initializer=[
            onnx.numpy_helper.from_array(x, name) for name, x in constants.items() if name
        ],
    )
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    return onnx.ModelProto(ir_version=onnx.IR_VERSION, graph=graph, opset_import=imports)


def _are_finite(lists: Sequence[Sequence[Any]]) -> bool:
    arrays = (np.asarray(x) for each in lists for x in each)
    return all(np.isfinite(x).all() for x in arrays if x.dtype.kind == "f")
