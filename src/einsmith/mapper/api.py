"""Implements `einsmith.map`: reads its arguments, starts the search, and assembles the result."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf, prod
from numbers import Real
from pathlib import Path
from time import perf_counter
from typing import Any

from einsmith.files import errors_in
from einsmith.frontends.documents import check_known, unknown
from einsmith.mapper import advice
from einsmith.mapper.accelerator import binding, technology
from einsmith.mapper.accelerator.architecture import Architecture
from einsmith.mapper.accelerator.mappings import LoopsByName
from einsmith.mapper.accelerator.search import Objective
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.bits import OperandBits
from einsmith.mapper.designs import Design, read_design, read_mapping, swept
from einsmith.mapper.layers import LayerList, NetworkLayer
from einsmith.mapper.layerwise import LayerCuts, map_on_each
from einsmith.mapper.progress import search_progress
from einsmith.mapper.results import (
    DesignOutcome,
    DesignResult,
    LayerResult,
    NetworkResult,
    SweepResult,
    finite_area,
)
from einsmith.mapper.solving import Goal
from einsmith.mapper.timeloop import has_architecture, writing
from einsmith.mapper.workloads import read_network

MODELS = ("default", "factorflow")


@dataclass(frozen=True)
class _TaskOptions:
    """These options turn a layer and a design into a task for the search."""

    names: Mapping[str, str]  # The user binds these indices to dimensions.
    widths: OperandBits
    has_bias: bool
    is_factorflow: bool
    has_free_drains: bool
    has_remainders: bool

    def task(self, design: Design, layer: NetworkLayer) -> Task:
        statement, sizes, has_bias = layer.statement, layer.sizes, self.has_bias or layer.bias
        is_convolution = binding.is_convolution(statement, sizes)
        architecture = design.for_convolutions if is_convolution else design.usual
        with errors_in(layer.name):
            nest = binding.bind(statement, sizes, architecture, self.names, has_bias, layer.weights)
        bits = self.widths.of(layer, nest)
        return Task(
            architecture, nest, self.is_factorflow, self.has_free_drains, bits, self.has_remainders
        )


def map(
    problem: str | os.PathLike[str],
    sizes: Mapping[str, int] | None = None,
    arch: Any = None,
    *,
    objective: str = "edp",
    model: str = "default",
    mapping: Any = None,
    bind: Mapping[str, str] | None = None,
    bias: bool = False,
    free_drains: bool = False,
    pad: bool = False,
    pareto: bool = False,
    time_limit: float | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    which: str | None = None,
    fuse: bool = False,
    bits: Mapping[str, int] | int | str | None = None,
    remainders: bool = True,
    max_area: float | None = None,
    timeloop: str | os.PathLike[str] | None = None,
    log_progress: bool = False,
) -> LayerResult | NetworkResult | SweepResult:
    """Finds the best mapping of a problem onto an accelerator, and proves that it is.

    The problem is subscripts, index notation, a preset, an MIOpenDriver line, a shipped workload's
    name, a file (of those, of ONNX or of Timeloop's) or a folder of Timeloop's problems. The
    result's fields are the keys of `einsmith map --json`, and it prints as the command does.
    Ctrl-C ends the search, and returns the best so far.
    """
    start = perf_counter()
    objective = _one_of("objective", objective, ("edp", "energy", "latency"))
    seconds = _limit("time limit", time_limit, "seconds")
    goal = Goal(Objective[objective.upper()], bool(pad), bool(pareto), seconds)
    most_mm2 = _limit("largest area", max_area, "mm^2")
    is_factorflow = _one_of("model", model, MODELS) == "factorflow"
    has_remainders = bool(remainders) and not (is_factorflow or pad)
    source = Path(problem) if isinstance(problem, os.PathLike) else problem
    network = read_network(source, {} if sizes is None else sizes, which, bool(fuse))
    if arch is None:
        arch = source if has_architecture(network.context) else "eyeriss"
    design = read_design(arch, network.context)
    _check_compatible(network, goal, fuse, mapping, sweep, timeloop)
    if mapping is not None:
        design, loops = read_mapping(mapping, design, network.context)
        goal = replace(goal, mapping=loops)
    designs = [design] if sweep is None else swept(design, sweep)
    excesses = _area_excesses(designs, most_mm2)
    allowed = [x for x, excess in zip(designs, excesses, strict=True) if not excess]
    widths = OperandBits(bits, network, (x.usual for x in designs))
    names = _chosen_names({} if bind is None else bind, network, design)
    options = _TaskOptions(
        names, widths, bool(bias), is_factorflow, bool(free_drains), has_remainders
    )

    cuts = _cuts(network, goal, design, options)
    parts = [layer for ways in cuts for cut in ways for layer in cut]
    tasks = [{layer: options.task(x, layer) for layer in parts} for x in allowed]
    first_tasks = list(tasks[0].values())
    _check_swept_dimensions(designs[0], first_tasks)
    with search_progress(bool(log_progress)) as show:
        goal = replace(goal, show_progress=show)
        if fuse:
            from einsmith.mapper.fusion.network import fuse_on_each

            found = list(fuse_on_each(network, [partial(options.task, x) for x in allowed], goal))
        else:
            found = map_on_each(network, cuts, tasks, goal)
    if not (first := next((x.result for x in found if x.result), None)):
        raise ValueError(found[0].error)

    notes = [*network.notes, *design.usual.notes, *widths.notes]
    notes += advice.on_stray_names(network, design, names)
    if any(ways[1:] for ways in cuts):
        notes.append("Masked products run in bands of queries, such as [0:128], where that pays.")
    notes += advice.on_area(first, design)
    if timeloop is not None:
        data_spaces = writing.data_spaces_in(network.context)
        notes += writing.write_files(Path(timeloop), found[0].mappings, data_spaces)
    if sweep is None:
        if not (pad or fuse or has_remainders) and mapping is None:
            notes += advice.on_padding(first, first_tasks)
        return replace(first, seconds=perf_counter() - start, notes=notes + first.notes)
    notes += advice.on_resizing(sweep, designs[0])
    heading = {x: getattr(first, x) for x in ("problem", "architecture", "model", "objective")}
    results = _design_results(designs, excesses, found)
    return SweepResult(**heading, seconds=perf_counter() - start, notes=notes, designs=results)


def _one_of(kind: str, given: Any, known: Sequence[str]) -> str:
    if (name := str(given).strip().lower()) not in known:
        raise ValueError(unknown(kind, given, known))
    return name


def _limit(name: str, given: Any, unit: str) -> float:
    if given is not None and not (isinstance(given, Real) and float(given) >= 0):
        raise ValueError(f"the {name} must be 0 or more {unit}, not {given!r:.80}")
    return inf if given is None else float(given)


def _check_compatible(
    network: LayerList, goal: Goal, fuse: bool, mapping: Any, sweep: Any, timeloop: Any
) -> None:
    """Refuses options that do not go together, or with so many layers."""
    if fuse and (goal.pad or goal.pareto or mapping is not None):
        raise ValueError("fusion takes a plain search: no padding, Pareto front or given mapping")
    for option, is_given in (("a mapping", mapping is not None), ("a Pareto front", goal.pareto)):
        if is_given and len(network.layers) > 1:
            raise ValueError(
                f"{option} is for one layer, and this problem has {len(network.layers)}"
            )
    if goal.pareto and (sweep is not None or mapping is not None):
        raise ValueError("a Pareto front takes a search of one design: no sweep, and no mapping")
    if timeloop is not None:
        if fuse or sweep is not None:
            raise ValueError("Timeloop's file has one layer on one design: no fusion, and no sweep")
        writing.check_destination(Path(timeloop), len(network.layers))


def _area_excesses(designs: Sequence[Design], most_mm2: float) -> list[str]:
    """Says of each design that it is too large, or else nothing. At least one must fit."""
    excesses = [_area_over(x.usual, most_mm2) for x in designs]
    if all(excesses):
        lead = "no design is small enough; of the first, " if designs[1:] else ""
        raise ValueError(lead + excesses[0])
    return excesses


def _area_over(architecture: Architecture, most_mm2: float) -> str:
    if (area := technology.area_mm2(architecture)) is None and most_mm2 < inf:
        raise ValueError("no level has an area to limit; give the memories a `class` or `area_um2`")
    return f"its area, {area:.4g} mm^2, is over {most_mm2:g}" if area and area > most_mm2 else ""


def _chosen_names(bind: Any, network: LayerList, design: Design) -> dict[str, str]:
    if not isinstance(bind, Mapping):
        raise TypeError(f"bind must give indices their names, as in {{'a': 'M'}}, not {bind!r:.80}")
    indices = {index: index for layer in network.layers for index in layer.sizes}
    indices = {index.lower(): index for index in indices} | indices
    own = design.usual.dimension_names | design.for_convolutions.dimension_names
    names = sorted(own.union(binding.MATRIX_NAMES, binding.CONVOLUTION_NAMES))
    chosen = {}
    for given, name in bind.items():
        if not (index := indices.get(given, indices.get(str(given).lower()))):
            raise ValueError(f"cannot bind: {unknown('index', given, indices.values())}")
        if str(name).upper() not in names:
            raise ValueError(f"cannot bind {index}: {unknown('dimension', name, names)}")
        chosen[index] = str(name).upper()
    return chosen


def _check_swept_dimensions(design: Design, tasks: Sequence[Task]) -> None:
    aliases = sorted({x.alias for task in tasks for x in task.nest.dimensions})
    for path in design.settings:
        _, is_fixed, name = path.upper().rpartition(".FIXED.")
        if is_fixed:
            check_known(f"cannot sweep {path}", "dimension to loop over named", name, aliases)


def _cuts(network: LayerList, goal: Goal, design: Design, options: _TaskOptions) -> LayerCuts:
    """Returns each layer's ways to run. A Pareto front or a given mapping is for a whole layer."""
    if goal.mapping is not None:
        return [[[_reading_that_fits(goal.mapping, network.layers[0], design, options)]]]
    return [[[layer]] if goal.pareto else layer.cuts() for layer in network.layers]


def _reading_that_fits(
    mapping: LoopsByName, layer: NetworkLayer, design: Design, options: _TaskOptions
) -> NetworkLayer:
    """Returns the layer as written, if the mapping loops over each copy of a repeated operand."""
    loops = [(name.upper(), size) for own in mapping.values() for name, size in own]

    def fits(reading: NetworkLayer) -> bool:
        sizes = options.task(design, reading).nest.sizes
        return all(prod(n for x, n in loops if x == name) >= size for name, size in sizes.items())

    written = layer.as_written
    return written if written and not fits(layer) and fits(written) else layer


def _design_results(
    designs: Sequence[Design], excesses: Sequence[str], found: Iterable[DesignOutcome]
) -> list[DesignResult]:
    """`found` has an outcome for each design that is not too large."""
    searched = iter(found)
    outcomes = [DesignOutcome(error=excess) if excess else next(searched) for excess in excesses]
    return [
        DesignResult(dict(design.settings), x.result, x.error, finite_area(design.usual))
        for design, x in zip(designs, outcomes, strict=True)
    ]
