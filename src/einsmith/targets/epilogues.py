"""Prints an epilogue as a C or CUDA expression. No name of the user's reaches it."""

import re
from collections.abc import Callable, Iterable
from math import isinf

from einsmith.ir import Access, Apply, Constant, Expression, Total

_NAMES = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "/": "quotient",
    "min": "minimum",
    "max": "maximum",
    "exp": "exponential",
    "tanh": "hyperbolic_tangent",
}


def expression_text(
    expression: Expression, total: str, extra: Callable[[str], str], infinity: str
) -> str:
    """Each operator is a function, since it must serve complex numbers too."""

    def number(value: float) -> str:
        return (
            ("-" * (value < 0) + infinity)
            if isinf(value)
            else "0.0 * " + infinity
            if value != value
            else repr(value)
        )

    def text(node: Expression) -> str:
        if isinstance(node, Total):
            return total
        if isinstance(node, Access):
            return extra(node.tensor)
        if isinstance(node, Constant):
            return f"constant({number(float(node.value.real))}, {number(float(node.value.imag))})"
        name, arguments = _NAMES.get(node.function, node.function), list(node.arguments)
        real = [x for x in arguments if isinstance(x, Constant) and not x.value.imag]
        if node.function == "*" and real:  # 0 * inf in a cross term would be NaN
            arguments.remove(real[0])
            return f"times_real({text(arguments[0])}, {number(float(real[0].value.real))})"
        return f"{name}({', '.join(map(text, arguments))})"

    return text(expression)


def reads_among_factors(expression: Expression) -> list[int]:
    """Of a fused result, by number. A reduction is skipped where one of them is absent."""
    if isinstance(expression, Apply) and expression.function == "*":
        return sorted({at for x in expression.arguments for at in reads_among_factors(x)})
    found = isinstance(expression, Access) and re.fullmatch(r"reads\[(\d+)]", expression.tensor)
    return [int(found[1])] if found else []


def operations_in(expressions: Iterable[Expression]) -> list[str]:
    """A compiler does a repeated part once, so it is listed once."""
    waiting, found = list(expressions), {}
    while waiting:
        if isinstance(node := waiting.pop(), Apply) and node not in found:
            found[node] = node.function
            waiting += node.arguments
    return list(found.values())
