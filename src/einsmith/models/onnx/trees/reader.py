"""Follows a model's values from its input, through its trees, to its label or its sums.

What stands before the trees is folded into their thresholds, and what follows into their leaves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from einsmith.ir.dtypes import Array
from einsmith.models.data.datasets import Classes
from einsmith.models.graph import Tensor
from einsmith.models.graph.forests import DecisionTree, Forest, WeightedTree
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.inference import evaluator_of
from einsmith.models.onnx.lowerings import LOWERINGS
from einsmith.models.onnx.lowerings.builder import known
from einsmith.models.onnx.lowerings.classifiers import labels_in
from einsmith.models.onnx.runnable import RunnableReader, needed_for, refuse_opaque
from einsmith.models.onnx.trees.ensembles import Feature, numbers_in, read_trees
from einsmith.models.onnx.values import OnnxValue, dtype_of, typed

ENSEMBLES = ("TreeEnsembleClassifier", "TreeEnsembleRegressor")

_VIEWS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MOVES = (*_VIEWS[1:], "ArrayFeatureExtractor", "Concat", "Gather", "Slice", "Transpose")
_LINEAR = (*_MOVES, "Add", "Cast", "Mean", "Neg", "ReduceMean", "ReduceSum", "Sub", "Sum")
_STEPS = {"Add": np.add, "Div": np.divide, "Mul": np.multiply, "Sub": np.subtract}
_STEPS |= {"Max": np.maximum, "Min": np.minimum}


class TreeModel(NamedTuple):
    input: Tensor
    forest: Forest
    classes: Classes | None
    required: list[int]  # The file does not say what to do if one of these columns is missing.


class Features(NamedTuple):
    each: list[Feature]


@dataclass(frozen=True)
class LeafSums:
    """The base, plus a row of each tree's table. All of them are flat."""

    base: Array
    tables: dict[DecisionTree, Array]


class Ranked(NamedTuple):
    """Positive numbers in the order of those sums, such as their softmax."""

    sums: LeafSums


class Unsigned(NamedTuple):
    """A single number that is not negative, such as a softmax's divisor."""


class TreeLabel(NamedTuple):
    """The label of the greatest sum."""

    sums: LeafSums
    classes: Classes


Value = Features | LeafSums | Ranked | Unsigned | TreeLabel


def _runner(call: OnnxCall) -> Callable[[Sequence[Any]], Array]:
    """Returns a function that runs the node, given the elements of its inputs that vary."""
    evaluate = evaluator_of(call)

    def run(given: Sequence[Any]) -> Array:
        remaining, feeds = iter(given), {}
        for name, x in zip(call.proto.input, call.inputs, strict=True):
            if x:
                values = next(remaining) if x.tensor.values is None else x.tensor.values
                is_real = x.tensor.dtype.kind == "f" or (
                    call.proto.op_type in _MOVES and not x.is_constant
                )
                feeds[name] = np.asarray(values, float if is_real else x.tensor.dtype).reshape(
                    x.shape
                )
        return evaluate(feeds)[0].astype(float).ravel()

    return run


def _imputed(values: Array, stand_in: Any) -> Array:
    return np.where(np.isnan(values), stand_in, values)


def _prepared(call: OnnxCall, given: list[Features], to: np.dtype[Any]) -> Features:
    """Follows an operator that comes before the trees."""
    kind, features = call.proto.op_type, [x for part in given for x in part.each]
    if kind in _MOVES:
        ends = np.cumsum([len(x.each) for x in given])[:-1]
        places = _runner(call)(np.split(np.arange(len(features), dtype=float), ends))
        return Features([features[int(at)] for at in places])
    steps: list[tuple[Any, Any]]
    if kind == "Scaler":
        steps = [(np.subtract, numbers_in(call, "offset", [0]).astype(np.float32))]
        steps += [(np.multiply, numbers_in(call, "scale", [1]).astype(np.float32))]
    elif kind == "Clip":
        steps = [(np.maximum, known(call, 1, "min", -np.inf))]
        steps += [(np.minimum, known(call, 2, "max", np.inf))]
    elif kind in _STEPS and len(call.inputs) == 2 and len(given) == 1:
        steps = [(_STEPS[kind], known(call, 1))]
    elif kind == "Imputer" and np.isnan(call.attribute("replaced_value_float", 0)):
        steps = [(_imputed, numbers_in(call, "imputed_value_floats").astype(np.float32))]
    elif kind == "Cast" and to.kind == "f":
        steps = []
    else:
        raise ValueError("before trees, a model may only choose and scale its features")
    for function, operand in steps:
        each = np.broadcast_to(operand, call.input(0).shape).flat
        features = [x.then(function, y) for x, y in zip(features, each, strict=True)]
    return Features([x.then(np.asarray, to) for x in features])


