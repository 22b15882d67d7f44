"""Prints a fused network. It takes what `to_dict` gives."""

from collections.abc import Iterator, Sequence

from einsmith.mapper import report
from einsmith.reports.facts import Facts
from einsmith.reports.tables import columns
from einsmith.units import format_count, format_picojoules


def _lines(stages: Sequence[Facts], indent: str) -> Iterator[str]:
    before = ""
    for stage in stages:
        held = ", ".join(f"{x['tensor']} ({x['values']:,})" for x in stage["holds"])
        yield from [f"{indent}holding {held or 'nothing'}"] * (held != before)
        before = held
        for tile in stage.get("tiles", ()):
            runs, sizes = f"{tile['runs']:,} x " * (tile["runs"] > 1), tile["dimensions"]
            mapping = report.mapping_line(tile["mapping"])
            yield f"{indent}{tile['name']}: {runs}{report.sizes_text(sizes)} as {mapping}"
        if cuts := stage.get("cuts"):
            steps = zip(cuts[1:], cuts, strict=False)
            lags = [f"{x['layer']} by {x['lag']}" for x, y in steps if x["lag"] != y["lag"]]
            loop = "for {index} in range(0, {of}, {tile}):".format_map(cuts[-1])
            yield indent + loop + f"  # lagging from {', '.join(lags)}" * bool(lags)
            yield from _lines(stage["body"], indent + "  ")


def _groups(facts: Facts) -> str:
    rows = [["group", "layers", "DRAM values", "on chip", "energy", "cycles"]]
    for number, x in enumerate(facts["groups"], 1):
        first, *rest = x["layers"]
        names = f"{first} to {rest[-1]} ({len(rest) + 1})" if rest[1:] else ", ".join(x["layers"])
        counts = (format_count(x[key]) for key in ("dram_values", "footprint"))
        costs = format_picojoules(x["energy_pj"]), format_count(x["latency_cycles"])
        rows.append([str(number), names, *counts, *costs])
    return columns(rows, (0, 1))


def _totals(facts: Facts) -> str:
    rows = [["", "unfused", "fused", "saved"]]
    for label, key, text in (
        ("DRAM values", "dram_values", format_count),
        ("energy", "energy_pj", format_picojoules),
        ("cycles", "latency_cycles", "{:,.0f}".format),
        ("EDP, J*cycles", "edp", "{:.6g}".format),
    ):
        before, after = facts["unfused"][key], facts[key]
        rows.append(
            [label, text(before), text(after), f"{1 - after / before:.1%}" if before else "-"]
        )
    return columns(rows) + "\n" + report.verdict(facts)


def of_fusion(facts: Facts) -> str:
    count = sum(len(x["layers"]) for x in facts["groups"])
    title = f"{report.heading(facts)}\n{count} layer(s) in {len(facts['groups'])} group(s)"
    schedules = [
        "\n".join([f"Group {number}:", *_lines(x["schedule"], "  ")])
        for number, x in enumerate(facts["groups"], 1)
    ]
    parts = (
        _groups(facts),
        *schedules,
        report.traffic(facts),
        _totals(facts),
        report.skipped(facts),
    )
    return report.joined(facts, title, *parts)
