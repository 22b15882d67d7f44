"""Maps a whole network onto one design, with fusion and without."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from threading import Event
from time import perf_counter

from einsmith.mapper.accelerator.search import Objective
from einsmith.mapper.fusion.buffer import FusionBuffer
from einsmith.mapper.fusion.dataflow import Dataflow
from einsmith.mapper.fusion.layers import LayerShapes, TaskMaker
from einsmith.mapper.fusion.results import FusedResult, ScheduleReporter, stages_of
from einsmith.mapper.fusion.runs import whole_run
from einsmith.mapper.fusion.search import FusedSchedule
from einsmith.mapper.fusion.solving import NetworkOutcome, NetworkSearch, TileSearcher
from einsmith.mapper.fusion.space import FusionLimits, RunProblem, ScheduleSpace
from einsmith.mapper.fusion.wiring import dataflow_of
from einsmith.mapper.layers import LayerList
from einsmith.mapper.results import JOULES, DesignOutcome
from einsmith.mapper.solving import Goal
from einsmith.reports.facts import Facts

_APART = FusionLimits(layers=(), whole_tensors=0)
# These are quick to search, and give the full search a good schedule to beat.
_NARROW = (FusionLimits(layers=()), FusionLimits(layers=(4,)))
_NARROW_EFFORT, _NARROW_TOLERANCE = 250, 0.003
_FEW_LAYERS = 4  # A network with no more layers than this needs no such start.
# If a proof took fewer searches than this, as many again go to loops around single layers.
QUICK_SEARCHES = 100


def fuse_on_each(
    network: LayerList, designs: Sequence[TaskMaker], goal: Goal
) -> Iterator[DesignOutcome]:
    """Yields each design's outcome. The designs share the time limit."""
    flow, end, interrupted = dataflow_of(network), perf_counter() + goal.time_limit, Event()
    network = replace(network, skipped=network.skipped + _between_layers(network, flow))
    for number, task_for in enumerate(designs):
        share = max(0, end - perf_counter()) / (len(designs) - number)
        try:
            if number and (interrupted.is_set() or not share):
                raise ValueError("not searched: time ran out")
            design = f"design {number + 1} of {len(designs)}, " * (len(designs) > 1)
            searcher = TileSearcher(replace(goal, time_limit=share), interrupted, design)
            yield DesignOutcome(fuse(network, flow, task_for, searcher))
        except ValueError as error:
            yield DesignOutcome(error=str(error))


def _between_layers(network: LayerList, flow: Dataflow) -> list[dict[str, str]]:
    """Lists the statements that are layers without fusion, but have no product to fuse."""
    wired = {id(x.origin) for x in flow.layers}
    skipped = {}
    for layer in (x for x in network.layers if id(x.origin) not in wired):
        is_sum = set(layer.statement.terms[0].indices) - set(layer.statement.kept)
        kind = "sum" if is_sum else "element-wise"
        skipped[id(layer.origin)] = {"name": layer.name, "operator": kind, "reason": ""}
    return list(skipped.values())


def fuse(
    network: LayerList, flow: Dataflow, task_for: TaskMaker, searcher: TileSearcher
) -> FusedResult:
    """Raises ValueError if some layer has no legal mapping."""
    start, goal = perf_counter(), searcher.goal
    shapes = LayerShapes(task_for)
    layers, ways = zip(*map(shapes.of, flow.layers, flow.uses), strict=True)
    (run, tensors), buffer = whole_run(flow, layers), layers[0].buffer
    plain = {x: x.query(x.sizes, frozenset(), buffer.bits) for x in shapes.prices.values()}
    searcher.search([*plain.items(), *((x, y) for x in plain for y in x.floor_queries(x.sizes))])
    unfused = NetworkSearch(ScheduleSpace(run, _APART).root, searcher, None).run()
    if not unfused.schedule:
        failures = (
            f"layer {layer.name}: {error}"
            for layer, shape in zip(flow.layers, layers, strict=True)
            for prices, _ in shape.ways[0].parts
            if (error := searcher.errors.get((prices, plain[prices])))
        )
        raise ValueError(next(failures))
    limits = FusionLimits() if buffer.is_present else _APART
    root = ScheduleSpace(run, limits).root
    best = _best_fused(root, limits, searcher, unfused.schedule)

    reporter = ScheduleReporter(network, ways, tensors, root, goal.objective)
    numbers, unit = range(len(tensors)), JOULES if goal.objective is Objective.EDP else 1
    stages = stages_of(best.schedule or unfused.schedule, 0, numbers)
    totals = reporter.totals(stages)
    before = reporter.costs(reporter.totals(stages_of(unfused.schedule, 0, numbers)))
    covered = {"buffer": buffer.memory.name} | limits._asdict() | {"layers": list(limits.layers)}
    space: Facts = {
        "remainders": searcher.has_remainders,
        "fusion": covered if buffer.is_present else None,
    }
    if any(x.mask and len(x.cuts()) > 1 for x in flow.layers):
        space["bands"] = "tried"
    reached = (totals.edp, totals.energy_pj, totals.latency_cycles)[goal.objective]
    totals = replace(
        totals,
        seconds=perf_counter() - start,
        searches=searcher.searches,
        lower_bound=reached if best.is_optimal else best.bound * unit,
        optimal=best.is_optimal,
        layers=[replace(x, optimal=best.is_optimal) for x in totals.layers],
        notes=_notes(flow, buffer) + ["The search reached its memory limit."] * best.is_full,
        space=totals.space | space,
    )
    return FusedResult(
        **vars(totals),
        dram_values=reporter.costs(totals)["dram_values"],
        groups=reporter.groups(stages),
        unfused=before | {"lower_bound": unfused.bound * unit, "optimal": unfused.is_optimal},
    )


def _best_fused(
    root: RunProblem, limits: FusionLimits, searcher: TileSearcher, start: FusedSchedule
) -> NetworkOutcome:
    """Searches narrow spaces for a start, then `root`, and after a quick proof wider spaces."""
    run, can_fuse = root.run, root.buffer.is_present
    for narrow in _NARROW if can_fuse and len(run.layers) > _FEW_LAYERS else ():
        search = NetworkSearch(ScheduleSpace(run, narrow).root, searcher, start)
        start = search.run(_NARROW_EFFORT, _NARROW_TOLERANCE).schedule or start
    best = NetworkSearch(root, searcher, start).run()
    if best.is_optimal and can_fuse and searcher.searches < QUICK_SEARCHES:
        for loops in (1, 2):
            wider = ScheduleSpace(run, limits._replace(lone_loops=loops)).root
            better = NetworkSearch(wider, searcher, best.schedule).run(QUICK_SEARCHES / loops)
            best = replace(best, schedule=better.schedule)
    return best


def _notes(flow: Dataflow, buffer: FusionBuffer) -> list[str]:
    if not buffer.is_present:
        return ["Nothing can fuse: no memory on chip keeps `in` outside all the fanouts."]
    uses = [x for own in flow.uses for x in own]
    if flow.layers[1:] and sum(x.tensor.is_produced for x in uses) == len(flow.layers):
        return ["Nothing can fuse: no layer is known to read another's output."]
    return []
