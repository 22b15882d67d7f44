"""Flattens each of Timeloop's three ways to write a hierarchy into one list of parts."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any, Literal, TypeAlias

from einsmith.frontends.documents import TAG, check_known, plain, unknown
from einsmith.mapper.timeloop.values import AttributeScope, as_list, as_name, as_table

LAYOUT_KEYS = ("nodes", "subtree", "local", "storage")
MAX_PARTS = 256
MAX_INSTANCES = 1 << 32

Kind: TypeAlias = Literal["memory", "compute", "network", "container", "other"]

# Timeloop looks for these anywhere in the name of a class.
_CLASSES: dict[Kind, tuple[str, ...]] = {
    "memory": ("DRAM", "SRAM", "regfile", "smartbuffer", "storage"),
    "compute": ("mac", "compute"),
    "network": ("XY_NoC", "Legacy", "ReductionTree", "SimpleMulticast"),
    "container": ("nothing",),
}
_BRANCHES = ("Hierarchical", "Parallel", "Pipelined")
_TAGS = ("Component", "Container", "Nothing", *_BRANCHES)
_NODE_KEYS = (
    *("name", "class", "subclass", "attributes", "spatial", "constraints", "enabled"),
    *("nodes", "networks", "sparse_optimizations", "required_actions", "ignore"),
    *("area_share", "area_scale", "energy_scale", "power_gating", "version"),
)
_RANGE = re.compile(r"(.*?)\s*\[(.*?)\.\.(.*)\]")


@dataclass(frozen=True)
class Part:
    name: str
    kind: Kind
    attributes: AttributeScope
    classes: str = ""  # These are its class and subclass, in lower case.
    # Spatial constraints on this part govern a fanout of this shape.
    mesh: tuple[int, int] = (1, 1)
    feeds_mesh: bool = False  # Before version 0.4 that fanout is below the part, not above it.
    constraints: Mapping[str, Any] = field(default_factory=dict)
    branches: tuple[int, ...] = ()  # These identify the branches of a !Parallel that it lies in.


def read_parts(tree: Mapping[str, Any], variables: AttributeScope, notes: list[str]) -> list[Part]:
    """Returns the parts from the outermost in, ending in the one compute part."""
    if "nodes" in tree:
        found = _Nodes(variables, notes).parts(tree, ())
    elif "storage" in tree:
        found = _storage_list(tree, variables)
    elif "subtree" in tree or "local" in tree:
        found = _subtree(tree, "architecture", variables, 1)
    else:
        raise ValueError(f"architecture: it needs one of the keys {', '.join(LAYOUT_KEYS)}")
    parts = list(islice(found, MAX_PARTS + 1))
    if len(parts) > MAX_PARTS:
        raise ValueError(f"architecture: it has over {MAX_PARTS} parts, which is the limit")
    if left_out := [x.name for x in parts if x.kind in ("network", "other")]:
        notes.append(f"Left out, as neither storage nor compute: {', '.join(left_out)}.")
    parts = [x for x in parts if x.kind not in ("network", "other")]
    if "nodes" not in tree:  # Wherever these forms list the multipliers, they are innermost.
        parts.sort(key=lambda x: x.kind == "compute")
    names = [x.name.lower() for x in parts if x.name]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"architecture: two parts are named {name!r}")
    computes = [x.name for x in parts if x.kind == "compute"]
    if len(computes) != 1 or parts[-1].kind != "compute":
        raise ValueError(
            "architecture: it must end in its only compute component (class intmac, fpmac or "
            f"compute), and has {', '.join(computes) or 'none'}"
        )
    parts = parts if "nodes" in tree else _with_fanouts(parts, notes)
    instances = 1
    for part in parts:
        if (instances := instances * part.mesh[0] * part.mesh[1]) > MAX_INSTANCES:
            raise ValueError(f"{part.name}: over {MAX_INSTANCES:,} instances, which is the limit")
    return parts


def _component(name: str, node: Mapping[str, Any], outer: AttributeScope) -> Part:
    class_name = as_name(node.get("class"), f"{name}: class").lower()
    subclass = as_name(node.get("subclass", class_name), f"{name}: subclass").lower()
    kinds = (kind for kind, x in _CLASSES.items() if any(y.lower() in class_name for y in x))
    kind: Kind = next(kinds, "other")
    return Part(name, kind, _attributes(name, node, outer), f"{class_name} {subclass}")


def _attributes(name: str, node: Mapping[str, Any], outer: AttributeScope) -> AttributeScope:
    return AttributeScope(name, as_table(node.get("attributes"), f"{name}: attributes"), outer)


@dataclass
class _Nodes:
    """Reads version 0.4, in which a container holds every node after it."""

    scope: AttributeScope
    notes: list[str]
    branch_count: int = 0

    def parts(self, parent: Mapping[str, Any], branches: tuple[int, ...]) -> Iterator[Part]:
        is_parallel = plain(parent.get(TAG)) == "parallel"
        for entry in as_list(parent.get("nodes"), "architecture: nodes"):
            node = as_table(entry, "architecture: a node")
            untagged = "Component" if "class" in node else "Container"
            tag = str(node.get(TAG, "Hierarchical" if "nodes" in node else untagged)).capitalize()
            if tag not in _TAGS:
                raise ValueError(f"architecture: {unknown('tag', node[TAG], _TAGS)}")
            is_named = tag in ("Component", "Container") and ("name" in node or not is_parallel)
            name = as_name(node.get("name"), f"the name of a !{tag}") if is_named else ""
            what = name or f"!{tag}"
            for key in (key for key in node if key != TAG):
                check_known(what, "key", key, _NODE_KEYS)
            if not self.scope.evaluate(node.get("enabled", True), f"{what}: enabled"):
                continue
            self.branch_count += is_parallel
            within = (*branches, self.branch_count) if is_parallel else branches
            if tag in _BRANCHES:
                yield from self.parts(node, within)
            else:
                yield replace(self._leaf(tag, name, node), branches=within)

    def _leaf(self, tag: str, name: str, node: Mapping[str, Any]) -> Part:
        if "nodes" in node:
            raise ValueError(f"{name}: a !{tag} has no nodes; it holds the nodes that follow it")
        if tag == "Component":
            part = _component(name, node, self.scope)
            if part.kind == "other":
                known = (x for names in _CLASSES.values() for x in names)
                raise ValueError(f"{name}: {unknown('class', node['class'], known)}")
        else:
            part = Part(name, "container", _attributes(name, node, self.scope))
            self.scope = part.attributes
        for key in ("networks", "sparse_optimizations", "energy_scale"):
            if node.get(key):
                self.notes.append(f"{name}: {key} is not modelled.")
        spatial = as_table(node.get("spatial"), f"{name}: spatial")
        for key in spatial:
            if key not in ("meshx", "meshy"):
                raise ValueError(f"{name}: spatial: {unknown('key', key, ['meshX', 'meshY'])}")
        x, y = (
            part.attributes.as_count(spatial.get(key.lower(), 1), f"{name}: {key}")
            for key in ("meshX", "meshY")
        )
        constraints = as_table(node.get("constraints"), f"{name}: constraints")
        return replace(part, mesh=(x, y), constraints=constraints)


def _name_and_count(node: Mapping[str, Any], what: str, scope: AttributeScope) -> tuple[str, int]:
    name = as_name(node.get("name"), f"{what}: a name")
    if not (match := _RANGE.fullmatch(name)):
        return name, 1
    first = scope.as_count(match[2], f"{name}: the start of its range", least=0)
    last = scope.as_count(match[3], f"{name}: the end of its range", least=first)
    return as_name(match[1], f"{what}: a name"), last - first + 1


def _subtree(
    tree: Mapping[str, Any], owner: str, scope: AttributeScope, instances: int
) -> Iterator[Part]:
    """Reads versions 0.2 and 0.3. Until `_with_fanouts`, a part's mesh counts its instances."""
    for entry in as_list(tree.get("local"), f"{owner}: local"):
        node = as_table(entry, f"{owner}: a component")
        name, count = _name_and_count(node, owner, scope)
        yield replace(_component(name, node, scope), mesh=(instances * count, 1))
    children = as_list(tree.get("subtree"), f"{owner}: subtree")
    if len(children) > 1:
        raise ValueError(f"{owner}: it has {len(children)} subtrees, and a hierarchy has only one")
    for entry in children:
        node = as_table(entry, f"{owner}: a subtree")
        name, count = _name_and_count(node, owner, scope)
        yield from _subtree(node, name, _attributes(name, node, scope), instances * count)


