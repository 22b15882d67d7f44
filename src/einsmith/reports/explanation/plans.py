"""Explains a plan, in the words of its target."""

from einsmith.planning.plan import Plan
from einsmith.planning.target import NumpyTarget
from einsmith.reports.explanation.report import Explanation
from einsmith.targets.cpu.target import CpuTarget


def explain(plan: Plan) -> Explanation:
    if isinstance(plan.target, CpuTarget | NumpyTarget):
        from einsmith.reports.explanation.cpu import explain_for_cpu

        return explain_for_cpu(plan)
    from einsmith.reports.explanation.gpu import explain_for_gpu

    return explain_for_gpu(plan)
