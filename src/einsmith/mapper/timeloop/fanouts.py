"""Turns a mesh and its spatial constraints into a fanout for each axis that is longer than 1."""

import re
from collections.abc import Set
from typing import Any

from einsmith.mapper.accelerator.architecture import (
    OPERANDS,
    OTHERS,
    Architecture,
    Fanout,
    Memory,
    StorageLevel,
)
from einsmith.mapper.accelerator.nest import divisors
from einsmith.mapper.timeloop.directives import WHOLE, LoopDirectives
from einsmith.mapper.timeloop.hierarchy import Part

COMPONENT_SUFFIX = "_fanout"
AXIS_SUFFIXES = ("_X", "_Y")


def dummy_above(name: str) -> str:
    """Names the level, which keeps nothing, that Timeloop's front end puts above a mesh."""
    return f"inter_{name}_spatial"


def behind_dummy(target: str) -> str:
    """Undoes `dummy_above`, and leaves any other name as it is."""
    match = re.fullmatch(r"inter_(.+)_spatial", target, re.IGNORECASE)
    return match[1] if match else target


def storage_levels(architecture: Architecture) -> tuple[StorageLevel, ...]:
    """Returns an architecture's levels as Timeloop has them, from the outermost in."""
    return architecture.storage_levels or tuple(
        StorageLevel(x.name) if isinstance(x, Memory) else StorageLevel(dummy_above(x.name), x.name)
        for x in architecture.levels
    )


def sharing(unshared: Set[str]) -> dict[str, Any]:
    """Returns the `multicast` and `reduction` of a fanout with no reuse of these operands."""
    shared = tuple(x for x in OPERANDS if x not in unshared - {"out"})
    multicast = shared if len(shared) == 2 else shared == OPERANDS
    return {"multicast": multicast, "reduction": "out" not in unshared}


def across_both(factor: int, columns: int, rows: int) -> tuple[int, int] | None:
    """Splits a factor that neither axis of a mesh holds, if the two together do."""
    if not max(columns, rows) < factor <= columns * rows:
        return None
    along_x = max(x for x in divisors(factor) if x <= columns)
    return (along_x, factor // along_x) if factor // along_x <= rows else None


def fanouts_of(
    part: Part, loops: LoopDirectives, dimensions: set[str], notes: list[str]
) -> list[Fanout]:
    """Returns a part's fanouts. `dimensions` are all that the problem and the constraints name."""
    axes = [axis for axis in (0, 1) if part.mesh[axis] > 1]
    if not axes:
        return []
    places, covering = _places(part, loops, axes, notes)
    least, most = loops.bounds(dimensions)
    name = part.name if part.kind == "container" else part.name + COMPONENT_SUFFIX
    # A lower bound says nothing against the other axis.
    confined = [
        x for x in places if x not in covering and (x in loops.factors or loops.split is not None)
    ]
    fanouts = []
    for axis in axes:
        fixed = loops.factors | {x: 1 for x in confined if places[x] != axis}
        shares = {x: pair[axis] for x, pair in covering.items()}
        fixed |= {x: n for x, n in shares.items() if x in loops.factors}
        own_least = {x: n for x, n in least.items() if places.get(x, axes[0]) == axis}
        allowed = None if loops.only is None else sorted(loops.only)
        if axis == 0 and loops.split is not None and loops.split <= len(loops.permutation):
            along_x = loops.permutation[: loops.split]
            allowed = [
                x for x in dict.fromkeys((*along_x, *covering)) if allowed is None or x in allowed
            ]
        fanouts.append(
            Fanout(
                name + AXIS_SUFFIXES[axis] * (len(axes) == 2),
                part.mesh[axis],
                dims=None if allowed is None else tuple(x for x in allowed if fixed.get(x) != 1),
                fixed=fixed,
                power_gating=part.attributes.flag("has_power_gating", False),
                least=own_least | {x: n for x, n in shares.items() if x not in loops.factors},
                most=most,
                most_together={x: n for x, n in most.items() if axis != axes[0] and x not in fixed},
                **sharing(loops.unshared),
            )
        )
    return fanouts


def _rounded_up(least: int, columns: int, rows: int) -> int:
    return least if least <= max(columns, rows) else -(-least // columns) * columns


def _places(
    part: Part, loops: LoopDirectives, axes: list[int], notes: list[str]
) -> tuple[dict[str, int], dict[str, tuple[int, int]]]:
    """Returns the axis of each dimension that `split` places, or that must have a loop.

    It also returns the factors along X and Y of those that are too long for either alone.
    """
    places, covering = {}, {}
    needed = {x: n for x, n in loops.least.items() if n > 1 and x != OTHERS} | loops.longer
    if loops.split is not None:
        places = {x: int(at >= loops.split) for at, x in enumerate(loops.permutation)}
        if loops.split <= len(loops.permutation):
            places = dict.fromkeys(needed, 1) | places
    room = list(part.mesh)
    for name, factor in sorted(needed.items(), key=lambda x: (x[0] not in places, -x[1])):
        # A lower bound such as 5 on 4 x 4 rises to what the two axes can make.
        wanted = factor if name in loops.longer else _rounded_up(factor, *room)
        if shares := across_both(wanted, *room):
            covering[name], room = shares, [room[0] // shares[0], room[1] // shares[1]]
            continue
        if name not in places:
            places[name] = next((x for x in axes if room[x] >= factor), axes[0])
            if len(axes) == 2:
                notes.append(
                    f"{part.name}: no split places {name}, so it lies along {'XY'[places[name]]}."
                )
        if places[name] not in axes:
            raise ValueError(
                f"{part.name}: split puts {name} along {'XY'[places[name]]}, where the mesh is 1"
            )
        room[places[name]] //= 1 if factor == WHOLE else factor
    return places, covering
