"""Turns a schedule into the result that `map` returns. docs/fusion.md lists its keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.mapper.accelerator.search import FoundMapping, Objective
from einsmith.mapper.fusion import report
from einsmith.mapper.fusion.buffer import FusionBuffer, TensorCopy
from einsmith.mapper.fusion.dataflow import StoredTensor
from einsmith.mapper.fusion.layers import IndexCut
from einsmith.mapper.fusion.search import FusedSchedule
from einsmith.mapper.fusion.space import RunProblem, ScheduleStep, TileProblem
from einsmith.mapper.layers import LayerList, NetworkLayer
from einsmith.mapper.results import JOULES, LayerResult, NetworkResult, layer_result, network_result
from einsmith.mapper.solving import SearchOutcome
from einsmith.reports.facts import Facts


@dataclass(frozen=True, repr=False, kw_only=True)
class FusedResult(NetworkResult):
    dram_values: int
    groups: list[Facts]
    unfused: Facts

    def __str__(self) -> str:
        return report.of_fusion(self.to_dict())


class HeldTensor(NamedTuple):
    tensor: int
    values: int


@dataclass
class ScheduledStage:
    """A layer, or a shared loop around stages. Its numbers are the network's."""

    layers: range
    held: list[HeldTensor] = field(default_factory=list)  # The buffer keeps these while it runs.
    copies: list[TensorCopy] = field(default_factory=list)
    cuts: tuple[IndexCut, ...] = ()  # A loop has one for each layer.
    body: list["ScheduledStage"] = field(default_factory=list)
    way: int = 0
    tiles: list[tuple[TileProblem, FoundMapping]] = field(default_factory=list)

    def walk(self) -> Iterator["ScheduledStage"]:
        yield self
        for stage in self.body:
            yield from stage.walk()

    def take(self, step: ScheduleStep, tensors: Sequence[int]) -> None:
        self.held += (HeldTensor(tensors[x], values) for x, values in step.held)
        self.copies += (x._replace(tensor=tensors[x.tensor]) for x in step.copies)
        self.cuts = step.loop.cuts if step.loop else self.cuts
        self.way = step.way

    def unfold(self, schedule: FusedSchedule, tensors: Sequence[int]) -> None:
        """Takes in the choices of a subproblem, whose tensors have these numbers."""
        if isinstance(problem := schedule.problem, TileProblem):
            self.tiles += [(problem, schedule.mapping.found)] if schedule.mapping else []
        elif problem.is_sequence:
            self.body = stages_of(schedule, self.layers.start, tensors)
        else:
            ((step, parts),) = schedule.steps
            self.take(step, tensors)
            for part in parts:
                self.unfold(part, tensors)


def stages_of(schedule: FusedSchedule, first: int, tensors: Sequence[int]) -> list[ScheduledStage]:
    """Unfolds the schedule of a sequence, whose layers start at `first` and use `tensors`."""
    stages = []
    for step, (part,) in schedule.steps:
        stages.append(
            stage := ScheduledStage(range(first + step.layers.start, first + step.layers.stop))
        )
        stage.take(step, tensors)
        stage.unfold(part, [tensors[x] for x in step.tensors])
    return stages


