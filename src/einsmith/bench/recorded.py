"""Reads cuTENSOR's recorded times, which stand in for it on the card that gave them."""

import csv
from functools import cache
from pathlib import Path

from einsmith.bench.peers import Setting
from einsmith.bench.suites import suite
from einsmith.frontends.cases import Case

NAME = "cutensor-recorded"
DESCRIPTION = "cuTENSOR 2.9.0 on an H200; recorded, not run here"


@cache
def _microseconds() -> dict[str, dict[str, str]]:
    lines = (Path(__file__).with_name("published") / "cutensor_h200.csv").read_text().splitlines()
    return {row["name"]: row for row in csv.DictReader(lines[1:])}


@cache
def _published_cases() -> list[Case]:
    return suite("tccg-all", 0) + suite("gemms", 0)


def applies_to(machine: str) -> bool:
    return machine == "NVIDIA H200"


def recorded_seconds(case: Case, setting: Setting) -> float | None:
    column = "tf32" if setting.precision and setting.dtype_name == "float32" else setting.dtype_name
    figure = _microseconds().get(case.name, {}).get(column) if case in _published_cases() else None
    return float(figure) * 1e-6 if figure else None
