"""The table behind `einsum_path`."""

from math import prod

import numpy as np

from einsmith.frontends.equation import Equation
from einsmith.planning.order import Strategy, as_steps
from einsmith.planning.pairwise import plan_path


def describe_path(equation: Equation, strategy: Strategy) -> tuple[list[tuple[int, ...]], str]:
    """Returns the steps in NumPy's form, and a table of them."""
    count, sizes, anything = len(equation.inputs), equation.sizes, np.dtype(float)
    statement = equation.statement([anything] * count, [False] * count, anything)
    network, path = plan_path(statement, sizes, strategy)
    steps = as_steps(path, count)

    def spelled(number: int) -> str:
        indices = sorted(network.tensors[number])
        return ("" if all(map(str.isalpha, indices)) else " ").join(indices)

    rows = [f"{'step':<12} {'multiply-adds':>14} {'elements':>14}  indices"]
    total = 0
    for step, (first, second) in zip(steps, path, strict=False):
        result = network.join(first, second)
        work = prod(sizes[index] for index in network.tensors[first] | network.tensors[second])
        elements = prod(sizes[index] for index in network.tensors[result])
        total += work
        indices = f"{spelled(first)},{spelled(second)}->{spelled(result)}"
        rows.append(f"{step!s:<12} {_count(work):>14} {_count(elements):>14}  {indices}")
    naive = _count(prod(sizes.values()))
    rows.append(f"{'total':<12} {_count(total):>14}  (one loop nest has {naive} iterations)")
    return steps, "\n".join(rows)


def _count(number: int) -> str:
    return f"{number:,}" if number < 10**11 else f"about 2^{number.bit_length() - 1}"
