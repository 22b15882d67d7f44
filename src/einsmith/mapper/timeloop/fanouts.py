"""Turns a mesh and its spatial constraints into a fanout for each axis that is longer than 1."""

import re

from einsmith.mapper.accelerator.architecture import OPERANDS, OTHERS, Fanout
from einsmith.mapper.accelerator.nest import divisors
from einsmith.mapper.timeloop.directives import WHOLE, LoopDirectives
from einsmith.mapper.timeloop.hierarchy import Part

COMPONENT_SUFFIX = "_fanout"
AXIS_SUFFIXES = ("_X", "_Y")


def behind_dummy(target: str) -> str:
    """Returns `PE` for `inter_PE_spatial`, the dummy level that Timeloop puts above its mesh."""
    match = re.fullmatch(r"inter_(.+)_spatial", target, re.IGNORECASE)
    return match[1] if match else target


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
    sharing = tuple(x for x in OPERANDS if x not in loops.unshared - {"out"})
    multicast = sharing if len(sharing) == 2 else sharing == OPERANDS
    least, most = loops.bounds(dimensions)
    name = part.name if part.kind == "container" else part.name + COMPONENT_SUFFIX
    fanouts = []
    for axis in axes:
        fixed = loops.factors | {x: 1 for x, place in places.items() if place != axis}
        fixed |= {x: shares[axis] for x, shares in covering.items()}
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
                multicast=multicast,
                reduction="out" not in loops.unshared,
                power_gating=part.attributes.flag("has_power_gating", False),
                least={x: n for x, n in least.items() if places.get(x, axes[0]) == axis},
                most=most,
                exclusive=axis != axes[0],
            )
        )
    return fanouts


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
        if name in loops.longer and (shares := across_both(factor, *room)):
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