def _ensemble(call: OnnxCall, given: Features) -> list[Value]:
    if len(given.each) != call.input(0).shape[-1]:
        raise ValueError("it takes several rows")
    names = call.attribute("classlabels_strings") or call.attribute("classlabels_int64s")
    count = len(names) if names else call.attribute("n_targets", 1)
    trees, base = read_trees(call, given.each, count), numbers_in(call, "base_values", [0])
    transform = call.attribute("post_transform", "NONE")
    aggregate = call.attribute("aggregate_function", "SUM")
    if aggregate not in ("SUM", "AVERAGE") or transform not in ("NONE", "LOGISTIC", "SOFTMAX"):
        raise ValueError(f"it takes the {aggregate:.20} of its trees, and then {transform:.20}")
    tables = {x: y / (len(trees) if aggregate == "AVERAGE" else 1) for x, y in trees}
    if count == 2 and len(set(call.attribute("class_ids", (0, 1)))) == 1:
        # Its one sum is the second class's probability, or else its margin.
        is_share = transform == "NONE" and all(x.min() >= 0 for x in tables.values())
        tables = {x: y.sum(axis=1, keepdims=True) * [-1, 1] for x, y in tables.items()}
        base = np.array([is_share - base[-1], base[-1]])
    sums = LeafSums(np.broadcast_to(base, count), tables)
    scores = sums if transform == "NONE" else Ranked(sums)
    if not names:
        return [scores]
    labels, texts = labels_in(np.array(names))
    return [TreeLabel(sums, Classes(labels, names=texts)), scores]


def _tabulated(x: Value) -> LeafSums:
    if isinstance(x, TreeLabel) and len(x.sums.tables) == 1 and not x.classes.names:
        ((tree, table),) = x.sums.tables.items()
        labels = np.take(x.classes.labels, (table + x.sums.base).argmax(axis=1))
        return LeafSums(np.zeros(1), {tree: labels[:, None].astype(float)})
    if not isinstance(x, LeafSums):
        raise ValueError("after trees, a model may only add them up and choose a label")
    return x


def _combined(call: OnnxCall, given: list[LeafSums]) -> LeafSums | None:
    """Follows any operator on one tree, leaf by leaf, or a linear one on several."""
    kind, run = call.proto.op_type, _runner(call)
    trees = list(dict.fromkeys(tree for x in given for tree in x.tables))
    if len(trees) == 1:
        rows = zip(*(x.base + x.tables[trees[0]] for x in given), strict=True)
        table = np.array([run(x) for x in rows])
        return LeafSums(np.zeros(table.shape[1]), {trees[0]: table})
    is_scaling = len(given) == 1 and (
        kind == "Mul" or (kind == "Div" and call.input(1).is_constant)
    )
    is_whole = kind == "Cast" and dtype_of(call.attribute("to")).kind != "f"
    if is_whole or not (kind in _LINEAR or is_scaling):
        return None
    zeros = [np.zeros_like(x.base) for x in given]
    origin, tables = run(zeros), dict.fromkeys(trees, np.zeros(1))
    for at, x in enumerate(given):
        units = ([*zeros[:at], unit, *zeros[at + 1 :]] for unit in np.eye(len(x.base)))
        matrix = np.array([run(y) - origin for y in units])
        tables |= {tree: tables[tree] + table @ matrix for tree, table in x.tables.items()}
    return LeafSums(run([x.base for x in given]), tables)


def _concluded(call: OnnxCall, given: list[Value], size: int) -> Value:
    """Follows an operator that comes after the trees."""
    kind, constants = call.proto.op_type, [x.tensor.values for x in call.reads if x.is_constant]
    match given:
        case [LeafSums() | Ranked() as x] if kind == "ArgMax" and size == 1:
            if call.attribute("select_last_index"):
                raise ValueError("it breaks ties toward the last class")
            sums = x.sums if isinstance(x, Ranked) else x
            return TreeLabel(sums, Classes(tuple(range(len(sums.base)))))
        case [TreeLabel(sums, classes)] if kind in ("ArrayFeatureExtractor", "Gather"):
            labels, names = labels_in(known(call, 0)[list(classes.labels)])
            return TreeLabel(sums, Classes(labels, names=names))
        case [TreeLabel() | Ranked() as x] if kind in _VIEWS:
            return x
        case [Ranked() as x, Unsigned()] if kind == "Div":
            return x
    if all(isinstance(x, Ranked | Unsigned) for x in given) and size == 1:
        is_signed = any(np.min(x) < 0 for x in constants if x is not None and kind == "Add")
        if kind in (*_VIEWS, "Add", "Equal", "ReduceSum") and not is_signed:
            return Unsigned()
    if found := _combined(call, tabulated := list(map(_tabulated, given))):
        return found
    if kind not in ("Exp", "Sigmoid", "Softmax"):
        raise ValueError("after trees, a model may only add them up and choose a label")
    return Ranked(tabulated[0])


