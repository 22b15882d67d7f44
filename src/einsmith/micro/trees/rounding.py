"""Rounds a forest's thresholds to the input's levels, and its leaves to whole numbers."""

import math
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.values import Bounds, signed_range
from einsmith.models.graph.forests import DecisionTree, Forest, WeightedTree

# Data is often written to a few decimal places, or is a count over a power of two or over 255.
_DENOMINATORS = sorted({255, *(10**x for x in range(7)), *(2**x for x in range(16))})
_DOUBLE_BITS = 52
_ROWS_FOR_A_GRID = 10  # Fewer may be whole numbers by chance.
_STEPS_IN_A_SPREAD = 1024
# The greatest weight has so many levels. They have many divisors, so that leaves whose votes are
# halves or thirds still tie where they should.
_LEAF_LEVELS = {8: 120, 16: 27_720, 32: 232_792_560}
_GREATEST_SUM = 1 << 29  # The difference of two sums also fits 32 bits.


class InputFormat(NamedTuple):
    bits: int
    levels_in_one: float  # This is the scale's reciprocal, which a double holds exactly.
    zero_point: int
    is_exact: bool  # If so, every calibration row lies on the levels.
    is_fine: bool  # If so, few rows lie within a step of a threshold.
    may_be_missing: bool  # If so, the type's least value stands for NaN.

    @property
    def bounds(self) -> Bounds:
        """Returns the levels that stand for numbers."""
        low, high = signed_range(self.bits)
        return low + self.may_be_missing, high

    def thresholds(self, reals: Array) -> Array:
        """Returns the greatest level at or under each real, or one beyond the type's range."""
        low, high = self.bounds
        steps = np.rint(np.clip(reals * self.levels_in_one, -(2.0**60), 2.0**60))
        steps -= steps / self.levels_in_one > reals
        return np.asarray(np.clip(steps + self.zero_point, low - 1, high), np.int64)


def _denominator(values: Array) -> int | None:
    """Returns the least usual denominator over which all the values are whole, if there is one."""
    for denominator in _DENOMINATORS:
        steps = values * denominator
        if (abs(steps - np.rint(steps)) <= np.minimum(2e-7 * abs(steps), 0.01)).all():
            return denominator
    return None


