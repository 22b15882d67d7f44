"""Finds energies per value in attributes, an Accelergy table or statistics, or estimates them."""

import re
from collections.abc import Mapping
from math import inf
from typing import Any

from einsmith.frontends.documents import plain
from einsmith.mapper.accelerator.technology import MAC_8_BIT_PJ, access_pj
from einsmith.mapper.timeloop.hierarchy import Part
from einsmith.mapper.timeloop.storage import DEFAULT_WORD_BITS, WORD_KEYS, Storage
from einsmith.mapper.timeloop.values import AttributeScope, as_list, as_name, as_table

_ACTIONS = {
    "read_pj": ("read", "random_read"),
    "write_pj": ("write", "random_fill", "update", "random_update"),
    "mac_pj": ("compute", "mac_random", "random_compute", "mac"),
    "leak_pj": ("leak",),
}
_HEADING = re.compile(r"=== (.+) ===")
_FIGURE = re.compile(r"[0-9]{1,20}(\.[0-9]{1,20})?(e[-+]?[0-9]{1,2})?")


class Energies:
    def __init__(self, top: Mapping[str, Any], stats: str | None) -> None:
        self._table = _reference_table(top.get("ert"))
        self._stats = {} if stats is None else _statistics(stats)
        self.estimated: list[str] = []

    def of_memory(self, part: Part, storage: Storage) -> dict[str, float]:
        """Returns a memory's `read_pj`, `write_pj` and `leak_pj`."""
        name = part.name.lower()
        given = _given(part.attributes, "read_pj", "write_pj", "leak_pj")
        if row := _given(part.attributes, "vector_access_energy"):
            given = _each_way(row["vector_access_energy"] / storage.block) | given
        listed = {
            key: energy / (storage.cluster if key == "leak_pj" else storage.row)
            for key, energy in self._table.get(name, {}).items()
        }
        known = self._stats.get(name, {}) | listed | given
        return self._completed(part, known, _each_way(_estimate(part, storage)))

    def of_compute(self, part: Part) -> dict[str, float]:
        """Returns the multipliers' `mac_pj` and `leak_pj`."""
        name = part.name.lower()
        given = _given(part.attributes, "mac_pj", "leak_pj")
        if "energy" in part.attributes.values:
            given = {"mac_pj": _given(part.attributes, "energy")["energy"]} | given
        known = self._stats.get(name, {}) | self._table.get(name, {}) | given
        bits = part.attributes.count("multiplier_width", *WORD_KEYS, "width") or DEFAULT_WORD_BITS
        return self._completed(part, known, {"mac_pj": MAC_8_BIT_PJ * (bits / 8) ** 2})

    def _completed(
        self, part: Part, known: Mapping[str, float], estimate: dict[str, float]
    ) -> dict[str, float]:
        if estimate.keys() - known.keys():
            self.estimated.append(part.name)
        return {key: known.get(key, x) for key, x in (estimate | {"leak_pj": 0.0}).items()}


def _each_way(energy: float) -> dict[str, float]:
    return {"read_pj": energy, "write_pj": energy}


def _given(attributes: AttributeScope, *keys: str) -> dict[str, float]:
    given = {key: x for key in keys if (x := attributes.number(key)) is not None}
    for key, energy in given.items():
        if energy == inf:
            raise ValueError(f"{attributes.owner}: {key} must be finite")
    return given


def class_of(part: Part, storage: Storage) -> str:
    if storage.is_dram or storage.size is None:
        return "dram"
    return "regfile" if re.search(r"reg|(?<![a-z])rf(?![a-z])", part.classes) else "sram"


def _estimate(part: Part, storage: Storage) -> float:
    words = (storage.size or inf) * storage.cluster
    return access_pj(class_of(part, storage), words, storage.word_bits, storage.row)


def _reference_table(given: Any) -> dict[str, dict[str, float]]:
    """Reads Accelergy's ERT by component. Of an action's several entries, the dearest counts."""
    components = {}
    ert = as_table(given, "ERT")
    if ert and "tables" not in ert:
        raise ValueError("ERT: tables is missing")
    for entry in as_list(ert.get("tables"), "ERT: tables"):
        table = as_table(entry, "ERT: a table")
        path = as_name(table.get("name"), "ERT: a table's name")
        name = re.sub(r"\[.*?\]", "", path).rpartition(".")[2]
        actions: dict[str, float] = {}
        for each in as_list(table.get("actions"), f"ERT: {name}: actions"):
            action = as_table(each, f"ERT: {name}: an action")
            kind = plain(as_name(action.get("name"), f"ERT: {name}: an action's name"))
            scope = AttributeScope(f"ERT: {name}: {kind}", {"energy": action.get("energy")})
            actions[kind] = max(actions.get(kind, 0), _given(scope, "energy")["energy"])
        components[name.lower()] = {
            key: next(actions[x] for x in kinds if x in actions)
            for key, kinds in _ACTIONS.items()
            if actions.keys() & kinds
        }
    return components


def _statistics(text: str) -> dict[str, dict[str, float]]:
    """Reads the energies in Timeloop's statistics by level, summed over its data spaces."""
    levels: dict[str, dict[str, float]] = {}
    figures: dict[str, float] = {}
    for line in map(str.strip, text.splitlines()):
        if line in ("Networks", "Operational Intensity Stats", "Summary Stats"):
            break
        label, _, value = line.partition(":")
        if heading := _HEADING.fullmatch(line):
            figures = levels[heading[1].lower()] = {}
        elif number := _FIGURE.match(value.strip()):
            figures[label.strip()] = figures.get(label.strip(), 0) + float(number[0])
    energies = {name: found for name, x in levels.items() if (found := _level_energies(x))}
    if not energies:
        raise ValueError("the statistics give no energies: expected a timeloop-*.stats.txt")
    return energies


def _level_energies(figures: Mapping[str, float]) -> dict[str, float]:
    """Divides totals by counts, since energies per access are printed with only two decimals."""

    def figure(*labels: str) -> float:
        return next((figures[label] for label in labels if label in figures), 0)

    energies = {}
    if busy := figure("Instances") * figure("Cycles"):
        energies["leak_pj"] = figure("Leakage energy (total)") / busy
    if "Compute energy" in figures or "Energy-per-op" in figures:
        count = figure("Computes (total)") or figure("Utilized instances") * figure("Cycles")
        printed = figure("Compute energy", "Energy-per-op")
        return energies | {"mac_pj": figure("Energy (total)") / count if count else printed}
    kinds = ("reads", "fills", "updates")
    if accesses := sum(
        figure(f"Scalar {x} (per-instance)", f"Actual scalar {x} (per-instance)") for x in kinds
    ):
        return energies | _each_way(figure("Energy (per-instance)") / accesses)
    if "Vector access energy" in figures:
        return energies | _each_way(figure("Vector access energy") / (figure("Block size") or 1))
    return {}
