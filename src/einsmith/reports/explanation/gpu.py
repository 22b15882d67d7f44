"""Explains a plan for a GPU."""

from functools import partial
from math import prod

from einsmith.ir import Fused, Statement
from einsmith.planning.plan import Launch, Plan
from einsmith.reports.explanation.fused import fused_facts, fused_lines
from einsmith.reports.explanation.report import (
    Explanation,
    Lines,
    as_planned,
    prediction_lines,
    report,
    verdict,
    view_text,
)
from einsmith.reports.facts import Facts
from einsmith.runtime.floor import nominal_floor
from einsmith.targets.epilogues import operations_in
from einsmith.targets.gpu.cascade.choose import cascade_candidates
from einsmith.targets.gpu.cascade.schedule import GpuCascadeSchedule
from einsmith.targets.gpu.cost import LaunchEstimate
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.evidence import NOT_RUN, evidence_for
from einsmith.targets.gpu.fused.choose import fused_candidates
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.nest.schedule import GpuNestSchedule, least_seconds
from einsmith.targets.gpu.schedule import GpuCandidate, GpuSchedule, split_k_note
from einsmith.targets.gpu.target import GpuTarget
from einsmith.units import format_bytes

_RUNNERS_UP = 3
_PRUNED = 2
_GENERATED = {"nest": "a generated loop nest", "cascade": "our cascade kernel"}
_METHODS = {
    "MULTIPLY_ADDS": "multiply-adds",
    "FLOAT64": "float64 mma.sync",
    "TF32": "TF32 mma.sync",
    "EXACT_16_BIT": "16-bit mma.sync",
    "BFLOAT16_HALVES": "bfloat16 mma.sync on two halves",
    "TF32_HALVES": "TF32 mma.sync on two halves",
}


def explain_for_gpu(plan: Plan) -> Explanation:
    target = plan.target
    assert isinstance(target, GpuTarget)
    heading = {"target": target.device.target, "roofline": _roofline(plan, target)}
    return report(plan, heading, partial(_step_facts, plan, target), _step_lines)


def _machine(device: Device) -> str:
    units = "CUs" if device.gfx else "SMs"
    return f"{device.name}, {device.architecture}, {device.multiprocessors} {units}"


def _roofline(plan: Plan, target: GpuTarget) -> Facts:
    device, dtype = target.device, plan.layouts[plan.workload.program.outputs[0]].dtype
    floor = nominal_floor(device, dtype, target.policy.allows_tf32)
    return {
        "machine": _machine(device),
        "gflops": floor.flops_per_second / 1e9,
        "gigabytes_per_second": {"memory": floor.bytes_per_second / 1e9},
    }


def _step_facts(plan: Plan, target: GpuTarget, step: Launch) -> Facts:
    if isinstance(step.schedule, GpuCascadeSchedule):
        return _cascade_facts(step.schedule)
    if isinstance(step.statement, Fused):
        return _fused_facts(step.statement, step.schedule)
    if not step.statement.terms:
        return _nest_facts(plan, step.statement, step.schedule)
    chosen, device = step.schedule, target.device
    names = [factor.tensor for factor in step.statement.factors]
    a, b = (names[-1], names[0]) if chosen.product.swapped else (names[0], names[-1])
    labels = {"A": a, "B": b, "C": step.statement.output.tensor}
    candidates, pruned = target.rank(*as_planned(plan, step), plan.layouts, not step.adds_parts)
    counted_apart = chosen.estimate.adding_seconds  # as the next step
    reasons = list({x.reason.split()[-1]: x for x in pruned}.values())
    return {
        "kernel": chosen.family,
        "machine": _machine(device),
        "choices": {labels.get(name, name): text for name, text in chosen.facts.items()},
        "blocks": chosen.blocks,
        "threads": chosen.threads,
        "shared_bytes": chosen.shared_bytes,
        "waves": chosen.estimate.waves,
        "k_splits": chosen.k_splits,
        **_estimate_facts(chosen.estimate, counted_apart),
        "evidence": evidence_for(chosen),
        "rejected": [
            {"idea": x.idea, **_estimate_facts(x.estimate, counted_apart), **_drawback(x, chosen)}
            for x in _rivals(candidates)
        ],
        "pruned": [x._asdict() for x in reasons[:_PRUNED]],
    }


def _fused_facts(fused: Fused, chosen: GpuFusedSchedule) -> Facts:
    device = chosen.device
    groups = [(x.rows, [term[0] for term in x.terms]) for x in chosen.problem.groups]
    others = [x for x in fused_candidates(chosen.view, device) if x.bits != chosen.bits]
    memory, outer = format_bytes(chosen.shared_bytes), len(chosen.problem.outer)
    instruction = "float64 mma.sync" if chosen.problem.uses_mma else "multiply-adds"
    return {
        "machine": _machine(device),
        **fused_facts(fused, chosen.view, [1 << x for x in chosen.bits], groups),
        **_estimate_facts(chosen.estimate, 0),
        "choices": {
            "terms": f"{len(chosen.terms)} on {instruction}, and {outer} with no K",
            "blocks": f"{chosen.blocks} of {chosen.threads} threads and {memory}",
            "evidence": NOT_RUN,
        },
        "rejected": [
            {"idea": x.idea, **_estimate_facts(x.estimate, 0)} for x in others[:_RUNNERS_UP]
        ],
    }


