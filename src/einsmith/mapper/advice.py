"""Writes the notes that point out a likely mistake, or an option that may do better."""

from collections.abc import Iterable, Mapping, Sequence

from einsmith.mapper.accelerator import binding, technology
from einsmith.mapper.accelerator.nest import prime_powers
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.designs import Design
from einsmith.mapper.layers import LayerList
from einsmith.mapper.results import CostedResult


def on_stray_names(network: LayerList, design: Design, chosen: Mapping[str, str]) -> list[str]:
    """Returns a note for each constrained dimension that the problem lacks, as it may be a typo."""
    indices = {index.upper() for layer in network.layers for index in layer.sizes}
    known = indices.union(chosen.values(), binding.MATRIX_NAMES, binding.CONVOLUTION_NAMES)
    return [
        f"The architecture constrains {name}, which is no dimension of this problem."
        for name in sorted(design.usual.dimension_names - known)
    ]


def on_area(result: CostedResult, design: Design) -> list[str]:
    if not result.area_mm2 or not (unpriced := technology.unpriced(design.usual)):
        return []
    return [f"The area leaves out {', '.join(unpriced)}; give each a `class` or `area_um2`."]


def on_padding(result: CostedResult, tasks: Sequence[Task]) -> list[str]:
    """Suggests padding if most multipliers idle, and a size that they share has a large prime."""
    may_pay = result.utilisation < 0.5 and any(
        max(prime_powers(task.nest.sizes[name])) > fanout.mesh
        for task in tasks
        for at, fanout in task.architecture.fanouts.items()
        for name in task.allowed(at)
    )
    return ["Some sizes do not divide among the fanouts; --pad may do better."] if may_pay else []


def on_resizing(swept_paths: Iterable[str], design: Design) -> list[str]:
    resized = {str(path).lower().removesuffix(".size") for path in swept_paths}
    return [
        f"{x.name}: its energies stay as given, whatever its size, since it has no `class`."
        for x in design.usual.memories.values()
        if x.name.lower() in resized and not x.class_
    ]
