"""Summarises a benchmark's cases."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from einsmith.reports.facts import Facts


def summarise(rows: Sequence[Facts], peers: Sequence[str]) -> Facts:
    """Returns the geometric means, and the worst case."""

    def mean(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value]
        return geometric_mean(known) if known else None

    compared = [row for row in rows if row["speedup"]]
    worst = min(compared, key=lambda row: row["speedup"], default=None)
    names = [name for name in peers if any(name in row["peers"] for row in rows)]
    on_gpu = [row for row in rows if "compiled_seconds" in row and "torch" in row["peers"]]
    gpu_means = {
        "compiled_speedup": mean(x["seconds"] / x["compiled_seconds"] for x in on_gpu),
        "host_over_torch": mean(
            x["host_seconds"] / x["peers"]["torch"]["host_seconds"] for x in on_gpu
        ),
    }
    return {
        **(gpu_means if on_gpu else {}),
        **{
            key: mean(row[key] for row in rows)
            for key in ("speedup", "speedup_any_layout", "over_floor")
        },
        "worst": worst and {"name": worst["name"], "speedup": worst["speedup"]},
        "speedup_by_peer": {
            name: mean(
                x["peers"][name]["seconds"] / x["seconds"] for x in rows if name in x["peers"]
            )
            for name in names
        },
    }
