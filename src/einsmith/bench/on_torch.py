"""Runs a program with plain subscripts as a PyTorch user would, with an einsum for each term."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Apply, Constant, Expression, Sizes, Statement
from einsmith.ir.statements import TOTAL
from einsmith.planning.lowering import lower

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": torch.add,
    "-": torch.sub,
    "*": torch.mul,
    "/": torch.div,
    "min": torch.minimum,
    "max": torch.maximum,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": torch.nn.functional.silu,
    "**": torch.pow,
    "<": lambda x, y: (x.real < y.real).to(x.dtype),
    "<=": lambda x, y: (x.real <= y.real).to(x.dtype),
    ">": lambda x, y: (x.real > y.real).to(x.dtype),
    ">=": lambda x, y: (x.real >= y.real).to(x.dtype),
    "==": lambda x, y: (x == y).to(x.dtype),
    "!=": lambda x, y: (x != y).to(x.dtype),
    "and": lambda x, y: torch.logical_and(x, y).to(x.dtype),
    "or": lambda x, y: torch.logical_or(x, y).to(x.dtype),
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    **{name: getattr(torch, name) for name in ("abs", "conj", "cos", "exp", "log", "sin", "sqrt")},
}


def program_call(workload: Workload, inputs: Sequence[Any]) -> Callable[[], Any]:
    lowered, (output,) = lower(workload, {}), workload.program.outputs
    last_reads = {x.tensor: statement for statement in lowered.statements for x in statement.reads}
    steps = [
        (statement, [x for x, last in last_reads.items() if last is statement and x != output])
        for statement in lowered.statements
    ]

    def call() -> Any:
        tensors = dict(zip(workload.inputs, inputs, strict=True))
        for statement, spent in steps:
            assert isinstance(statement, Statement)
            if (name := statement.output.tensor) not in tensors:
                tensors[name] = inputs[0].new_empty(lowered.layouts[name].shape)
            _run(statement, lowered.sizes, tensors)
            for name in spent:
                del tensors[name]
        return tensors[output]

    return call


def _run(statement: Statement, sizes: Sizes, tensors: dict[str, Any]) -> None:
    kept, out = statement.output.indices, tensors[statement.output.tensor]
    numbers = {x: at for at, x in enumerate(dict.fromkeys(kept + statement.terms[0].indices))}

    def product(factors: Sequence[Access]) -> Any:
        """Returns the product of the factors, with an axis for each kept index."""
        own = [x for x in kept if any(x in factor.indices for factor in factors)]
        operands = [
            each
            for factor in factors
            for each in (tensors[factor.tensor], [numbers[str(x)] for x in factor.subscripts])
        ]
        total = torch.einsum(*operands, [numbers[x] for x in own])
        return total.reshape([sizes[x] if x in own else 1 for x in kept])

    def value_of(expression: Expression) -> Any:
        if isinstance(expression, Apply):
            return _FUNCTIONS[expression.function](*map(value_of, expression.arguments))
        if isinstance(expression, Constant):
            return torch.tensor(expression.value, dtype=out.dtype)
        return product([expression] if isinstance(expression, Access) else statement.factors)

    epilogue = statement.epilogue
    if not statement.accumulates:
        out.copy_(value_of(epilogue))
    elif statement.is_product and isinstance(epilogue, Apply):
        out.add_(value_of(TOTAL), alpha=value_of(epilogue.arguments[0]).item())
    else:
        out.add_(value_of(epilogue))
