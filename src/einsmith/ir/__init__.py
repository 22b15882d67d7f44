"""Frozen values that say what to compute, and the plain evaluator that defines their meaning."""

from einsmith.ir.expressions import Access, Affine, Apply, Constant, Expression, Total
from einsmith.ir.statements import Fused, Program, Sizes, Statement, Term

__all__ = [
    "Access",
    "Affine",
    "Apply",
    "Constant",
    "Expression",
    "Fused",
    "Program",
    "Sizes",
    "Statement",
    "Term",
    "Total",
]
