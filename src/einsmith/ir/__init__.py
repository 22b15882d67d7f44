"""Frozen values that say what to compute, and the plain evaluator that defines their meaning."""

from einsmith.ir.expressions import Access, Affine, Apply, Constant, Expression, Total
from einsmith.ir.statements import Program, Sizes, Statement, Term

__all__ = [
    "Access",
    "Affine",
    "Apply",
    "Constant",
    "Expression",
    "Program",
    "Sizes",
    "Statement",
    "Term",
    "Total",
]
