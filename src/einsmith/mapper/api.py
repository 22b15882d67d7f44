"""Implements `einsmith.map`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf, prod
from numbers import Real
from pathlib import Path
from time import perf_counter
from typing import Any

from einsmith.files import errors_in
from einsmith.frontends.documents import check_known, unknown
from einsmith.mapper.accelerator import binding, technology
from einsmith.mapper.accelerator.architecture import Architecture
from einsmith.mapper.accelerator.mappings import LoopsByName
from einsmith.mapper.accelerator.nest import prime_powers
from einsmith.mapper.accelerator.search import FoundMapping, Objective
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.bits import OperandBits
from einsmith.mapper.designs import Design, read_design, read_mapping, swept
from einsmith.mapper.progress import search_progress
from einsmith.mapper.results import (
    DesignResult,
    LayerResult,
    NetworkResult,
    SweepResult,
    finite_area,
    layer_result,
    network_result,
)
from einsmith.mapper.solving import Goal, SearchOutcome, solve
from einsmith.mapper.timeloop import has_architecture, writing
from einsmith.mapper.workloads import LayerList, NetworkLayer, read_network

MODELS = ("default", "factorflow")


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
    goal = Goal(
        Objective[objective.upper()],
        bool(pad),
        bool(pareto),
        _limit("time limit", time_limit, "seconds"),
    )
    most_mm2 = _limit("largest area", max_area, "mm^2")
    is_factorflow = _one_of("model", model, MODELS) == "factorflow"
    has_remainders = bool(remainders) and not (is_factorflow or pad)
    source = Path(problem) if isinstance(problem, os.PathLike) else problem
    network = read_network(source, {} if sizes is None else sizes, which, bool(fuse))
    if arch is None:
        arch = source if has_architecture(network.context) else "eyeriss"
    design = read_design(arch, network.context)
    is_listed = network.is_list and not pareto and mapping is None
    is_single = len(network.layers) == 1 and not is_listed
    if fuse and (pad or pareto or mapping is not None):
        raise ValueError("fusion takes a plain search: no padding, Pareto front or given mapping")
    for option, is_given in (("a mapping", mapping is not None), ("a Pareto front", pareto)):
        if is_given and len(network.layers) > 1:
            raise ValueError(
                f"{option} is for one layer, and this problem has {len(network.layers)}"
            )
    if pareto and (sweep is not None or mapping is not None):
        raise ValueError("a Pareto front takes a search of one design: no sweep, and no mapping")
    if timeloop is not None:
        if fuse or sweep is not None:
            raise ValueError("Timeloop's file has one layer on one design: no fusion, and no sweep")
        writing.check_destination(Path(timeloop), len(network.layers))
    if mapping is not None:
        design, loops = read_mapping(mapping, design, network.context)
        goal = replace(goal, mapping=loops)
    designs = [design] if sweep is None else swept(design, sweep)

    too_large = [_area_over(x.usual, most_mm2) for x in designs]
    if all(too_large):
        raise ValueError(
            ("no design is small enough; of the first, " if designs[1:] else "") + too_large[0]
        )
    widths = OperandBits(bits, network, (x.usual for x in designs))
    chosen = _chosen_names({} if bind is None else bind, network, design)

    def task_for(layer: NetworkLayer, design: Design) -> Task:
        statement, sizes, has_bias = layer.statement, layer.sizes, bool(bias) or layer.bias
        is_convolution = binding.is_convolution(statement, sizes)
        architecture = design.for_convolutions if is_convolution else design.usual
        with errors_in(layer.name):
            nest = binding.bind(statement, sizes, architecture, chosen, has_bias, layer.weights)
        own = widths.of(layer, nest)
        return Task(architecture, nest, is_factorflow, bool(free_drains), own, has_remainders)

    if goal.mapping is not None:
        cuts = [[[_reading_that_fits(goal.mapping, network.layers[0], design, task_for)]]]
    else:
        cuts = [[[layer]] if pareto else layer.cuts() for layer in network.layers]
    parts = [layer for ways in cuts for cut in ways for layer in cut]
    tasks = [
        {} if excess else {layer: task_for(layer, x) for layer in parts}
        for x, excess in zip(designs, too_large, strict=True)
    ]
    first_tasks = list(next(filter(None, tasks)).values())
    _check_swept_dimensions(designs[0], first_tasks)
    found: list[tuple[LayerResult | NetworkResult | None, str | None]]
    best: list[tuple[str, FoundMapping]] = []
    with search_progress(bool(log_progress)) as show:
        goal = replace(goal, show_progress=show)
        if fuse:
            from einsmith.mapper.fusion.network import fuse_on_each

            allowed = (x for x, excess in zip(designs, too_large, strict=True) if not excess)
            makers = [partial(task_for, design=x) for x in allowed]
            found = list(fuse_on_each(network, makers, goal))
        else:
            outcomes = _solve_distinct(searched := list(filter(None, tasks)), goal)
            found = [_collect(network, cuts, x, outcomes, goal, is_single, best) for x in searched]
    notes = [*network.notes, *design.usual.notes, *widths.notes]
    notes += _stray_names(network, design, chosen)
    results = [
        DesignResult(
            dict(x.settings), *((None, excess) if excess else found.pop(0)), finite_area(x.usual)
        )
        for x, excess in zip(designs, too_large, strict=True)
    ]
    if not (first := next((x.result for x in results if x.result), None)):
        raise ValueError(results[too_large.index("")].error)
    if any(ways[1:] for ways in cuts):
        notes.append("Masked products run in bands of queries, such as [0:128], where that pays.")
    if first.area_mm2 and (unpriced := technology.unpriced(design.usual)):
        notes.append(
            f"The area leaves out {', '.join(unpriced)}; give each a `class` or `area_um2`."
        )
    if timeloop is not None:
        notes += writing.write_files(Path(timeloop), best, writing.data_spaces_in(network.context))
    if sweep is None:
        if (
            not (pad or fuse or has_remainders)
            and mapping is None
            and _padding_may_pay(first, first_tasks)
        ):
            notes.append("Some sizes do not divide among the fanouts; --pad may do better.")
        return replace(first, seconds=perf_counter() - start, notes=notes + first.notes)
    resized = {str(path).lower().removesuffix(".size") for path in sweep}
    notes += [
        f"{x.name}: its energies stay as given, whatever its size, since it has no `class`."
        for x in designs[0].usual.memories.values()
        if x.name.lower() in resized and not x.class_
    ]
    heading = {x: getattr(first, x) for x in ("problem", "architecture", "model", "objective")}
    return SweepResult(**heading, seconds=perf_counter() - start, notes=notes, designs=results)


def _one_of(kind: str, given: Any, known: Sequence[str]) -> str:
    if (name := str(given).strip().lower()) not in known:
        raise ValueError(unknown(kind, given, known))
    return name


def _limit(name: str, given: Any, unit: str) -> float:
    if given is not None and not (isinstance(given, Real) and float(given) >= 0):
        raise ValueError(f"the {name} must be 0 or more {unit}, not {given!r:.80}")
    return inf if given is None else float(given)


def _area_over(architecture: Architecture, most_mm2: float) -> str:
    """Says that an architecture is too large, or else nothing."""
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


def _stray_names(network: LayerList, design: Design, chosen: Mapping[str, str]) -> list[str]:
    """Returns a note for each constrained dimension that the problem lacks, as it may be a typo."""
    indices = {index.upper() for layer in network.layers for index in layer.sizes}
    known = indices.union(chosen.values(), binding.MATRIX_NAMES, binding.CONVOLUTION_NAMES)
    return [
        f"The architecture constrains {name}, which is no dimension of this problem."
        for name in sorted(design.usual.dimension_names - known)
    ]


def _padding_may_pay(result: LayerResult | NetworkResult, tasks: Sequence[Task]) -> bool:
    """Tells whether most multipliers idle, and a size that they could share has a large prime."""
    return result.utilisation < 0.5 and any(
        max(prime_powers(task.nest.sizes[name])) > fanout.mesh
        for task in tasks
        for at, fanout in task.architecture.fanouts.items()
        for name in task.allowed(at)
    )


def _check_swept_dimensions(design: Design, tasks: Sequence[Task]) -> None:
    aliases = sorted({x.alias for task in tasks for x in task.nest.dimensions})
    for path in design.settings:
        _, is_fixed, name = path.upper().rpartition(".FIXED.")
        if is_fixed:
            check_known(f"cannot sweep {path}", "dimension to loop over named", name, aliases)


def _reading_that_fits(
    mapping: LoopsByName,
    layer: NetworkLayer,
    design: Design,
    task_for: Callable[[NetworkLayer, Design], Task],
) -> NetworkLayer:
    """Returns the layer as written, if the mapping loops over each copy of a repeated operand."""
    loops = [(name.upper(), size) for own in mapping.values() for name, size in own]

    def fits(reading: NetworkLayer) -> bool:
        sizes = task_for(reading, design).nest.sizes
        return all(prod(n for x, n in loops if x == name) >= size for name, size in sizes.items())

    written = layer.as_written
    return written if written and not fits(layer) and fits(written) else layer


def _key(task: Task) -> object:
    """Returns a key under which equal layers on one architecture are searched once."""
    return id(task.architecture), task.nest, task.bits


def _solve_distinct(
    designs: Sequence[Mapping[NetworkLayer, Task]], goal: Goal
) -> dict[object, SearchOutcome | ValueError]:
    """Solves each design's tasks, by key. Those of the first get a mapping at any time limit."""
    distinct = {_key(task): task for own in designs for task in own.values()}
    needed = len({_key(x) for x in designs[0].values()})
    return dict(zip(distinct, solve(list(distinct.values()), goal, needed), strict=True))


def _collect(
    network: LayerList,
    cuts: Sequence[Sequence[Sequence[NetworkLayer]]],
    tasks: Mapping[NetworkLayer, Task],
    outcomes: Mapping[object, SearchOutcome | ValueError],
    goal: Goal,
    is_single: bool,
    best: list[tuple[str, FoundMapping]],
) -> tuple[LayerResult | NetworkResult | None, str | None]:
    """Returns one design's result, or else its error. `cuts` has each layer's ways to run.

    It adds the name and the mapping of each layer in the result to `best`.
    """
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
            return None, f"{place}{outcomes[_key(tasks[failed])]}"
        chosen += min(legal, key=cost)
    best += [(x.name, solved[x].found[0]) for x in chosen]
    if is_single:
        return replace(results[chosen[0]], problem=network.name), None
    searches = len({_key(tasks[x]) for x in chosen})
    seconds = sum({_key(tasks[x]): result.seconds for x, result in results.items()}.values())
    return network_result(network, [results[x] for x in chosen], searches, seconds), None