@dataclass(frozen=True)
class ScheduleReporter:
    network: LayerList
    ways: Sequence[Sequence[Sequence[NetworkLayer]]]  # Each layer has its ways, with their parts.
    tensors: Sequence[StoredTensor]
    root: RunProblem
    objective: Objective

    @property
    def _buffer(self) -> FusionBuffer:
        return self.root.buffer

    def totals(self, stages: Sequence[ScheduledStage]) -> NetworkResult:
        """Adds up the layers and the copies of some stages."""
        every = [x for stage in stages for x in stage.walk()]
        result = network_result(self.network, [x for y in every for x in self._layers(y)], 0, 0)
        buffer, counts, levels = self._buffer, result.counts, result.levels
        copies = [x for stage in every for x in stage.copies]
        for copy in copies:
            for at, is_write, energy, cycles in copy.ends:
                counts[levels[at]["name"]][copy.role + 3 * is_write] += copy.values
                levels[at]["energy_pj"] += energy
                for key in {
                    "write_cycles" if is_write else "read_cycles",
                    "shared_cycles",
                } & levels[at].keys():
                    levels[at][key] += cycles
        energy, cycles = buffer.price(copies)
        for at, leakage in buffer.leakages.items():
            levels[at]["energy_pj"] += leakage * cycles
        energy, latency = result.energy_pj + energy, result.latency_cycles + cycles
        return replace(
            result,
            counts={name: list(map(round, own)) for name, own in counts.items()},
            macs=sum(map(self._macs, every)),
            energy_pj=energy,
            latency_cycles=latency,
            edp=energy * JOULES * latency,
            utilisation=result.utilisation * result.latency_cycles / latency,
        )

    def costs(self, totals: NetworkResult) -> Facts:
        outside = {totals.levels[at]["name"] for at in self._buffer.outer}
        return {
            "energy_pj": totals.energy_pj,
            "latency_cycles": totals.latency_cycles,
            "edp": totals.edp,
            "dram_values": sum(sum(totals.counts[name]) for name in outside),
        }

    def groups(self, stages: Sequence[ScheduledStage]) -> list[Facts]:
        """Joins the stages between which a tensor stays on chip."""
        groups: list[list[ScheduledStage]] = []
        for stage in stages:
            filled = {x.tensor for x in stage.copies if x.ends[-1][:2] == (self._buffer.at, True)}
            kept = {x.tensor for x in groups[-1][-1].held} if groups else set()
            if any(x.tensor in kept - filled for x in stage.held):
                groups[-1].append(stage)
            else:
                groups.append([stage])
        return [
            {"layers": [self._name(x) for stage in group for x in stage.layers]}
            | self.costs(self.totals(group))
            | {"footprint": ceil_div(max(map(self._peak, group)), self._buffer.memory.word)}
            | {"schedule": list(map(self._described, group))}
            for group in groups
        ]

    def _name(self, layer: int) -> str:
        return self.ways[layer][-1][0].name

    def _macs(self, stage: ScheduledStage) -> int:
        """Counts a layer's multiply-adds, without those of a padded last tile."""
        parts = zip(self.ways[stage.layers[0]][stage.way], stage.tiles, strict=False)
        return sum(x.count * (x.macs or tile.prices.whole.nest.macs) for x, (tile, _) in parts)

    def _layers(self, stage: ScheduledStage) -> Iterator[LayerResult]:
        parts = self.ways[stage.layers[0]][stage.way]
        for part, (tile, found) in zip(parts, stage.tiles, strict=False):
            turns = tile.count * tile.prices.turns(tile.query.extents)
            # Its area and its bypasses are those of the architecture as it is.
            task = replace(found.task, architecture=tile.prices.whole.architecture)
            layer = replace(part, count=turns, macs=None)
            yield layer_result(layer, task, SearchOutcome([found]), self.objective, False)

    def _peak(self, stage: ScheduledStage) -> int:
        """Returns the most bits that the buffer holds while a stage runs."""
        at, word = self._buffer.at, self._buffer.memory.word
        own = (
            task.footprint(task.architecture.memories[at], task.extents(loops[at:])) * word
            for _, (task, loops, _) in stage.tiles
        )
        held = sum(n * self.root.run.tensors[x].width for x, n in stage.held)
        return held + max((*own, *map(self._peak, stage.body)))

    def _described(self, stage: ScheduledStage) -> Facts:
        names = [level.name for level in self._buffer.levels]
        facts: Facts = {
            "holds": [{"tensor": self.tensors[x].name, "values": n} for x, n in stage.held],
            "copies": [
                {"tensor": self.tensors[x.tensor].name, "values": x.values}
                | {"from": None, "to": None}
                | {"to" if end.is_write else "from": names[end.at] for end in x.ends}
                for x in stage.copies
            ],
        }
        if stage.tiles:
            tiles = [
                {"name": x.name, "runs": x.count, "dimensions": x.dimensions, "mapping": x.mapping}
                for x in self._layers(stage)
            ]
            return {"layer": self._name(stage.layers[0])} | facts | {"tiles": tiles}
        cuts = [
            {"layer": self._name(at), "index": x.name, "tile": x.tile, "of": x.top, "lag": x.lag}
            for at, x in zip(stage.layers, stage.cuts, strict=True)
        ]
        loop = {"turns": max(x.turns + x.lag for x in stage.cuts), "cuts": cuts}
        return loop | facts | {"body": list(map(self._described, stage.body))}