class TreeReader(RunnableReader):
    """Shares the float reader's loading, its limits and its refusals."""

    kinds = frozenset({*LOWERINGS, *(f"ai.onnx.ml.{x}" for x in (*ENSEMBLES, "Imputer"))})

    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        super().__init__(model, folder)
        self._meanings: dict[Tensor, Value] = {}
        self._required: set[int] = set()

    def read_trees(self, wants_scores: bool, notes: list[str]) -> TreeModel:
        whole = self.read()
        labels = [x for x in whole.outputs if isinstance(self._meanings.get(x), TreeLabel)]
        result = (labels or whole.outputs)[0]
        if not labels and whole.outputs[1:]:
            notes.append(f"the C gives only the output {self._graph.output[0].name!r:.80}")
        refuse_opaque(needed_for([result], self._nodes)[0])
        if len(whole.inputs) != 1:
            raise ValueError(f"a model of trees must have one input, not {len(whole.inputs)}")
        meaning = self._meanings.get(result)
        sums, found = meaning if isinstance(meaning, TreeLabel) else (meaning, None)
        if not isinstance(sums, LeafSums):
            raise ValueError("its output is neither a sum of its trees nor a label")
        notes += found.notes if found and not wants_scores else []
        if found and wants_scores and any(isinstance(x, Ranked) for x in self._meanings.values()):
            notes.append("the scores are the trees' sums, before the model's softmax or sigmoid")
        trees = [WeightedTree(*x) for x in sums.tables.items()]
        forest = Forest(trees, sums.base, found.labels if found and not wants_scores else ())
        return TreeModel(whole.inputs[0], forest, found, sorted(self._required))

    def _input(self, info: onnx.ValueInfoProto) -> OnnxValue:
        value, dtype = super()._input(info), dtype_of(info.type.tensor_type.elem_type)
        columns = map(Feature, range(value.tensor.size))
        each = [x.then(np.asarray, dtype if dtype.kind == "f" else float) for x in columns]
        self._meanings[value.tensor] = Features(each)
        return value

    def _lowered(self, call: OnnxCall, types: list[onnx.TypeProto]) -> list[OnnxValue]:
        varying = [x.tensor for x in call.reads if x.tensor.values is None]
        if not all(x in self._meanings for x in varying):
            raise ValueError("")  # An earlier node is to blame.
        given = [self._meanings[x] for x in varying]
        features = [x for x in given if isinstance(x, Features)]
        outputs = list(map(typed, call.proto.output, types))
        with np.errstate(all="ignore"):
            if given and len(features) == len(given) and call.proto.op_type in ENSEMBLES:
                results = _ensemble(call, features[0])
                # skl2onnx keeps the way of a missing value only for histogram boosting.
                if not any(call.attribute("nodes_missing_value_tracks_true", ())):
                    raw = (x for x in features[0].each if np.isnan(x.of(np.array(np.nan))))
                    self._required.update(x.column for x in raw)
            elif given and len(features) == len(given):
                results = [_prepared(call, features, outputs[0].tensor.dtype)]
            else:
                results = [_concluded(call, given, outputs[0].tensor.size)]
        outputs = list(map(_completed, outputs, results))
        self._meanings |= zip((x.tensor for x in outputs), results, strict=True)
        return outputs


def _completed(value: OnnxValue, meaning: Value) -> OnnxValue:
    """Fills in a shape, since `onnx` infers none for most operators of `ai.onnx.ml`."""
    if value.is_resolved:
        return value
    meaning = meaning.sums if isinstance(meaning, Ranked) else meaning
    shape: tuple[int, ...] = (1,)
    if isinstance(meaning, Features | LeafSums):
        shape = (1, len(meaning.each if isinstance(meaning, Features) else meaning.base))
    code = value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
    return typed(value.tensor.name, onnx.helper.make_tensor_type_proto(code, shape))
