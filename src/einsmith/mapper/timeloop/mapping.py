"""Reads Timeloop's mappings, as written by hand or by timeloop-mapper."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from einsmith.mapper.accelerator.architecture import (
    OPERANDS,
    Architecture,
    Fanout,
    HierarchyLevel,
    Memory,
)
from einsmith.mapper.timeloop.directives import SEARCH_ONLY, WHOLE, Directives, LoopDirectives
from einsmith.mapper.timeloop.fanouts import (
    AXIS_SUFFIXES,
    COMPONENT_SUFFIX,
    across_both,
    behind_dummy,
    sharing,
    storage_levels,
)
from einsmith.mapper.timeloop.values import as_table


def read_timeloop_mapping(
    document: Any, architecture: Architecture
) -> tuple[Architecture, dict[str, list[tuple[str, int]]]]:
    """Returns the architecture with the mapping's bypasses, and its loops, outermost first."""
    top = as_table(document, "the file")
    if "mapping" not in top:
        raise ValueError("there is no 'mapping' key")
    memories = {x.name.lower(): x.name for x in architecture.memories.values()}
    meshes: dict[str, list[Fanout]] = {}

    def resolve(target: str, kind: str) -> str:
        if kind != "spatial":
            return memories.get(target.lower(), target)
        if not (fanouts := _fanouts_at(target, architecture)):
            return target
        meshes[fanouts[0].name] = fanouts
        return fanouts[0].name

    directives = Directives(top, resolve, [x.name for x in storage_levels(architecture)])
    directives.add_all(top["mapping"], "mapping")
    for note in directives.notes:
        if note.startswith(SEARCH_ONLY):
            rule = note.removeprefix(SEARCH_ONLY).partition(" is ignored")[0]
            raise ValueError(f"{rule} is a constraint; a mapping gives exact factors")
    for name, loops in (*directives.temporal.items(), *directives.spatial.items()):
        for relation, bounds in ((">=", loops.least), ("<=", loops.most)):
            for rule in (f"{x}{relation}{n}" for x, n in bounds.items() if n > 1):
                raise ValueError(f"{name}: {rule} is a constraint; a mapping gives exact factors")
    directives.check_targets(memories.values(), (x.name for x in architecture.fanouts.values()))

    nest: dict[str, list[tuple[str, int]]] = {}
    unshared: dict[str, set[str]] = {}
    for name, fanouts in meshes.items():
        loops = directives.spatial[name]
        for axis, own in _spread(fanouts, loops, _loops(name, loops, (), directives.sizes)).items():
            nest.setdefault(axis, []).extend(own)
            unshared[axis] = loops.unshared
    levels: list[HierarchyLevel] = []
    held: set[str] = set()  # Some memory so far must keep each of these.
    for level in architecture.levels:
        if isinstance(level, Memory):
            loops, rules = directives.temporal[level.name], directives.keeps[level.name]
            nest[level.name] = _loops(level.name, loops, level.order, directives.sizes)
            keeps = tuple(x for x in OPERANDS if rules.get(x, x in level.keeps))
            level = replace(
                level, keeps=keeps, may_keep=tuple(filter(held.__contains__, level.may_keep))
            )
            held.update(level.must_keep)
            if not level.keeps and not nest[level.name]:
                continue
        elif operands := unshared.get(level.name):
            already = {x for role, x in enumerate(OPERANDS) if not level.shares(role)}
            level = replace(level, **sharing(operands | already))
        levels.append(level)
    notes = [x for x in architecture.notes if not x.startswith(SEARCH_ONLY)] + directives.notes
    return (
        replace(architecture, levels=tuple(levels), notes=tuple(dict.fromkeys(notes))),
        {level.name: nest[level.name] for level in levels if nest.get(level.name)},
    )


def _fanouts_at(target: str, architecture: Architecture) -> list[Fanout]:
    """Returns the fanouts named after the target, or else those right below that memory."""
    for owner in (target, behind_dummy(target)):
        for name in (owner, owner + COMPONENT_SUFFIX):
            names = [(name + suffix).lower() for suffix in ("", *AXIS_SUFFIXES)]
            if found := [x for x in architecture.fanouts.values() if x.name.lower() in names]:
                return found
    for at, memory in architecture.memories.items():
        if memory.name.lower() == target.lower():
            below = takewhile(lambda x: isinstance(x, Fanout), architecture.levels[at + 1 :])
            return [x for x in below if isinstance(x, Fanout)]
    return []


def _loops(
    level: str, loops: LoopDirectives, order: tuple[str, ...], sizes: Mapping[str, int]
) -> list[tuple[str, int]]:
    """Orders a level's loops. Those that the permutation lacks go outside, in the level's order."""
    factors = loops.longer
    for name in factors:
        if factors[name] == WHOLE:
            if name not in sizes:
                raise ValueError(
                    f"{level}: {name}=0 stands for the whole of {name}; write its size"
                )
            factors[name] = sizes[name]
    inner_first = dict.fromkeys((*loops.permutation, *reversed(order), *sizes, *factors))
    return [(name, factors[name]) for name in reversed(inner_first) if factors.get(name, 1) > 1]


def _spread(
    fanouts: list[Fanout], loops: LoopDirectives, factors: list[tuple[str, int]]
) -> dict[str, list[tuple[str, int]]]:
    """Places loops along X and Y as `split` says, or else on the first that takes each, or both."""
    nest: dict[str, list[tuple[str, int]]] = {fanout.name: [] for fanout in fanouts}
    room = {fanout.name: fanout.mesh for fanout in fanouts}
    for name, factor in factors:
        if len(fanouts) == 2 and loops.split is not None:
            place = (*loops.permutation, name).index(name)
            fanout = fanouts[place >= loops.split]
        else:
            willing = [x for x in fanouts if x.fixed.get(name) != 1 and name in (x.dims or [name])]
            fanout = next((x for x in willing if room[x.name] >= factor), fanouts[0])
            if len(willing) == 2 and (shares := across_both(factor, *room.values())):
                nest[fanouts[0].name].append((name, shares[0]))
                room[fanouts[0].name] //= shares[0]
                fanout, factor = fanouts[1], shares[1]
        nest[fanout.name].append((name, factor))
        room[fanout.name] //= factor
    return nest
