"""Frozen values that say what to compute, and the plain evaluator that defines their meaning."""

from einsmith.ir.expressions import (
    Access,
    Affine,
    Apply,
    Constant,
    Expression,
    IndexValue,
    Lookup,
    Total,
)
from einsmith.ir.statements import Fused, Nest, Program, Sizes, Statement, Term

__all__ = [
    "Access",
    "Affine",
    "Apply",
    "Constant",
    "Expression",
    "Fused",
    "IndexValue",
    "Lookup",
    "Nest",
    "Program",
    "Sizes",
    "Statement",
    "Term",
    "Total",
]
