"""Maps a network one layer at a time, on each design. Equal layers are searched once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.layers import LayerList, NetworkLayer
from einsmith.mapper.results import DesignOutcome, layer_result, network_result
from einsmith.mapper.solving import Goal, SearchOutcome, solve

# Each layer has some ways to run, and each way is a list of parts: the whole, or its bands.
LayerCuts: TypeAlias = Sequence[Sequence[Sequence[NetworkLayer]]]
LayerTasks: TypeAlias = Mapping[NetworkLayer, Task]


def map_on_each(
    network: LayerList, cuts: LayerCuts, designs: Sequence[LayerTasks], goal: Goal
) -> list[DesignOutcome]:
    """Returns each design's outcome. The first design gets its mappings at any time limit."""
    distinct = {_key(task): task for tasks in designs for task in tasks.values()}
    needed = len({_key(x) for x in designs[0].values()})
    outcomes = dict(zip(distinct, solve(list(distinct.values()), goal, needed), strict=True))
    return [_collect(network, cuts, tasks, outcomes, goal) for tasks in designs]


def _key(task: Task) -> object:
    """Returns a key under which equal layers on one architecture are searched once."""
    return id(task.architecture), task.nest, task.bits


def _collect(
    network: LayerList,
    cuts: LayerCuts,
    tasks: LayerTasks,
    outcomes: Mapping[object, SearchOutcome | ValueError],
    goal: Goal,
) -> DesignOutcome:
    """Chooses each layer's best way to run on one design, and adds them up."""
    is_listed = network.is_list and not goal.pareto and goal.mapping is None
    is_single = len(network.layers) == 1 and not is_listed
    solved = {
        layer: outcome
        for layer, task in tasks.items()
        if isinstance(outcome := outcomes[_key(task)], SearchOutcome)
    }
    results = {
        layer: layer_result(layer, tasks[layer], outcome, goal.objective, goal.pareto)
        for layer, outcome in solved.items()
    }

    def cost(cut: Sequence[NetworkLayer]) -> tuple[float, float, float]:
        """Returns the objective, and then what breaks its ties."""
        energy = sum(x.count * results[x].energy_pj for x in cut)
        latency = sum(x.count * results[x].latency_cycles for x in cut)
        return goal.objective.of(energy, latency), energy, latency

    chosen: list[NetworkLayer] = []
    for ways in cuts:
        if not (legal := [cut for cut in ways if all(x in results for x in cut)]):
            failed = next(x for x in ways[0] if x not in results)
            place = "" if is_single else f"layer {failed.name}: "
            return DesignOutcome(error=f"{place}{outcomes[_key(tasks[failed])]}")
        chosen += min(legal, key=cost)
    mappings = [(x.name, solved[x].found[0]) for x in chosen]
    if is_single:
        return DesignOutcome(replace(results[chosen[0]], problem=network.name), None, mappings)
    searches = len({_key(tasks[x]) for x in chosen})
    seconds = sum({_key(tasks[x]): result.seconds for x, result in results.items()}.values())
    totals = network_result(network, [results[x] for x in chosen], searches, seconds)
    if any(ways[1:] for ways in cuts):
        totals = replace(totals, space=totals.space | {"bands": "chosen"})
    return DesignOutcome(totals, None, mappings)
