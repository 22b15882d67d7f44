"""Prints results in words and tables. Each function takes what `to_dict` gives."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from textwrap import fill
from typing import Any

from einsmith.mapper.accelerator.architecture import OPERANDS
from einsmith.reports.facts import Facts
from einsmith.reports.tables import columns
from einsmith.units import format_count, format_picojoules, format_seconds

VALUES = {"edp": "edp", "energy": "energy_pj", "latency": "latency_cycles"}

_COSTS = ("energy", "cycles", "EDP", "used")


def _printable(text: str) -> str:
    """Masks control characters, since names from users' files must not drive the terminal."""
    return "".join(x if x.isprintable() or x == "\n" else "?" for x in text)


def sizes_text(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def setting_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value)) or "none"
    return "unbounded" if value is None else str(value)


def mapping_line(mapping: Mapping[str, str]) -> str:
    return "; ".join(f"{level}: {loops}" for level, loops in mapping.items())


def _costs(facts: Facts) -> list[str]:
    energy, cycles = format_picojoules(facts["energy_pj"]), format_count(facts["latency_cycles"])
    return [energy, cycles, f"{facts['edp']:.4g}", f"{facts['utilisation']:.0%}"]


def _area(facts: Facts) -> str:
    return "-" if facts["area_mm2"] is None else f"{facts['area_mm2']:.3g} mm^2"


def heading(facts: Facts) -> str:
    model = ", under FactorFlow's model" * (facts["model"] == "factorflow")
    return f"{facts['problem']} on {facts['architecture']}{model}"


def _nest(facts: Facts) -> str:
    rows, depth = [], 0
    for level in facts["levels"][:-1]:
        chosen = level["keeps"] if level["name"] in facts["space"]["bypasses"] else None
        kept = "" if chosen is None else f"{', '.join(chosen) or 'nothing'}: "
        word, own = "for", f"keeps {kept}{level.get('footprint', 0):,}"
        if level["type"] == "fanout":
            word, own = "parallel for", f"uses {prod(n for _, n in level['loops'])}"
        limit = level.get("mesh", level.get("capacity"))
        unit = {None: "", 8: " bytes"}.get(
            level.get("word_bits") if facts["bits"] else None, " words"
        )
        label = [level["name"], own + (f" of {limit:,}" if limit else "") + unit]
        for name, size in level["loops"]:
            rows.append([*label, f"{'  ' * depth}{word} {name} in range({size}):"])
            label, depth = ["", ""], depth + 1
        rows += [[*label, ""]] * (not level["loops"])
    rows.append([facts["levels"][-1]["name"], "", "  " * depth + "out += w * in"])
    loops = [loop for level in facts["levels"][:-1] for loop in level["loops"]]
    short = [
        f"{name} ends at {size} of {extent}"
        for name, size in (facts["dimensions"] | facts["padded"]).items()
        if (extent := prod(n for x, n in loops if x == name)) > size
    ]
    return columns(rows, range(3)) + f"\nThe last tiles are short: {', '.join(short)}." * bool(
        short
    )


def traffic(facts: Facts) -> str:
    def busy(cycles: float) -> str:
        share = cycles / facts["latency_cycles"]
        return f"{share:.0%}" + (" *" if share > 1 - 1e-9 else "  ")

    accesses = [f"{x} {kind}" for kind in ("reads", "writes") for x in OPERANDS]
    rows = [["", *accesses, "energy", "share", "reading  ", "writing  "]]
    for level in (x for x in facts["levels"] if "energy_pj" in x):
        counts = [format_count(x) if x else "-" for x in facts["counts"].get(level["name"], ())]
        ports = [x for x in ("read_cycles", "write_cycles", "cycles") if x in level]
        cycles = [busy(max(level[x], level.get("shared_cycles", 0))) for x in ports]
        energy = level["energy_pj"]
        cost = [format_picojoules(energy), f"{energy / (facts['energy_pj'] or 1):.0%}"]
        rows.append([level["name"], *(counts or [""] * 6), *cost, *[*cycles, "", ""][:2]])
    return columns(rows)


def _space_text(facts: Facts) -> str:
    """Says which mappings a proof or a bound covers."""
    tiles = "dividing tiles" + " or the remainder sizes tried" * facts["space"]["remainders"]
    if facts.get("layers", [facts])[0]["tried"]:
        tiles = "tiles that divide the extents tried"
    free = ", ".join(facts["space"]["bypasses"])
    bypasses = f"any bypass allowed at {free}" if free else "the bypasses as written"
    fusion = "no fusion of layers"
    if own := facts["space"].get("fusion"):
        fusion = (
            "the layers in their order, fused in {buffer}: up to {layers[0]}, {layers[1]} and "
            "{layers[2]} of them sharing nested loops, with a free choice among {loop_tensors} "
            "tensors for a loop to hold, and up to {whole_tensors} whole tensors on chip"
        ).format_map(own)
        if facts["space"]["remainders"]:
            tiles += " along dimensions that no shared loop cuts"
    bands = facts["space"].get("bands")
    masks = f"masked products cut into the bands {bands}, " if bands else ""
    return f"among those with {tiles}, {bypasses}, {masks}and {fusion}"


def _proof_words(facts: Facts) -> tuple[str, str]:
    """Returns what was searched for, and for what it is the best."""
    if "groups" in facts:
        return "schedule", ""
    return "mapping", " for its layer" * ("layers" in facts)