def _cascade_facts(chosen: GpuCascadeSchedule) -> Facts:
    tiling, problem = chosen.tiling, chosen.tiling.problem
    program, sizes = problem.program, problem.sizes
    passes = f"{len(program.exact.bodies)} over {program.column}"
    if program.quick:
        skips = ", which skips masked tiles" * bool(program.mask.bounds)
        passes = f"one over {program.column}{skips}; {len(program.exact.bodies)} if not finite"
    products = [x.terms[0].indices for x in program.region.statements if x.terms]
    memory = format_bytes(chosen.shared_bytes)
    return {
        "kernel": chosen.family,
        "machine": _machine(chosen.device),
        "choices": {
            "tile": f"{tiling.rows} of {program.rows[0]} by {tiling.columns} of {program.column}",
            "passes": passes,
            **{x.access.tensor: f"staged, for {_METHODS[x.method]}" for x in tiling.operands},
            "blocks": f"{chosen.blocks} of {chosen.threads} threads and {memory}",
        },
        "flops": 2 * sum(prod(sizes[index] for index in indices) for indices in products),
        **_estimate_facts(chosen.estimate, 0),
        "evidence": NOT_RUN,
        "rejected": [
            {"idea": x.idea, **_estimate_facts(x.estimate, 0)}
            for x in cascade_candidates(problem)[1 : 1 + _RUNNERS_UP]
        ],
    }


def _nest_facts(plan: Plan, statement: Statement, chosen: GpuNestSchedule) -> Facts:
    """The time is a bound: one pass over each tensor."""
    device, tensors = chosen.device, {access.tensor for access in chosen.accesses}
    traffic = sum(plan.layouts[name].bytes for name in tensors)
    owner = "a thread" if chosen.group == 1 else f"{chosen.group} threads"
    return {
        "kernel": chosen.family,
        "machine": _machine(device),
        "choices": {
            "threads": "a block adds its points in order"
            if chosen.scatters
            else f"{owner} for each result",
            "blocks": f"{chosen.blocks} of {chosen.threads} threads",
        },
        "flops": chosen.points
        * (len(operations_in([statement.epilogue])) + bool(statement.reduced)),
        "predicted_seconds": least_seconds(chosen.accesses, plan.layouts, device),
        "traffic_bytes": traffic,
        "bound": "memory, at best",
        "evidence": NOT_RUN,
        "rejected": [],
    }


def _rivals(candidates: list[GpuCandidate]) -> list[GpuCandidate]:
    """The runners-up, and the best of each other kernel."""
    distinct = list({x.idea: x for x in reversed(candidates)}.values())
    distinct.sort(key=candidates.index)
    best_of_kind = {x.family: x for x in reversed(distinct)}.values()
    return [x for at, x in enumerate(distinct) if at and (at <= _RUNNERS_UP or x in best_of_kind)]


def _drawback(rival: GpuCandidate, chosen: GpuSchedule) -> Facts:
    """Why it lost, if not by its time."""
    if rival.estimate.seconds >= chosen.estimate.seconds:
        return {}
    if chosen.product.is_generic and not rival.schedule().product.is_generic:
        return {"drawback": "needs a compile of its own"}
    return {"drawback": "its instruction has not run on a GPU"}


def _estimate_facts(estimate: LaunchEstimate, counted_apart: float) -> Facts:
    return {
        "predicted_seconds": estimate.seconds - counted_apart,
        "traffic_bytes": round(estimate.traffic_bytes),
        "bound": estimate.bound,
    }


def _step_lines(step: Facts) -> Lines:
    if step["kernel"] == "fused":
        yield from fused_lines(step)
        return
    if step["kernel"] in _GENERATED:
        yield "route", f"{_GENERATED[step['kernel']]}, on {step['machine']}"
        yield from (
            *step["choices"].items(),
            *prediction_lines(step),
            ("evidence", step["evidence"]),
        )
        return
    yield "route", f"our {step['kernel']} kernel, on {step['machine']}"
    yield "view", view_text(step)
    yield from step["choices"].items()
    memory = format_bytes(step["shared_bytes"])
    blocks = f"{step['blocks']} of {step['threads']} threads and {memory}"
    yield "blocks", f"{blocks}, in {step['waves']:.3g} wave(s){split_k_note(step['k_splits'])}"
    yield from prediction_lines(step)
    yield "evidence", step["evidence"]
    rejected = [f"{other['idea']}: {verdict(other, step)}" for other in step["rejected"]]
    for at, text in enumerate(rejected + [f"{x['idea']}: {x['reason']}" for x in step["pruned"]]):
        yield "" if at else "rejected", text
