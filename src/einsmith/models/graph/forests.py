"""Defines sums of decision trees, on reals or on integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array

MAX_SPLITS = 1 << 20  # This limits a whole model.


@dataclass(frozen=True, eq=False)
class DecisionTree:
    """A decision tree. Its root is split 0 or, if it has no splits, leaf 0.

    An input goes to a split's first child if that column is at most the threshold. A child is a
    later split, or `~n` for leaf n. A missing value is a NaN, or among integers is `missing`.
    """

    columns: Array
    thresholds: Array
    children: Array
    is_missing_above: Array  # Where this is set, a missing value goes to the second child.

    def leaves_of(self, rows: Array, missing: int | None) -> Array:
        at = np.full(len(rows), 0 if len(self.columns) else ~0)
        while len(active := np.flatnonzero(at >= 0)):
            splits = at[active]
            values = rows[active, self.columns[splits]]
            is_missing = np.isnan(values) if missing is None else values == missing
            is_above = values > self.thresholds[splits]
            is_above[is_missing] = self.is_missing_above[splits[is_missing]]
            at[active] = self.children[splits, is_above.astype(int)]
        return ~at


class WeightedTree(NamedTuple):
    tree: DecisionTree
    weights: Array  # There is a row for each leaf, and a column for each sum.


@dataclass(frozen=True, eq=False)
class Forest:
    """Adds to `base` the weights of the leaf that the input reaches in each tree.

    If it has `labels`, it gives that of the first greatest sum, and otherwise the sums.
    """

    trees: Sequence[WeightedTree]
    base: Array
    labels: tuple[int, ...] = ()
    in_tables: bool = False  # Its C is then a loop over tables, which is smaller than branches.
    missing: int | None = None  # On integers, this level stands for a missing value.

    @property
    def splits(self) -> int:
        return sum(len(x.tree.columns) for x in self.trees)

    def __call__(self, rows: Array) -> Array:
        sums = np.tile(self.base, (len(rows), 1))
        for tree, weights in self.trees:
            sums += weights[tree.leaves_of(rows, self.missing)]
        if not self.labels:
            return sums
        # Votes that tie must not be parted by the rounding of their float32 weights.
        slack = 0 if sums.dtype.kind == "i" else 2e-7 * abs(sums).max(axis=1, keepdims=True)
        is_best = sums >= sums.max(axis=1, keepdims=True) - slack
        labels: Array = np.take(self.labels, is_best.argmax(axis=1))
        return labels[:, None]
