"""Writes a mapping, with its problem and architecture, as one file that `timeloop-model` runs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import inf, prod
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import yaml

from einsmith.files import errors_in, replace_files
from einsmith.mapper.accelerator.architecture import OPERANDS, Memory, StorageLevel
from einsmith.mapper.accelerator.nest import Dataspace, MappedNest, NestDimension
from einsmith.mapper.accelerator.search import FoundMapping
from einsmith.mapper.accelerator.task import MappedLoop, Task
from einsmith.mapper.timeloop.fanouts import dummy_above, storage_levels
from einsmith.mapper.timeloop.files import YAML_SUFFIXES
from einsmith.mapper.timeloop.problems import read_timeloop_problem

HEADER = "# Written by einsmith. Evaluate it with timeloop-model.\n"
_MOST_ENTRIES = (1 << 32) - 1  # Timeloop reads no larger size, but its DRAM needs none.

_Loops = dict[str, list[MappedLoop]]  # The keys are levels' names.


def data_spaces_in(context: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the names of `in`, `w` and `out` in Timeloop's problem, or else the usual ones."""
    if not context:
        return "Inputs", "Weights", "Outputs"
    (statement,) = read_timeloop_problem(context).program.statements
    return tuple(x.tensor for x in (*statement.factors, statement.output))


def check_destination(path: Path, layers: int) -> None:
    """Refuses what `write_files` would, as far as that is known before a search."""
    is_file = path.suffix.lower() in YAML_SUFFIXES
    if is_file and layers > 1:
        raise ValueError(f"cannot write {path}: each layer takes a file, so name a folder")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not is_file and not path.is_dir() and (path.exists() or path.suffix[1:].isalpha()):
        raise ValueError(f"cannot write {path}: name a folder, or a file that ends in .yaml")
    for file in [path] if is_file else path.glob("*.yaml"):
        if file.exists() and not _is_ours(file):
            raise ValueError(f"cannot write {path}: einsmith did not write {file}")


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(errors="replace") as file:
        return file.read(len(HEADER)) == HEADER


def write_files(
    path: Path, layers: Sequence[tuple[str, FoundMapping]], data_spaces: Sequence[str]
) -> list[str]:
    """Writes one layer to a YAML file, or each into a folder. Returns notes on what will differ."""
    check_destination(path, len(layers))
    is_file, contents, notes = path.suffix.lower() in YAML_SUFFIXES, {}, list[str]()
    for at, (name, found) in enumerate(layers):
        with errors_in(f"cannot write {name} for Timeloop"):
            document = _document(found, data_spaces, notes)
        text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=100)
        label = re.sub(r"[^\w.-]+", "_", name)[:100]
        file = path.name if is_file else f"{at:0{len(str(len(layers)))}}-{label}.yaml"
        contents[file] = (HEADER + text).encode()
    folder = path.parent if is_file else path
    try:
        folder.mkdir(exist_ok=True)
        replace_files(folder, contents)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
    written = path if is_file else f"{len(layers)} file(s) in {path}"
    return [f"Wrote {written} for timeloop-model.", *dict.fromkeys(notes)]


def _document(found: FoundMapping, spaces: Sequence[str], notes: list[str]) -> dict[str, Any]:
    """Returns Timeloop's keys. `spaces` names the operands `in`, `w` and `out`."""
    architecture = found.task.architecture
    task = replace(found.task, nest=_without_scalars(found.task.nest))
    loops = {x.name: list(own) for x, own in zip(architecture.levels, found.loops, strict=True)}
    levels = list(_one_axis_each(task, loops, notes))
    # A permutation is a string of single letters.
    spare = (x for x in ascii_uppercase if x not in task.nest.sizes)
    letters = {x: x if x in list(ascii_uppercase) else next(spare) for x in task.nest.sizes}
    notes += _differences(found)
    return {
        "problem": _problem(task.nest, letters, spaces),
        "architecture": _architecture(task, levels),
        "ERT": {"version": 0.4, "tables": list(_energies(task))},
        "mapping": list(_directives(task, levels, loops, letters, spaces)),
    }


def _without_scalars(nest: MappedNest) -> MappedNest:
    """Gives a scalar an axis of length 1, since Timeloop's projections cannot be empty."""
    if Dataspace(()) not in nest.operands:
        return nest
    name = next(x for x in ascii_uppercase if x not in nest.sizes)
    inputs, weights, output = nest.operands

    def widened(operand: Dataspace) -> Dataspace:
        return operand if operand.dimensions else Dataspace((name,))

    operands = widened(inputs), weights and widened(weights), widened(output)
    return MappedNest((*nest.dimensions, NestDimension(name, 1, name)), operands, nest.bias)


