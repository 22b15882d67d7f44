"""Reads a TreeEnsembleClassifier's or a TreeEnsembleRegressor's attributes as trees."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from einsmith.ir.dtypes import Array
from einsmith.models.graph.forests import MAX_SPLITS, DecisionTree, WeightedTree
from einsmith.models.onnx.calls import OnnxCall

_LEAF = b"LEAF"
_TESTS = {
    b"BRANCH_LEQ": np.less_equal,
    b"BRANCH_LT": np.less,
    b"BRANCH_GTE": np.greater_equal,
    b"BRANCH_GT": np.greater,
}
_GREATEST = np.float64(np.finfo(np.float32).max).view(np.int64)


class Feature(NamedTuple):
    """A column of the input after some steps, each of which keeps or reverses its order."""

    column: int
    steps: tuple[tuple[Callable[[Array, Any], Array], Any], ...] = ()

    def then(self, function: Callable[[Array, Any], Array], operand: Any) -> "Feature":
        return Feature(self.column, (*self.steps, (function, operand)))

    def of(self, inputs: Array) -> Array:
        for function, operand in self.steps:
            inputs = function(inputs, operand)
        return inputs


def _on_the_input(feature: Feature, mode: bytes, thresholds: Array) -> tuple[Array, Array]:
    """Returns each test's threshold on the raw input, and whether the inputs up to it pass.

    It bisects the doubles by their bits, so the scalers' own rounding is kept to the last one.
    """

    def real(bits: Array) -> Array:
        return np.asarray(np.copysign(abs(bits).view(np.float64), bits))

    def passes(bits: Array) -> Array:
        return np.asarray(_TESTS[mode](feature.of(real(bits)), thresholds))

    low, high = np.full(len(thresholds), -_GREATEST), np.full(len(thresholds), _GREATEST)
    first = passes(low)
    is_idle = first == passes(high)
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_alike = passes(middle) == first
        low, high = np.where(is_alike, middle, low), np.where(is_alike, high, middle)
    return np.where(is_idle, np.inf, real(low)), first


def numbers_in(call: OnnxCall, name: str, default: Sequence[float] = ()) -> Array:
    """Returns a list of reals, which a model in double precision holds as a tensor."""
    tensor = call.attribute(f"{name}_as_tensor")
    given = onnx.numpy_helper.to_array(tensor) if tensor else call.attribute(name) or default
    return np.array(given, float).ravel()


def _splits(call: OnnxCall, features: Sequence[Feature]) -> DecisionTree:
    """Returns all the nodes as splits of the input. Their children are the file's ids."""
    modes, read = call.attribute("nodes_modes"), call.attribute("nodes_featureids")
    values = numbers_in(call, "nodes_values")
    children = np.column_stack([call.attribute(f"nodes_{x}nodeids") for x in ("true", "false")])
    if len(modes) > 2 * MAX_SPLITS:
        raise ValueError(f"it has over {2 * MAX_SPLITS:,} nodes, which is the limit")
    groups = defaultdict(list)
    for at, (mode, feature, _, _) in enumerate(zip(modes, read, values, children, strict=True)):
        groups[mode, feature].append(at)
    columns, thresholds = np.zeros(len(modes), int), np.zeros(len(modes))
    missing_passes = np.resize(call.attribute("nodes_missing_value_tracks_true", 0), len(modes)) > 0
    is_missing_above = np.zeros(len(modes), bool)
    for (mode, feature), group in groups.items():
        if mode == _LEAF:
            continue
        if mode not in _TESTS:
            raise ValueError("it tests for equality, as a split on a category does")
        if not 0 <= feature < len(features):
            raise ValueError(f"it reads feature {feature} of {len(features)}")
        columns[group] = features[feature].column
        thresholds[group], is_in_order = _on_the_input(features[feature], mode, values[group])
        children[group] = np.where(is_in_order[:, None], children[group], children[group, ::-1])
        if not np.isnan(imputed := features[feature].of(np.full(len(group), np.nan))).any():
            missing_passes[group] = _TESTS[mode](imputed, values[group])
        is_missing_above[group] = missing_passes[group] != is_in_order
    return DecisionTree(columns, thresholds, children, is_missing_above)


def read_trees(call: OnnxCall, features: Sequence[Feature], sums: int) -> list[WeightedTree]:
    nodes = _splits(call, features)
    modes, owners = call.attribute("nodes_modes"), call.attribute("nodes_treeids")
    places = {
        x: at for at, x in enumerate(zip(owners, call.attribute("nodes_nodeids"), strict=True))
    }
    prefix = "class" if "Classifier" in call.kind else "target"
    weighted = zip(*(call.attribute(f"{prefix}_{x}ids") for x in ("tree", "node")), strict=True)
    weights, targets = np.zeros((len(modes), sums)), call.attribute(f"{prefix}_ids")
    roots, pairs = {tree: at for (tree, _), at in reversed(places.items())}, nodes.children.tolist()
    trees = []
    try:
        rows = [places[x] for x in weighted]
        np.add.at(weights, (rows, targets), numbers_in(call, f"{prefix}_weights"))
        for tree, root in reversed(roots.items()):
            splits, leaves = ([], [root]) if modes[root] == _LEAF else ([root], [])
            links = []
            for at in splits:  # The list grows as it is read.
                for child in (places.pop((tree, x)) for x in pairs[at]):
                    links.append(~len(leaves) if modes[child] == _LEAF else len(splits))
                    (leaves if modes[child] == _LEAF else splits).append(child)
            shape = DecisionTree(
                nodes.columns[splits],
                nodes.thresholds[splits],
                np.array(links, int).reshape(-1, 2),
                nodes.is_missing_above[splits],
            )
            trees.append(WeightedTree(shape, weights[leaves]))
    except KeyError as error:
        raise ValueError(f"its tree and node {error} is missing, or has two parents") from None
    if not np.isfinite(weights).all():
        raise ValueError("a leaf's weight is not finite")
    return trees
