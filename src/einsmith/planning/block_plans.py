"""Makes the plan of a block-sparse product: a launch for each step, and buffers between them."""

from collections.abc import Sequence

from einsmith.frontends.equation import RESULT, Equation, operand_name
from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Program
from einsmith.ir.blocks import BlockLayout
from einsmith.ir.layouts import Layout
from einsmith.planning.blocks import BlockProducts
from einsmith.planning.buffers import with_buffers
from einsmith.planning.plan import Launch, Plan, in_order
from einsmith.planning.target import Policy, Target


def block_plan(
    steps: Sequence[BlockProducts], equation: Equation, target: Target, policy: Policy
) -> Plan | None:
    """Returns None if the target has no kernel. The plan sees each tensor as its flat memory."""
    schedules = list(map(target.blocks, steps))
    if not all(schedules):
        return None
    layouts = {}
    for step in steps:
        for access, blocks in zip(step.statement.factors, (step.a, step.b), strict=False):
            layouts[access.tensor] = _flat(access, blocks.layout)
    layouts[RESULT] = _flat(steps[-1].statement.output, steps[-1].c.layout)
    statements = tuple([step.statement for step in steps])
    inputs = tuple(map(operand_name, range(len(equation.inputs))))
    workload = Workload("", Program(statements, (RESULT,)), equation.sizes, inputs, {})
    temporaries = [statement.output.tensor for statement in statements[:-1]]
    root = with_buffers(in_order(map(Launch, statements, schedules)), temporaries, layouts)
    return Plan(workload, root, layouts, equation.sizes, target, policy)


def _flat(access: Access, blocks: BlockLayout) -> Layout:
    rank = len(access.subscripts)
    return Layout.contiguous((max(1, blocks.elements), *[1] * rank)[:rank], access.dtype)