def verdict(facts: Facts) -> str:
    bound, took = facts["lower_bound"], format_seconds(facts["seconds"])
    objective = facts["objective"].replace("edp", "EDP")
    if bound is None:
        return "The mapping was given, so nothing was searched."
    noun, scope = _proof_words(facts)
    claim = f"Proved in {took}: no {noun} has a lower {objective}{scope}"
    if not facts["optimal"]:
        gap = 1 - bound / (facts[VALUES[facts["objective"]]] or 1)
        limit = f"The best {noun}'s {objective} is at most {gap:.2%} lower"
        claim = f"Not proved: stopped after {took}. {limit}"
    return fill(f"{claim}, {_space_text(facts)}.", 100)


def _summary(facts: Facts) -> str:
    cause = f", bound by {facts['bound_by']}" if "bound_by" in facts else ""
    energy = facts["energy_pj"]
    rows = [
        ["energy", f"{format_picojoules(energy)}, {energy / facts['macs']:.3g} pJ a multiply-add"],
        ["latency", f"{facts['latency_cycles']:,.0f} cycles{cause}"],
        ["EDP", f"{facts['edp']:.6g} J*cycles"],
        ["utilisation", f"{facts['utilisation']:.1%}"],
    ]
    rows += [["area", _area(facts)]] * bool(facts["area_mm2"])
    return columns(rows, range(2)) + "\n" + verdict(facts)


def _padding(facts: Facts) -> str:
    lines = []
    if facts["padded"]:
        work = prod((facts["dimensions"] | facts["padded"]).values()) / facts["macs"]
        lines.append(
            f"Padded to {sizes_text(facts['padded'])}, which adds {work - 1:.1%} to the work."
        )
    if tried := facts["tried"]:
        ending = ":" if facts["padded"] else "; none gains:"
        lines.append(f"Tried {len(tried)} combinations of these extents{ending}")
        lines += [f"  {x}: {', '.join(map(str, sorted({y[x] for y in tried})))}" for x in tried[0]]
    return "\n".join(lines)


def _front(facts: Facts) -> str:
    rows = []
    for point in facts["front"]:
        padded = f" (padded: {sizes_text(point['padded'])})" if point["padded"] else ""
        rows.append([*_costs(point), mapping_line(point["mapping"]) + padded])
    title = "The front of energy against latency" + " so far" * (not facts["optimal"])
    return f"{title}:\n" + columns([[*_COSTS, "mapping"], *rows], [4]) if rows else ""


def joined(facts: Facts, *parts: str) -> str:
    notes = "\n".join(fill(note, 100, subsequent_indent="  ") for note in facts["notes"])
    return _printable("\n\n".join(part for part in (*parts, notes) if part))


def of_layer(facts: Facts) -> str:
    dimensions = []
    for name, indices in facts["binding"].items():
        merged = f" ({'*'.join(indices)})" if [x.upper() for x in indices] != [name] else ""
        dimensions.append(f"{name}={facts['dimensions'][name]}{merged}")
    title = heading(facts) + "\n" + " ".join(dimensions)
    title += "".join(f"; {name} is bound to {alias}" for name, alias in facts["aliases"].items())
    title += f"; bits: {sizes_text(facts['bits'])}" if facts["bits"] else ""
    parts = (_nest(facts), traffic(facts), _summary(facts), _padding(facts), _front(facts))
    return joined(facts, title, *parts)


def of_network(facts: Facts) -> str:
    rows = [["layer", "runs", "dimensions", *_COSTS, "bound by"]]
    for x in facts["layers"]:
        sizes = sizes_text(x["dimensions"] | x["padded"]) + " (padded)" * bool(x["padded"])
        sizes += f"; {'/'.join(map(str, x['bits'].values()))} bits" if x["bits"] else ""
        cause = x["bound_by"] + " (not proved)" * (not x["optimal"])
        rows.append([x["name"], str(x["count"]), sizes, *_costs(x), cause])
    title = f"{heading(facts)}\n{len(rows) - 1} layer(s), {facts['searches']} distinct"
    parts = (columns(rows, (0, 2, 7)), traffic(facts), _summary(facts), skipped(facts))
    return joined(facts, title, *parts)


def skipped(facts: Facts) -> str:
    kinds = Counter(x["operator"] for x in facts["skipped"] if not x["reason"])
    lines = [fill(", ".join(f"{n} {kind}" for kind, n in kinds.most_common()), 98)] * bool(kinds)
    lines += [
        f"{x['name']} ({x['operator']}): {x['reason']}" for x in facts["skipped"] if x["reason"]
    ]
    return "Skipped:\n  " + "\n".join(lines).replace("\n", "\n  ") if lines else ""


def of_sweep(facts: Facts) -> str:
    designs, key = facts["designs"], VALUES[facts["objective"]]
    best = min(x["result"][key] for x in designs if x["result"])
    has_area = any(x["area_mm2"] for x in designs)
    rows = [[*designs[0]["settings"], *["area"] * has_area, *_COSTS, "over best", ""]]
    for design in designs:
        cells = ["-"] * 5 + [design["error"]]
        if x := design["result"]:
            remark = f"bound by {x['bound_by']}" if "bound_by" in x else ""
            remark += " (not proved)" * (not x["optimal"] and x["lower_bound"] is not None)
            cells = [*_costs(x), f"{x[key] / best:.3f}" if best else "-", remark]
        rows.append(
            [*map(setting_text, design["settings"].values()), *[_area(design)] * has_area, *cells]
        )
    took = f"{len(designs)} design(s) took {format_seconds(facts['seconds'])}."
    searched = [x["result"] for x in designs if x["result"] and x["result"]["optimal"]]
    if searched:
        narrowest = min(
            searched, key=lambda x: (x["space"]["remainders"], len(x["space"]["bypasses"]))
        )
        claim = "Each {} is proved best{}, unless it is marked".format(*_proof_words(narrowest))
        took = fill(f"{took} {claim}, {_space_text(narrowest)}.", 100)
    return joined(facts, heading(facts), columns(rows, [len(rows[0]) - 1]), took)
