"""Defines what `map` returns.

The fields are the keys of `--json`, listed in docs/accelerators.md.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from math import inf, sqrt
from typing import NamedTuple

from einsmith.mapper import report
from einsmith.mapper.accelerator.architecture import OPERANDS, Architecture
from einsmith.mapper.accelerator.mappings import FORMAT, mapping_text
from einsmith.mapper.accelerator.search import FoundMapping, Objective
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.accelerator.technology import area_mm2
from einsmith.mapper.layers import LayerList, NetworkLayer
from einsmith.mapper.solving import SearchOutcome
from einsmith.reports.facts import Facts

JOULES = 1e-12  # This is one picojoule.


@dataclass(frozen=True, repr=False, kw_only=True)
class MapResult:
    format: int = FORMAT
    problem: str
    architecture: str
    model: str
    objective: str
    seconds: float
    notes: list[str]

    def to_dict(self) -> Facts:
        return asdict(self)

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False, kw_only=True)
class CostedResult(MapResult):
    counts: dict[str, list[int]]
    macs: int
    energy_pj: float
    latency_cycles: float
    edp: float
    utilisation: float
    lower_bound: float | None
    optimal: bool
    levels: list[Facts]
    space: Facts  # It says which mappings the search covered.
    area_mm2: float | None


@dataclass(frozen=True, repr=False, kw_only=True)
class LayerResult(CostedResult):
    name: str
    count: int
    statement: str
    dimensions: dict[str, int]
    binding: dict[str, list[str]]
    aliases: dict[str, str]
    mapping: dict[str, str]
    bits: dict[str, int] | None
    bound_by: str
    padded: dict[str, int]
    tried: list[dict[str, int]]
    front: list[Facts]

    def __str__(self) -> str:
        return report.of_layer(self.to_dict())


@dataclass(frozen=True, repr=False, kw_only=True)
class NetworkResult(CostedResult):
    layers: list[LayerResult]
    searches: int
    skipped: list[dict[str, str]]

    def __str__(self) -> str:
        return report.of_network(self.to_dict())


class DesignOutcome(NamedTuple):
    """The search of one design gives a result, or else an error."""

    result: LayerResult | NetworkResult | None = None
    error: str | None = None
    mappings: Sequence[tuple[str, FoundMapping]] = ()  # Each unfused layer has one, by its name.


@dataclass(frozen=True)
class DesignResult:
    settings: Facts
    result: LayerResult | NetworkResult | None
    error: str | None = None
    area_mm2: float | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class SweepResult(MapResult):
    designs: list[DesignResult]

    def __str__(self) -> str:
        return report.of_sweep(self.to_dict())


def _point(found: FoundMapping) -> Facts:
    cost = found.cost
    return {
        "mapping": mapping_text(found.task, found.loops),
        "energy_pj": float(cost.energy),
        "latency_cycles": float(cost.latency),
        "edp": cost.energy * JOULES * cost.latency,
        "utilisation": cost.utilisation,
    }


def _padded(task: Task, found: FoundMapping) -> dict[str, int]:
    return {x: n for x, n in found.task.nest.sizes.items() if n != task.nest.sizes[x]}


def _levels(found: FoundMapping) -> list[Facts]:
    task, loops, cost = found
    architecture, rows = task.architecture, []
    for at, level in enumerate(architecture.levels):
        row: Facts = {"name": level.name, "type": type(level).__name__.lower()}
        row["loops"] = [list(loop) for loop in loops[at]]
        if at in cost.energies:
            row["energy_pj"] = float(cost.energies[at])
        if memory := architecture.memories.get(at):
            row["read_cycles"], row["write_cycles"], shared = cost.ports[at]
            row |= {"shared_cycles": shared} if memory.shared_bw < inf else {}
            row["footprint"] = task.footprint(memory, task.extents(loops[at:]))
            row["capacity"] = memory.size and memory.capacity
            row["word_bits"] = None if memory.counts_values else memory.word
            row["keeps"] = list(memory.keeps)
        else:
            row["mesh"] = architecture.fanouts[at].mesh
        rows.append(row)
    energy, cycles = float(cost.energies[len(rows)]), float(cost.compute_cycles)
    compute = {"name": architecture.compute.name, "type": "compute", "energy_pj": energy}
    return [*rows, compute | {"cycles": cycles}]


def _bound_by(levels: Sequence[Facts], latency: float) -> str:
    parts = [("compute", levels[-1]["cycles"])]
    for level in levels:
        parts += [(f"{level['name']} {x}s", level.get(f"{x}_cycles", 0)) for x in ("read", "write")]
        parts += [(f"{level['name']} accesses", level.get("shared_cycles", 0))]
    return " and ".join(name for name, cycles in parts if cycles >= latency * (1 - 1e-9))


def _relaxations(task: Task) -> list[str]:
    return [
        f"{level.name}: `fixed` {alias} is lowered from {wanted} to {most}, "
        f"to divide what is left of {alias}."
        if least == most
        else f"{level.name}: `fixed` {alias}{wanted} does not divide what is left of {alias}, "
        f"so the factor may be from {least} to {most}."
        for level, demands in zip(task.architecture.levels, task.fixed, strict=True)
        for alias, _, least, most in demands
        if least != (wanted := level.fixed[alias]) < 1 << 62  # That stands for the whole.
    ]


def finite_area(architecture: Architecture) -> float | None:
    """Returns the area in a form that JSON has."""
    area = area_mm2(architecture)
    return None if area == inf else area


def layer_result(
    layer: NetworkLayer, task: Task, outcome: SearchOutcome, objective: Objective, has_front: bool
) -> LayerResult:
    best, nest = outcome.found[0], task.nest
    levels, unit = _levels(best), JOULES if objective is Objective.EDP else 1
    point = _point(best)
    reached = point[report.VALUES[objective.name.lower()]]
    bound = reached if outcome.is_optimal else outcome.bound and float(outcome.bound * unit)
    front = sorted(outcome.found, key=lambda found: found.cost.latency) if has_front else []
    return LayerResult(
        problem=layer.name,
        architecture=task.architecture.name,
        model="factorflow" if task.is_factorflow else "default",
        objective=objective.name.lower(),
        seconds=outcome.seconds,
        notes=[*_relaxations(best.task), *outcome.notes],
        counts={levels[at]["name"]: counts for at, counts in best.cost.counts.items()},
        macs=layer.macs or nest.macs,
        lower_bound=bound,
        optimal=outcome.is_optimal,
        levels=levels,
        name=layer.name,
        count=layer.count,
        statement=str(layer.statement),
        dimensions=nest.sizes,
        binding={dimension.name: list(dimension.indices) for dimension in nest.dimensions},
        aliases={x.name: x.alias for x in nest.dimensions if x.alias != x.name},
        bits=dict(zip(OPERANDS, task.bits, strict=True)) if task.bits else None,
        space={
            "remainders": best.task.remainders and not best.task.has_few_factors,
            "bypasses": [x.name for x in task.architecture.memories.values() if x.may_keep],
        },
        area_mm2=finite_area(task.architecture),
        bound_by=_bound_by(levels, best.cost.latency),
        padded=_padded(task, best),
        tried=list(outcome.tried),
        front=[_point(found) | {"padded": _padded(task, found)} for found in front],
        **point,
    )


def network_result(
    network: LayerList, layers: list[LayerResult], searches: int, seconds: float
) -> NetworkResult:
    """Adds up layers that run in turn, each starting and ending in the outermost memory."""
    first = layers[0]
    energy = sum(x.count * x.energy_pj for x in layers)
    latency = sum(x.count * x.latency_cycles for x in layers)
    bound = sum(x.count * (x.lower_bound or 0) for x in layers)
    if first.objective == "edp":
        # A product of sums is no less than this, by the Cauchy-Schwarz inequality.
        bound = sum(x.count * sqrt(x.lower_bound or 0) for x in layers) ** 2
    levels = [
        {key: level[key] for key in ("name", "type")}
        | {
            key: sum(x.count * x.levels[at][key] for x in layers)
            for key in ("energy_pj", "read_cycles", "write_cycles", "shared_cycles", "cycles")
            if key in level
        }
        for at, level in enumerate(first.levels)
    ]
    return NetworkResult(
        problem=network.name,
        architecture=" and ".join(sorted({x.architecture for x in layers})),
        model=first.model,
        objective=first.objective,
        seconds=seconds,
        notes=[],
        counts={
            name: [sum(x.count * x.counts[name][at] for x in layers) for at in range(6)]
            for name in first.counts
        },
        macs=sum(x.count * x.macs for x in layers),
        energy_pj=energy,
        latency_cycles=latency,
        edp=energy * JOULES * latency,
        utilisation=sum(x.count * x.utilisation * x.latency_cycles for x in layers) / latency,
        lower_bound=bound,
        optimal=all(x.optimal for x in layers),
        levels=levels,
        space=first.space | {"remainders": all(x.space["remainders"] for x in layers)},
        area_mm2=first.area_mm2,
        layers=layers,
        searches=searches,
        skipped=network.skipped,
    )
