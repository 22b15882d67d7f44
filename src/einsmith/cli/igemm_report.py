"""Reports what `igemm select` and `igemm check` found, as JSON and as text."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from einsmith.cli.common import print_table
from einsmith.igemm.checking import Config
from einsmith.igemm.config import section_text
from einsmith.igemm.selection import Selection
from einsmith.igemm.tunables import Tunable
from einsmith.igemm.validity import Gemm
from einsmith.reports.facts import Facts
from einsmith.targets.gpu.devices import Device
from einsmith.units import format_bytes, format_seconds

_SHOWN = 5
_HEADINGS = ("row", "tunable", "waste", "waves", "traffic", "predicted", "bound by")


def selection_facts(
    selection: Selection,
    tunables: Sequence[Tunable],
    lines: Sequence[int],
    gemm: Gemm,
    device: Device,
    is_original: bool,
) -> Facts:
    """Returns the selection as JSON. `lines` has each tunable's line, if they come from a file."""

    def place(row: int) -> Facts:
        return {"row": row, **({"line": lines[row]} if lines else {}), "name": tunables[row].name}

    valid: list[Facts] = [
        place(row)
        | {
            "waste": cost.waste,
            "workgroups": cost.workgroups,
            "waves": cost.estimate.waves,
            "traffic_bytes": cost.estimate.traffic_bytes,
            "predicted_seconds": cost.estimate.seconds,
            "bound": cost.estimate.bound,
        }
        for row, _, cost in selection.valid
    ]
    convolution = gemm.convolution
    return {
        "arch": device.gfx,
        "precision": gemm.precision,
        "gemm": {
            "groups": convolution.groups,
            "m": gemm.m,
            "n": convolution.batch * gemm.positions,
            "k": gemm.k,
            "launches": convolution.batch // gemm.batch if gemm.batch else 0,
        },
        "ranked_by": "list order" if is_original else "cost model",
        "count": len(tunables),
        "valid_count": len(valid),
        "selected": valid[0] | selection.valid[0].tunable.to_dict() if valid else None,
        "first_valid": min(valid, key=lambda x: x["row"], default=None),
        "valid": valid,
        "invalid": [place(row) | {"reason": why} for row, why in selection.invalid.items()],
    }


def _place(facts: Facts) -> str:
    return f"row {facts['row']}" + (f", line {facts['line']}" if "line" in facts else "")


def print_selection(facts: Facts, selection: Selection, every: bool) -> None:
    gemm, chosen, first = facts["gemm"], facts["selected"], facts["first_valid"]
    launches = f", in {gemm['launches']} launches" if gemm["launches"] > 1 else ""
    print(
        f"{gemm['groups']} group(s) of M = {gemm['m']}, N = {gemm['n']}, K = {gemm['k']}, "
        f"in {facts['precision']} on {facts['arch']}{launches}"
    )
    print(f"{facts['valid_count']} of {facts['count']} tunables are valid.")
    if chosen:
        print(f"\nUse {_place(chosen)}, the first by {facts['ranked_by']}:\n\n# {chosen['name']}")
        print(section_text(selection.valid[0].tunable))
        shown = facts["valid"][: None if every else _SHOWN]
        rows = map(_cells, shown if first in shown else [*shown, first])
        print_table(_HEADINGS, rows, numbers=range(2, 6))
        print(f"The first valid one in the list is {_place(first)}.")
        print("Times are the cost model's, which no AMD card has checked.")
    if facts["invalid"]:
        print("\nNot valid:")
    if every:
        for invalid in facts["invalid"]:
            print(f"  {_place(invalid)}, {invalid['name']}: {invalid['reason']}")
    else:
        for reason, count in Counter(x["reason"] for x in facts["invalid"]).most_common():
            print(f"{count:6}  {reason}")


def _cells(facts: Facts) -> list[str]:
    return [
        str(facts["row"]),
        facts["name"][facts["name"].index("bx") :],
        f"{facts['waste']:.1%}",
        f"{facts['waves']:.2f}",
        format_bytes(facts["traffic_bytes"]),
        format_seconds(facts["predicted_seconds"]),
        facts["bound"],
    ]


def check_facts(path: Path, config: Config) -> Facts:
    return {
        "file": str(path),
        "arch": config.device.gfx,
        "count": config.sections,
        "well_formed": len(config.tunables),
        "errors": [finding._asdict() for finding in config.errors],
        "warnings": [finding._asdict() for finding in config.warnings],
    }


def print_check(facts: Facts) -> None:
    found = [
        (x["line"], kind, x["message"]) for kind in ("error", "warning") for x in facts[f"{kind}s"]
    ]
    for line, kind, message in sorted(found):
        print(f"{facts['file']}:{line}: {kind}: {message}")
    print(
        f"{facts['well_formed']} of {facts['count']} tunables are well formed for {facts['arch']}; "
        f"{len(facts['errors'])} error(s), {len(facts['warnings'])} warning(s)"
    )