def _differences(found: FoundMapping) -> Iterator[str]:
    task, architecture = found.task, found.task.architecture
    if not task.free_drains:
        yield "Timeloop charges no read when an output leaves a memory; see --free-drains."
    if task.nest.bias:
        yield "Timeloop's outputs start from zero, and these start from stored values."
    if task.extents(found.loops) != task.nest.sizes:
        yield "Timeloop counts short tiles in another way; see --no-remainders."
    for name in dict.fromkeys(_keepers_of_gaps(found)):
        yield (
            f"{name}: Timeloop's tiles also hold the values that a stride or a dilation skips, so "
            "they need more room, and may be fetched more or less often."
        )
    for fanout in architecture.fanouts.values():
        for key in (x for x in ("hop_pj", "power_gating") if getattr(fanout, x)):
            yield f"{fanout.name}: `{key}` is left out of Timeloop's file."
        if not fanout.reduction:
            yield f"{fanout.name}: without reduction, Timeloop charges a read for adding each sum."
    if architecture.compute.cycles != 1:
        yield f"{architecture.compute.name}: `cycles` is left out of Timeloop's file."


def _keepers_of_gaps(found: FoundMapping) -> Iterator[str]:
    """Yields each memory whose tile of a window is less than the interval that bounds it."""
    task = found.task
    for _, operand, parent, _ in task.streams:
        tile = task.extents(found.loops[parent:])
        for window in operand.windows:
            reach = sum((tile[x] - 1) * step for x, step in zip(*window, strict=True))
            if window.span(tile) <= reach:
                yield task.architecture.levels[parent].name


def _one_axis_each(task: Task, loops: _Loops, notes: list[str]) -> Iterator[StorageLevel]:
    """Yields the storage levels, and moves loops so that no mesh has a dimension on both axes.

    Timeloop's mappings cannot say that. Where it must be, Y gets a level of its own.
    """
    for level in storage_levels(task.architecture):
        x, y = level.along_x, level.along_y
        if not (x and y and dict(loops[x]).keys() & dict(loops[y]).keys()):
            yield level
        elif placed := _placement(task, x, y, task.extents([loops[x], loops[y]])):
            loops[x], loops[y] = placed
            yield level
        else:
            notes.append(
                f"A dimension covers both {x} and {y}, which Timeloop cannot say of one mesh. The "
                "mapping fits the architecture written with it, which has a level between them."
            )
            yield from (level._replace(along_y=""), StorageLevel(dummy_above(y), along_y=y))


def _placement(
    task: Task, along_x: str, along_y: str, factors: Mapping[str, int]
) -> list[list[MappedLoop]] | None:
    """Returns the loops along X and Y, if each factor can lie along one of them whole."""
    places = {x.name: at for at, x in task.architecture.fanouts.items()}
    axes, loops = (places[along_x], places[along_y]), [x for x in factors.items() if x[1] > 1]
    for chosen in product(*([at for at in axes if x in task.allowed(at)] for x, _ in loops)):
        placed = [[x for x, own in zip(loops, chosen, strict=True) if own == at] for at in axes]
        meshes = (task.architecture.fanouts[at].mesh for at in axes)
        if all(prod(n for _, n in own) <= mesh for own, mesh in zip(placed, meshes, strict=True)):
            return placed
    return None


def _problem(nest: MappedNest, letters: Mapping[str, str], spaces: Sequence[str]) -> dict[str, Any]:
    steps: dict[str, int] = {}

    def term(name: str, step: int) -> list[str]:
        if step == 1:
            return [letters[name]]
        steps[coefficient := f"step{step}"] = step
        return [letters[name], coefficient]

    data_spaces: list[dict[str, Any]] = []
    for name, operand in zip(spaces, nest.operands, strict=True):
        if operand:
            axes = [[term(x, 1)] for x in operand.plain]
            axes += [list(map(term, *window)) for window in operand.windows]
            data_spaces.append({"name": name, "projection": axes})
    data_spaces[-1]["read_write"] = True
    shape = {"name": "einsmith", "dimensions": list(letters.values()), "data_spaces": data_spaces}
    if steps:
        shape["coefficients"] = [{"name": x, "default": step} for x, step in steps.items()]
    return {"shape": shape, "instance": {letters[x]: n for x, n in nest.sizes.items()}}


