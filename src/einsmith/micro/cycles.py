"""Estimates the cycles of one inference: each kind of work, times what it costs on the chip."""

from collections import Counter
from collections.abc import Sequence

from einsmith.integers import ceil_div, round_up
from einsmith.micro.chips import Chip
from einsmith.micro.program.runs import run_of
from einsmith.micro.program.steps import (
    ArrayStore,
    Assign,
    Conditional,
    KernelCall,
    LoopProgram,
    LoopStep,
    Repeat,
)
from einsmith.micro.program.values import (
    Dot,
    Immediate,
    Linear,
    Reduction,
    ScalarExpr,
    ScalarOp,
    TableLoad,
    bits_for,
    points_in,
)
from einsmith.models.graph import integer
from einsmith.models.graph.forests import Forest

_BIT_BY_BIT = ("/", "root", "log2", "exp2")
_INTERPOLATION = 6  # It takes about so many operations.
_MANY_CHANNELS, _PADDED_ROW_RUNS = 16, 3


def _windows_inside(axis: integer.WindowAxis) -> int:
    starts = (at * axis.stride - axis.padding for at in range(axis.outputs))
    return sum(0 <= x <= axis.extent - axis.span(1) for x in starts)


def _convolution(call: KernelCall, layer: integer.Int8Convolution) -> dict[str, int]:
    facts, length = call.kernel.facts, layer.weights[0].size
    pixels, filters = layer.y.outputs * layer.x.outputs, layer.filters
    if call.kernel.template == "convolution":
        outputs, guards = pixels * filters, layer.y.taps * layer.x.taps
        return {"loop_product": outputs * length, "guard": outputs * guards, "wide": outputs}
    if call.kernel.template == "depthwise":
        groups, bands = ceil_div(filters, facts["lanes"]), ceil_div(layer.y.outputs, facts["band"])
        outputs, rows = (
            pixels * groups * facts["lanes"],
            groups * bands * layer.y.span(facts["band"]),
        )
        work = {"tap": outputs * length, "level": outputs, "run": rows, "call": groups * bands}
        return work | {"copy": rows * facts["width"] * facts["lanes"]}
    filters, is_wide = facts["live"], "multiply_vectors" in facts.get("microkernel", {}).values()
    weights = filters * round_up(length, 16 if is_wide else 1)
    tiles = ceil_div(pixels, facts.get("pixels", 4))
    work = {"product": pixels * weights, "weight": tiles * weights, "level": pixels * filters}
    if call.scratch:  # Windows are copied by rows, but by taps if padded and of many channels.
        inner = _windows_inside(layer.y) * _windows_inside(layer.x)
        by_rows = layer.channels < _MANY_CHANNELS and facts.get("is_ragged", True)
        runs_at_edge = min(_PADDED_ROW_RUNS, layer.x.taps) if by_rows else layer.x.taps
        runs = layer.y.taps * (inner + (pixels - inner) * runs_at_edge)
        work |= {"copy": pixels * length * layer.groups, "run": runs * layer.groups}
    return work | {"call": tiles}


def _layer(call: KernelCall) -> dict[str, int]:
    size, read = call.node.output.size, call.node.inputs[0].size
    match layer := call.node.operator:
        case integer.Int8Convolution():
            return _convolution(call, layer)
        case integer.Pool():
            taps, edges = size * layer.y.taps * layer.x.taps, layer.y.is_padded + layer.x.is_padded
            if layer.function == "max":
                return {"maximum": taps}
            return {"element": taps, "operation": 6 * size, "division": size * edges}
        case integer.Reduce(_, requantize):
            return {"element": read, "rescaling": size} if requantize else {"operation": 8 * read}
        case integer.Arithmetic():
            return {"rescaling": size * (1 + len(layer.factors))}
        case integer.Softmax():
            return {"operation": 8 * size, "wide": size + 8 * size // call.node.output.shape[-1]}
        case Forest(trees, in_tables=in_tables):
            splits = sum(len(x.weights).bit_length() + 1 for x in trees)
            return {"operation": splits * (8 if in_tables else 4)}
    return {"operation": 3 * size}


def _add_expression(work: Counter[str], value: ScalarExpr, times: int) -> None:
    for part in value.parts(lambda x: not isinstance(x, Reduction)):
        if isinstance(part, Reduction):
            terms = times * points_in(part.over)
            if isinstance(part, Dot) and (run := run_of(part)):
                work[f"dot{max(run.data.buffer.bits, run.weights.buffer.bits)}"] += terms
                work["dot_call"] += (calls := terms // points_in(run.over))
                work["guard"] += 2 * calls * len(part.guards)
            else:
                work["wide" if bits_for(part.bounds) > 32 else "loop_product"] += terms
                work["guard"] += terms * len(part.guards)
                for operand in part.operands[:2]:
                    if operand.operands and not isinstance(operand.operands[0], Linear):
                        _add_expression(work, operand, terms)
        elif isinstance(part, ScalarOp) and part.function in _BIT_BY_BIT:
            work["division"] += times
        elif isinstance(part, ScalarOp) and (
            part.function in ("*high", "rescale") or bits_for(part.bounds) > 32
        ):
            work["wide"] += times
        elif not isinstance(part, Immediate | Linear):
            work["operation"] += times * (_INTERPOLATION if isinstance(part, TableLoad) else 1)


def work_in(steps: Sequence[LoopStep], times: int = 1) -> Counter[str]:
    """Counts each kind of work that `CycleCosts` names. Of two branches, it takes the longer."""
    work: Counter[str] = Counter()
    for step in steps:
        if isinstance(step, Repeat):
            work += work_in(step.steps, times * step.counter.count)
        elif isinstance(step, Conditional):
            work += work_in(step.then, times) | work_in(step.otherwise, times)
        elif isinstance(step, KernelCall):
            work.update({kind: times * count for kind, count in _layer(step).items()})
        elif isinstance(step, ArrayStore | Assign):
            points = times * (points_in(step.over) if isinstance(step, ArrayStore) else 1)
            work["operation"] += 2 * points
            _add_expression(work, step.value, points)
    return work


def estimated_cycles(program: LoopProgram, chip: Chip) -> int:
    """Returns two digits of the estimate, which is all that it has."""
    cycles = sum(getattr(chip.cycles, kind) * x for kind, x in work_in(program.steps).items())
    return int(float(f"{cycles:.2g}"))