def input_format(forest: Forest, rows: Array, bits: int, may_be_missing: bool) -> InputFormat:
    """Chooses levels that span the thresholds, and the rows of the columns that the trees read."""
    columns = np.concatenate([x.tree.columns for x in forest.trees])
    thresholds = np.concatenate([x.tree.thresholds for x in forest.trees])
    used, is_real = np.unique(columns), abs(thresholds) < 1e38
    values, columns, thresholds = rows[:, used], columns[is_real], thresholds[is_real]
    values = values[~np.isnan(values)]
    seen = np.concatenate([values, thresholds, [0] * (not values.size)])
    low, high = seen.min(), seen.max()
    room = 2.0 ** min(bits, _DOUBLE_BITS) - 1 - 2 * may_be_missing
    farthest = 2.0**31 if bits < 64 else room  # A zero point fits 32 bits, and 64 need none.
    grid = _denominator(values) if len(rows) >= _ROWS_FOR_A_GRID else None
    is_exact = (
        grid is not None and (high - low) * grid <= room and max(-low, high) * grid < farthest / 2
    )
    levels = float(grid if grid and is_exact else 1)
    if not (is_exact and grid == 1):  # Whole numbers stay as they are.
        span = max(high - low, max(-low, high) * room / farthest, 1e-30) * levels
        levels *= 2.0 ** max(math.floor(math.log2((room - 2) / span)), 0 if is_exact else -999)
    least, most = (round(x * levels) for x in (low, high))
    bottom, top = signed_range(bits)
    zero_point = (
        0 if bottom + may_be_missing <= least and most <= top else -((least + most + 1) // 2)
    )
    spreads = [np.nanstd(np.append(rows[:, x], thresholds[columns == x])) for x in used]
    is_fine = min(spreads, default=np.inf) * levels >= _STEPS_IN_A_SPREAD
    return InputFormat(bits, levels, zero_point, bool(is_exact), bool(is_fine), may_be_missing)


def _pruned(tree: DecisionTree, weights: Array, given: InputFormat) -> WeightedTree:
    """Rounds the thresholds. A split goes if all levels pass one way, or if its sides are alike."""
    distinct, leaves = np.unique(weights, axis=0, return_inverse=True)
    (low, high), thresholds = signed_range(given.bits), given.thresholds(tree.thresholds)
    # A missing value is the least level, so it needs a test of its own only to go above.
    is_above = tree.is_missing_above & given.may_be_missing
    becomes = {~at: ~leaf for at, leaf in enumerate(leaves.ravel().tolist())}
    kept: dict[tuple[int, ...], int] = {}
    splits = np.column_stack([tree.columns, thresholds, is_above, tree.children]).tolist()
    for at, (column, threshold, above, *children) in reversed([*enumerate(splits)]):
        first, second = (becomes[x] for x in children)
        if above and threshold == high:  # It parts the missing value from all the numbers.
            first, second, threshold, above = second, first, low, 0
        if first == second or not low + above <= threshold < high:
            becomes[at] = second if threshold < low + above else first
        else:
            becomes[at] = kept.setdefault((column, threshold, above, first, second), len(kept))
    root = becomes[0 if splits else ~0]
    table = np.array(list(kept)[: max(root + 1, 0)][::-1], np.int64).reshape(-1, 5)
    children = np.where(table[:, 3:] < 0, table[:, 3:], root - table[:, 3:])
    rounded = DecisionTree(table[:, 0], table[:, 1], children, table[:, 2] > 0)
    return WeightedTree(rounded, distinct if root >= 0 else distinct[[~root]])


def _decided(forest: Forest) -> Forest:
    """Simplifies the sums in ways that keep the label. Of two classes, the first's becomes zero."""
    trees, base = forest.trees, forest.base
    if len(trees) == 1:
        ((tree, weights),) = trees
        votes = np.eye(len(base))[(weights + base).argmax(axis=1)]
        trees, base = [WeightedTree(tree, votes)], np.zeros_like(base)
    if len(base) == 2:
        trees = [WeightedTree(tree, weights - weights[:, :1]) for tree, weights in trees]
    return Forest(trees, base - base[0], forest.labels)


def rounded(forest: Forest, given: InputFormat, bits: int) -> tuple[Forest, float, int]:
    """Returns the forest on integers, and the scale and the zero point of its sums."""
    forest = _decided(forest) if forest.labels else forest
    trees, base = [], forest.base.astype(float)
    for tree, weights in forest.trees:
        # Weights from zero up are the cheapest to load, and leave votes as they are.
        trees.append(WeightedTree(tree, weights - weights.min(axis=0)))
        base += weights.min(axis=0)
    offset = 0 if forest.labels or abs(base).max() < np.ptp(base) * 4 else base.mean()
    base -= offset
    greatest = [x.weights.max() for x in trees]
    unit = (max(greatest) or abs(base).max() or 1) / _LEAF_LEVELS[bits]
    reach = sum(greatest) + abs(base).max() + abs(offset)
    unit *= max(1, math.ceil(reach / unit / _GREATEST_SUM))
    levels = [np.rint(x.weights / unit).astype(np.int64) for x in trees]
    bases = np.rint(base / unit).astype(np.int64)
    if forest.labels:
        common = int(np.gcd.reduce(np.concatenate([x.ravel() for x in levels]))) or 1
        levels, exact = [x // common for x in levels], base / unit / common
        bases = np.rint(exact).astype(np.int64)
        if len(base) == 2:  # The second class wins if the margin is above zero, and loses a tie.
            bases = np.ceil(exact - 1e-6 * abs(exact)).astype(np.int64)
        elif (abs(exact - bases) > 1e-6 * abs(exact)).any():
            levels, bases = [x * common for x in levels], np.rint(base / unit).astype(np.int64)
    pruned = [_pruned(x.tree, y, given) for x, y in zip(trees, levels, strict=True)]
    bases += sum(x.weights[0] for x in pruned if not len(x.tree.columns))
    kept = [x for x in pruned if len(x.tree.columns)]
    missing = given.bounds[0] - 1 if given.may_be_missing else None
    return Forest(kept, bases, forest.labels, missing=missing), unit, -round(offset / unit)