def _operand_in(task: Task, memory: Memory) -> int:
    """Returns an operand whose width stands for all that a memory keeps."""
    kept = [at for at, x in enumerate(OPERANDS) if x in memory.keeps and task.nest.operands[at]]
    if len({task.words(memory, role) for role in kept}) > 1:
        raise ValueError(
            f"{memory.name} keeps operands of unlike widths, and a level there has one"
        )
    return next(iter(kept), 0)


def _architecture(task: Task, levels: Sequence[StorageLevel]) -> dict[str, Any]:
    """Returns the oldest form, which is the one that needs neither Accelergy nor a front end."""
    memories = {x.name: x for x in task.architecture.memories.values()}
    meshes = {x.name: x.mesh for x in task.architecture.fanouts.values()}
    storage, columns, rows = list[dict[str, Any]](), 1, 1
    for level in levels:
        entry = {"name": level.name, "instances": columns * rows, "meshX": columns}
        if memory := memories.get(level.name):
            role = _operand_in(task, memory)
            entry["word_bits"] = bits = task.widths(memory)[role]
            if (entries := memory.capacity * memory.word / bits) > _MOST_ENTRIES:
                entry["technology"] = "DRAM"
            else:
                entry["entries"] = int(entries)
            ports = {"read": memory.read_bw, "write": memory.write_bw, "shared": memory.shared_bw}
            words = task.words(memory, role)
            entry |= {f"{x}_bandwidth": n / words for x, n in ports.items() if n < inf}
        else:
            entry |= {"entries": 0, "vector_access_energy": 0}
        storage.insert(0, entry)
        columns, rows = columns * meshes.get(level.along_x, 1), rows * meshes.get(level.along_y, 1)
    name = task.architecture.compute.name
    arithmetic = {"name": name, "instances": columns * rows, "meshX": columns}
    return {"arithmetic": arithmetic, "storage": storage}


def _energies(task: Task) -> Iterator[dict[str, Any]]:
    """Yields each component's table in Accelergy's form."""

    def table(name: str, **energies: float) -> dict[str, Any]:
        if "." in name:
            raise ValueError(f"it would take the dot in {name!r} for a path; rename that level")
        return {"name": name, "actions": [{"name": x, "energy": n} for x, n in energies.items()]}

    for memory in task.architecture.memories.values():
        words = task.words(memory, _operand_in(task, memory))
        read, write = memory.read_pj * words, memory.write_pj * words
        yield table(memory.name, read=read, write=write, update=write, leak=memory.leak_pj)
    compute = task.architecture.compute
    yield table(compute.name, compute=compute.mac_pj, leak=compute.leak_pj)


def _directives(
    task: Task,
    levels: Sequence[StorageLevel],
    loops: _Loops,
    letters: Mapping[str, str],
    spaces: Sequence[str],
) -> Iterator[dict[str, Any]]:
    """Yields the mapping's entries from the outermost level in. Each names every dimension."""
    architecture, sizes = task.architecture, task.nest.sizes
    keeps = {x.name: x.keeps for x in architecture.memories.values()}
    fanouts = {x.name: x for x in architecture.fanouts.values()}
    roles = [at for at, operand in enumerate(task.nest.operands) if operand]
    inner = task.extents(loops.values())  # It shrinks to the loops that are still to be written.

    def entry(target: str, kind: str, inner_first: Sequence[MappedLoop]) -> dict[str, Any]:
        factors = dict(inner_first) | {x: 1 for x in sizes if x not in dict(inner_first)}
        words = []
        for name, factor in factors.items():
            inner[name] //= factor
            residual = (sizes[name] - 1) // inner[name] % factor + 1
            words.append(f"{letters[name]}={factor}" + f",{residual}" * (residual < factor))
        order = "".join(letters[x] for x in factors)
        return {"target": target, "type": kind, "factors": " ".join(words), "permutation": order}

    for name, along_x, along_y in levels:
        kept = [spaces[x] for x in roles if OPERANDS[x] in keeps.get(name, ())]
        bypassed = [spaces[x] for x in roles if spaces[x] not in kept]
        yield {"target": name, "type": "datatype", "keep": kept, "bypass": bypassed}
        yield entry(name, "temporal", loops[name][::-1] if name in keeps else [])
        if along_x or along_y:
            across = loops.get(along_x, [])
            spatial = entry(name, "spatial", [*across, *loops.get(along_y, [])])
            unshared = [spaces[x] for x in roles if not fanouts[along_x or along_y].shares(x)]
            yield spatial | {"split": len(across)} | ({"no_reuse": unshared} if unshared else {})