def _storage_list(tree: Mapping[str, Any], variables: AttributeScope) -> Iterator[Part]:
    """Reads the oldest form, which lists its storage from the innermost out."""
    for entry in reversed(as_list(tree["storage"], "architecture: storage")):
        node = as_table(entry, "architecture: a storage level")
        name = as_name(node.get("name"), "the name of a storage level")
        scope = AttributeScope(name, node, variables)
        yield Part(name, "memory", scope, plain(node.get("technology")))
    if node := as_table(tree.get("arithmetic"), "architecture: arithmetic"):
        name = as_name(node.get("name", "MAC"), "arithmetic: name")
        yield Part(name, "compute", AttributeScope(name, node, variables))


def _with_fanouts(parts: list[Part], notes: list[str]) -> list[Part]:
    """Gives each memory a fanout, which is the ratio of the next part's mesh to its own."""
    meshes = [(1, 1)]
    for part in parts:
        instances = part.attributes.count("instances") or part.mesh[0]
        x, y = part.attributes.count("meshx"), part.attributes.count("meshy")
        if x and y and instances == 1 and not part.attributes.find("instances"):
            instances = x * y
        y = y or (instances // x if x else meshes[-1][1])
        x = x or instances // y
        if x * y != instances or x % meshes[-1][0] or y % meshes[-1][1]:
            raise ValueError(
                f"{part.name}: its {instances} instances, with meshX {x}, do not divide evenly "
                f"among the {meshes[-1][0]} x {meshes[-1][1]} of the level above"
            )
        meshes.append((x, y))
    if meshes[1] != (1, 1):
        notes.append(f"{parts[0].name}: one instance is modelled, with what lies below it.")
    ratios = [(x // x0, y // y0) for (x0, y0), (x, y) in pairwise(meshes[1:])]
    return [
        replace(part, mesh=ratio, feeds_mesh=True)
        for part, ratio in zip(parts, [*ratios, (1, 1)], strict=True)
    ]
