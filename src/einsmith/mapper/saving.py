"""Saves a result's table as a CSV file, or as a plot."""

import csv
import io
from pathlib import Path
from typing import Any

from einsmith.files import write_file
from einsmith.mapper.accelerator.architecture import OPERANDS
from einsmith.mapper.report import VALUES, mapping_line, setting_text, sizes_text
from einsmith.reports.facts import Facts
from einsmith.reports.figures import save_picture

_COSTS = ("energy_pj", "latency_cycles", "edp", "utilisation", "lower_bound", "optimal", "bound_by")
_LABELS = {"edp": "EDP (J·cycles)", "energy": "energy (pJ)", "latency": "latency (cycles)"}


def _row(facts: Facts) -> dict[str, Any]:
    row = {key: facts[key] for key in _COSTS if key in facts}
    if "mapping" in facts:
        row |= {"padded": sizes_text(facts["padded"]), "mapping": mapping_line(facts["mapping"])}
    return row


def _rows(facts: Facts) -> list[dict[str, Any]]:
    """Returns a row for each design, fused group, layer, point of the front, or else level."""
    if "designs" in facts:
        return [
            {key: setting_text(value) for key, value in x["settings"].items()}
            | {"area_mm2": x["area_mm2"]}
            | _row(x["result"] or {})
            | {"error": x["error"]}
            for x in facts["designs"]
        ]
    if "groups" in facts:  # Its layers leave out the copies between them.
        return [
            {"layers": " ".join(x["layers"])}
            | {key: x[key] for key in ("dram_values", "footprint")}
            | _row(x)
            for x in facts["groups"]
        ]
    if "layers" in facts:
        return [
            {"layer": x["name"], "count": x["count"], "dimensions": sizes_text(x["dimensions"])}
            | _row(x)
            for x in facts["layers"]
        ]
    if facts["front"]:
        return list(map(_row, facts["front"]))
    accesses = [f"{x}_{kind}" for kind in ("reads", "writes") for x in OPERANDS]
    return [
        level
        | {"loops": facts["mapping"].get(level["name"]), "keeps": " ".join(level.get("keeps", ()))}
        | dict(zip(accesses, facts["counts"].get(level["name"], ()), strict=False))
        for level in facts["levels"]
    ]


def _as_text(cell: Any) -> Any:
    """Quotes a name that starts like a formula, which a spreadsheet would run."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def save_csv(facts: Facts, path: Path) -> None:
    rows, text = _rows(facts), io.StringIO()
    keys = list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))
    table: list[list[Any]] = [keys, *([row.get(key) for key in keys] for row in rows)]
    csv.writer(text).writerows([_as_text(cell) for cell in row] for row in table)
    write_file(path, text.getvalue().encode())


def save_plot(facts: Facts, path: Path) -> None:
    def paint(figure: Any) -> None:
        figure.suptitle(f"{facts['problem']:.70} on {facts['architecture']}")
        draw = _draw_front if facts.get("front") else _draw_energy
        (_draw_sweep if "designs" in facts else draw)(figure.subplots(), facts)

    save_picture(paint, path)


def _draw_sweep(axes: Any, facts: Facts) -> None:
    """Plots against the first setting, with a line for each combination of the others."""
    along, *others = facts["designs"][0]["settings"]
    lines: dict[str, dict[str, float]] = {}
    for design in facts["designs"]:
        label = ", ".join(f"{key}={setting_text(design['settings'][key])}" for key in others)
        value = design["result"][VALUES[facts["objective"]]] if design["result"] else float("nan")
        lines.setdefault(label, {})[setting_text(design["settings"][along])] = value
    for label, points in lines.items():
        axes.plot(list(points), list(points.values()), "o-", label=label)
    axes.set(xlabel=along, ylabel=_LABELS[facts["objective"]])
    if others:
        axes.legend()


def _draw_front(axes: Any, facts: Facts) -> None:
    latencies = [x["latency_cycles"] for x in facts["front"]]
    energies = [x["energy_pj"] for x in facts["front"]]
    axes.step(latencies, energies, "o-", where="post")
    best = f"least {_LABELS[facts['objective']].split()[0]}"
    axes.plot(facts["latency_cycles"], facts["energy_pj"], "*", markersize=16, label=best)
    axes.set(xlabel=_LABELS["latency"], ylabel=_LABELS["energy"])
    axes.legend()


def _draw_energy(axes: Any, facts: Facts) -> None:
    """Draws a bar for each level or, if several layers run apart, a stacked bar for each."""
    levels = {at: x for at, x in enumerate(facts["levels"]) if "energy_pj" in x}
    axes.set(ylabel=_LABELS["energy"])
    if "layers" not in facts or "groups" in facts:
        axes.bar(*([x[key] for x in levels.values()] for key in ("name", "energy_pj")))
        return
    layers = facts["layers"]
    places, tops = range(len(layers)), [0.0] * len(layers)
    for at, level in levels.items():
        heights = [x["count"] * x["levels"][at]["energy_pj"] for x in layers]
        axes.bar(places, heights, bottom=tops, label=level["name"])
        tops = [x + y for x, y in zip(tops, heights, strict=True)]
    named = places[:: len(layers) // 60 + 1]
    axes.set_xticks(named, [layers[at]["name"][-24:] for at in named], rotation=90, fontsize=7)
    axes.figure.legend(loc="outside right center")
