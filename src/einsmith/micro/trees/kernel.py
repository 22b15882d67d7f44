"""Lays out a forest's C: a function of branches for each tree, or one loop over tables."""

from typing import Any, NamedTuple

import numpy as np

from einsmith.export.code import Code
from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.micro.layers.kernels import LayerKernel
from einsmith.micro.program.values import bits_for
from einsmith.models.graph.forests import DecisionTree, Forest

# A forest looks for a class that cannot be caught when these shares of its weight are left.
_CHECKS = (0.45, 0.25)
_MAJORITY_CHECKS = 5
_MOST_INLINED = 1 << 13  # Compilers are slow on one function of more splits.
_SPLITS_FOR_A_CLASS = 5  # A check pays if it can skip this many splits for each class.


class TreeCall(NamedTuple):
    """One tree's function, and what its result is."""

    body: str
    target: int | None = None  # If it is set, the result is a weight to add to that sum.
    vote: int = 0  # If it is set, the result is the sum that gains this much.


def _narrow(values: Any) -> Array:
    array = np.asarray(values, np.int64)
    return array.astype(f"int{bits_for((int(array.min()), int(array.max())))}")


class _Entries:
    """Lists each distinct leaf's weights that are not zero, with the sums that they go to."""

    def __init__(self) -> None:
        self._starts: dict[bytes, int] = {}
        self.targets: list[int] = []  # A leaf's last one is complemented.
        self.weights: list[int] = []

    def start_of(self, leaf: Array) -> int:
        if leaf.tobytes() not in self._starts:
            self._starts[leaf.tobytes()] = len(self.targets)
            *others, last = np.flatnonzero(leaf).tolist() or [0]
            self.targets += [*others, ~last]
            self.weights += leaf[[*others, last]].tolist()
        return self._starts[leaf.tobytes()]

    def tables(self, sums: int) -> dict[str, Array]:
        tables = {"weights": self.weights} | ({"targets": self.targets} if sums > 1 else {})
        return {name: _narrow(x) for name, x in tables.items() if x}


def _branches(tree: DecisionTree, results: list[int]) -> str:
    """Prints a tree. Only the smaller side of a split is nested, which bounds the depth."""
    code, children, sizes = Code(), tree.children.tolist(), [0] * len(tree.columns)
    for at in reversed(range(len(sizes))):
        sizes[at] = 1 + sum(sizes[x] for x in children[at] if x >= 0)

    def add(at: int) -> None:
        while at >= 0:
            side = min((0, 1), key=lambda x: sizes[y] if (y := children[at][x]) >= 0 else 0)
            value = f"x[{tree.columns[at]}]"
            test = f"{value} {('<=', '>')[side]} {tree.thresholds[at]}"
            if tree.is_missing_above[at]:
                test += f" {('&& !', '|| ')[side]}IS_MISSING({value})"
            test = f"if ({test})"
            nested, at = children[at][side], children[at][1 - side]
            if nested < 0:
                code.add(f"{test} return {results[~nested]};")
            else:
                with code.block(test):
                    add(nested)
        code.add(f"return {results[~at]};")

    add(0)
    return str(code)


def _leads(forest: Forest) -> dict[int, int]:
    """Returns, for each tree after which to look for a winner, the lead that is enough."""
    if not (forest.labels and forest.trees):
        return {}
    # No weight is negative, and a margin's are all in one column.
    gains = np.cumsum([x.weights.max(axis=0) for x in forest.trees[::-1]], axis=0)[::-1]
    leads = gains.max(axis=1) + 1
    splits = np.cumsum([np.log2(len(x.tree.columns) + 1) for x in forest.trees[::-1]])[::-1]
    firsts = (np.flatnonzero(leads <= share * leads[0])[:1] for share in _CHECKS)
    least = _SPLITS_FOR_A_CLASS * len(forest.base)
    return {
        at - 1: int(leads[at]) for x in firsts for at in x.tolist() if at and splits[at] > least
    }


def _as_branches(forest: Forest, sums: slice) -> tuple[dict[str, Any], dict[str, Array]]:
    entries, calls = _Entries(), []
    for tree, every in forest.trees:
        weights = every[:, sums]
        if len(touched := np.flatnonzero(weights.any(axis=0))) == 1:
            call = TreeCall(_branches(tree, weights[:, touched[0]].tolist()), target=touched[0])
        elif (np.count_nonzero(weights, axis=1) == 1).all() and not np.ptp(weights.sum(axis=1)):
            body = _branches(tree, weights.argmax(axis=1).tolist())
            call = TreeCall(body, vote=weights[0].sum())
        else:
            call = TreeCall(_branches(tree, list(map(entries.start_of, weights))))
        calls.append(call)
    facts: dict[str, Any] = {"calls": calls, "is_inlined": forest.splits <= _MOST_INLINED}
    if forest.labels and calls and all(x.vote == 1 for x in calls) and not forest.base.any():
        # Plain votes need no search for the leader: only the class just voted for can have won.
        half = len(calls) // 2
        checked = range(half, len(calls) - 1, ceil_div(len(calls), 2 * _MAJORITY_CHECKS))
        facts |= {"leads": {}, "majorities": checked, "half": half}
    return facts, entries.tables(len(forest.base[sums]))


def _as_tables(forest: Forest, sums: slice) -> tuple[dict[str, Any], dict[str, Array]]:
    """Numbers the distinct splits of all the trees. A child `~n` is the leaf at entry n."""
    entries, roots = _Entries(), []
    splits: dict[tuple[int, ...], int] = {}
    for tree, weights in forest.trees:
        numbers = {~at: ~entries.start_of(leaf[sums]) for at, leaf in enumerate(weights)}
        for at in reversed(range(len(tree.columns))):
            children = (numbers[child] for child in tree.children[at])
            split = (tree.columns[at], tree.thresholds[at], *children, tree.is_missing_above[at])
            numbers[at] = splits.setdefault(split, len(splits))
        roots.append(numbers[0])
    table = np.array(list(splits))
    tables = {"roots": roots, "columns": table[:, 0], "thresholds": table[:, 1]}
    tables["children"] = table[:, 2:4]
    if table[:, 4].any():
        tables["is_missing_above"] = table[:, 4]
    narrow = {name: _narrow(x) for name, x in tables.items()}
    return {}, narrow | entries.tables(len(forest.base[sums]))


def forest_kernel(forest: Forest) -> LayerKernel:
    # Of two classes, only the second has a sum: its margin.
    sums = slice(1, None) if len(forest.labels) == 2 else slice(None)
    if len(forest.trees) == 1 and forest.labels and not forest.in_tables:
        ((tree, weights),) = forest.trees
        labels = np.take(forest.labels, (weights + forest.base).argmax(axis=1)).tolist()
        return LayerKernel("tree", {"body": _branches(tree, labels)})
    facts, tables = (_as_tables if forest.in_tables and forest.trees else _as_branches)(
        forest, sums
    )
    if len(forest.labels) > 2 and forest.labels != tuple(range(len(forest.labels))):
        tables["labels"] = _narrow(forest.labels)
    return LayerKernel(
        "forest",
        {"leads": _leads(forest), "base": forest.base[sums].tolist(), "tables": tables} | facts,
        tables,
    )
