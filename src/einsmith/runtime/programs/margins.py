"""Pads a small input once, for all the pieces that would each have copied it into a slab."""

from collections.abc import Sequence

from einsmith.ir import Access, Statement, Term
from einsmith.ir.layouts import Layout
from einsmith.planning.rewriting import Indices, clearing, in_copy, line, map_accesses
from einsmith.runtime.programs.padding import BYTES_PER_THREAD, laid_like
from einsmith.runtime.programs.plans import Prepared
from einsmith.targets.cpu.source import can_write


def padded_once(prepared: Prepared, threads: int) -> Prepared | None:
    """None unless several statements read past the ends of one input, and that fits in a slab."""
    workload, statements = prepared.workload, list(prepared.statements)
    readers: dict[str, dict[int, Statement]] = {}
    for at, statement in enumerate(statements):
        if isinstance(statement, Statement):
            for name in {x.tensor: 0 for x in statement.factors if x.bounded}:
                readers.setdefault(name, {})[at] = statement
    steady = [x for x in workload.inputs if x not in workload.changed]
    shared = [
        x for x in steady if len(readers.get(x, ())) > 1 and can_write(prepared.layouts[x].dtype)
    ]
    if not shared:
        return None
    name = max(shared, key=lambda x: len(readers[x]))
    reads = {x for y in readers[name].values() for x in y.factors if x.tensor == name and x.bounded}
    sizes, source = Indices(prepared.sizes), prepared.layouts[name]
    spans = [
        range(min(low for low, _ in ends), 1 + max(high for _, high in ends))
        for ends in zip(*([x.range(sizes) for x in y.subscripts] for y in reads), strict=True)
    ]
    layout = laid_like(source, tuple(map(len, spans)))
    padded, starts = f"{name}'margined", [x.start for x in spans]
    filling = _filling(name, source, padded, spans, sizes)
    if not filling or layout.bytes > threads * BYTES_PER_THREAD:
        return None

    def moved(access: Access) -> Access:
        return in_copy(access, padded, starts) if access in reads else access

    for at, statement in readers[name].items():
        statements[at] = map_accesses(statement, moved)
    return Prepared(workload, [*filling, *statements], prepared.layouts | {padded: layout}, sizes)


def _filling(
    name: str, source: Layout, padded: str, spans: Sequence[range], sizes: Indices
) -> list[Statement]:
    """Clears the padded copy, and then copies the input into it. Empty if the two do not meet."""
    insides = [
        range(max(x.start, 0), min(x.stop, extent))
        for x, extent in zip(spans, source.shape, strict=True)
    ]
    if not all(insides):
        return []
    whole = Access(padded, sizes.spanning(tuple(map(len, spans))), source.dtype)
    read = Access(
        name, tuple(line(sizes.like("i", len(x)), 1, x.start) for x in insides), source.dtype
    )
    inside = in_copy(read, padded, [x.start for x in spans])
    return [clearing(whole), Statement(inside, (Term((read,)),))]
