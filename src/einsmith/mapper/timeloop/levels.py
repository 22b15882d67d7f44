"""Puts Timeloop's parts, constraints and energies together as an architecture."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from einsmith.frontends.documents import TAG, unknown
from einsmith.mapper.accelerator.architecture import (
    OPERANDS,
    OTHERS,
    Architecture,
    Compute,
    HierarchyLevel,
    Memory,
    StorageLevel,
)
from einsmith.mapper.timeloop import storage
from einsmith.mapper.timeloop.directives import (
    CONSTRAINT_KEYS,
    SEARCH_ONLY,
    Directives,
    LoopDirectives,
)
from einsmith.mapper.timeloop.energy import Energies, class_of
from einsmith.mapper.timeloop.fanouts import behind_dummy, dummy_above, fanouts_of
from einsmith.mapper.timeloop.hierarchy import Part, read_parts
from einsmith.mapper.timeloop.values import AttributeScope, as_table


def read_timeloop_architecture(document: Any, name: str, stats: str | None = None) -> Architecture:
    """Builds the architecture. A `problem` in the document says which data space is which."""
    top = as_table(document, "the file")
    if "architecture" not in top and "arch" not in top:
        raise ValueError("there is no 'architecture' key")
    tree = as_table(top.get("architecture", top.get("arch")), "architecture")
    notes: list[str] = []
    if top.get("sparse_optimizations"):
        notes.append("sparse_optimizations is not modelled: every tensor counts as dense.")
    parts = read_parts(tree, AttributeScope.of_variables(top), notes)
    directives = _constraints(top, tree, parts)
    notes += directives.notes
    stores = _stores(parts, directives)
    directives.check_targets(stores, (x.name for x in parts if x.mesh != (1, 1)))

    every = (*directives.temporal.values(), *directives.spatial.values())
    named = {x for y in every for x in (*y.factors, *y.permutation, *y.least, *y.most)}
    dimensions = set(directives.sizes) or named
    has_defaults = any(x.only is not None for x in directives.temporal.values())
    if not directives.sizes and (has_defaults or any(x.has_default_bounds for x in every)):
        notes.append(
            f"{SEARCH_ONLY}factors_only at a memory, and default bounds on factors, bind only the "
            "dimensions that some constraint names, since there is no problem file."
        )
    energies = Energies(top, stats)
    levels: list[HierarchyLevel] = []
    as_timeloop: list[StorageLevel] = []
    for part in parts:
        own: list[HierarchyLevel] = []
        if part.name in stores:
            keeps, may_keep, geometry = stores[part.name]
            settings = _loop_constraints(directives.temporal[part.name], dimensions)
            settings |= storage.capacity(part, geometry) | storage.bandwidths(part)
            storage.note_other_attributes(part, geometry, notes)
            settings |= energies.of_memory(part, geometry)
            settings |= {"word_bits": geometry.word_bits, "class_": class_of(part, geometry)}
            own.append(Memory(part.name, keeps=keeps, may_keep=may_keep, **settings))
        fanouts = fanouts_of(part, directives.spatial[part.name], dimensions, notes)
        levels += [*own, *fanouts] if part.feeds_mesh else [*fanouts, *own]
        as_timeloop += _storage_levels(part, (x.name for x in fanouts))
    compute = Compute(parts[-1].name, **energies.of_compute(parts[-1]))
    if energies.estimated:
        notes.append(
            f"Energies are estimated for {', '.join(energies.estimated)}. For real ones, add "
            "Accelergy's ERT.yaml or a stats.txt with another --arch, or give the attributes "
            "read_pj, write_pj and mac_pj."
        )
    return Architecture(name, tuple(levels), compute, (*dict.fromkeys(notes),), (*as_timeloop,))


def _storage_levels(part: Part, fanouts: Iterator[str]) -> list[StorageLevel]:
    axes = [next(fanouts) if length > 1 else "" for length in part.mesh]
    own = [StorageLevel(part.name)] * (part.kind == "memory")
    if part.feeds_mesh:
        return [StorageLevel(part.name, *axes)] * len(own)
    return [StorageLevel(dummy_above(part.name), *axes)] * any(axes) + own


def _constraints(top: Mapping[str, Any], tree: Mapping[str, Any], parts: list[Part]) -> Directives:
    names = {part.name.lower(): part.name for part in parts if part.name}

    def resolve(target: str, kind: str) -> str:
        if target.lower() in names:
            return names[target.lower()]
        if (owner := behind_dummy(target).lower()) not in names:
            raise ValueError(f"constraints: {unknown('target', target, names.values())}")
        return names[owner] if kind == "spatial" else target

    # Other keys are legal, as places for anchors and for other tools' settings.
    for key in top:
        if key not in CONSTRAINT_KEYS and get_close_matches(key, CONSTRAINT_KEYS, 1, 0.9):
            raise ValueError(unknown("key", key, CONSTRAINT_KEYS))
    directives = Directives(top, resolve, [x.name for x in parts if x.kind == "memory"])
    for part in parts:
        for kind, fields in part.constraints.items():
            # What a container "keeps" only passes by the other branches of a !Parallel.
            if kind != TAG and (part.kind != "container" or not kind.startswith("dataspace")):
                directives.add(part.name, kind, fields)
    directives.add_all(tree.get("constraints"), "architecture: constraints")
    for key in CONSTRAINT_KEYS:
        directives.add_all(top.get(key), key)
    return directives


def _stores(
    parts: list[Part], directives: Directives
) -> dict[str, tuple[tuple[str, ...], tuple[str, ...], storage.Storage]]:
    """Returns the memories that keep something, each with its operands and its geometry.

    The second operands are those that no constraint decides, and so the search does.
    """
    memories = [part for part in parts if part.kind == "memory"]
    stores, held = {}, set[str]()
    for part in memories:
        rules = dict(directives.keeps[part.name])
        for branch in part.branches:
            peers = [directives.keeps[x.name] for x in memories if branch in x.branches]
            if not any(peers):
                raise ValueError(f"{part.name}: in a !Parallel it must say what it keeps")
            if any(any(x.values()) for x in peers):
                rules = {x: False for x in OPERANDS if not any(y.get(x) for y in peers)} | rules
        if not (keeps := tuple(x for x in OPERANDS if rules.get(x, True))):
            continue
        geometry = storage.storage_of(part, is_outermost=part is memories[0])
        if geometry.size == 0:
            if any(rules.values()):
                raise ValueError(f"{part.name}: its size is 0, so it can keep nothing")
            continue
        stores[part.name] = keeps, tuple(x for x in keeps if x in held and x not in rules), geometry
        held.update(keeps)
    for part in memories:
        if part.name not in stores:
            del directives.keeps[part.name]
    return stores


def _loop_constraints(loops: LoopDirectives, dimensions: set[str]) -> dict[str, Any]:
    """Returns a memory's `order`, `fixed`, `least` and `most`."""
    barred = () if loops.only is None else sorted(dimensions - loops.only)
    order = (OTHERS, *loops.permutation[::-1]) if loops.permutation else ()
    fixed, (least, most) = dict.fromkeys(barred, 1) | loops.factors, loops.bounds(dimensions)
    return {"order": order, "fixed": fixed, "least": least, "most": most}
