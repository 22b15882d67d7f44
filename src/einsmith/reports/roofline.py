"""An explanation's steps under the roofs that its cost model assumes."""

from collections.abc import Mapping
from math import dist, log
from typing import Any

from einsmith.reports.facts import Facts
from einsmith.reports.figures import FAINT_COLOUR, OUR_COLOUR, draw_roofs, shortened
from einsmith.units import format_seconds

_MOST_LABELS = 6
_NEAR = 0.15  # This is about a marker's width, on the logarithmic axes.
_LEAST_SHARE = 0.01  # A step is drawn if it takes this share of the slowest one's time.
_MOST_SLOWDOWN = 30  # A rejected candidate that is slower still would only stretch the axes.


def placed_steps(data: Facts) -> dict[int, Facts]:
    """Returns, by number, the steps worth a place on a roofline. NumPy's have no prediction."""
    numbered = enumerate(data["steps"], 1)
    steps = {number: x for number, x in numbered if x.get("flops") and x["traffic_bytes"]}
    least = _LEAST_SHARE * max((x["predicted_seconds"] for x in steps.values()), default=0)
    return {number: x for number, x in steps.items() if x["predicted_seconds"] >= least}


def _point(flops: int, candidate: Facts) -> tuple[float, float]:
    return flops / candidate["traffic_bytes"], flops / candidate["predicted_seconds"] / 1e9


def _overlapping(points: Mapping[int, tuple[float, float]]) -> list[list[int]]:
    """Groups of steps whose markers would hide each other's numbers."""
    groups: list[list[int]] = []
    for number, point in points.items():
        for group in groups:
            if dist(map(log, point), map(log, points[group[0]])) < _NEAR:
                group.append(number)
                break
        else:
            groups.append([number])
    return groups


def paint(data: Facts, figure: Any) -> None:
    steps, roofs = placed_steps(data), data["roofline"]
    chosen = {number: _point(step["flops"], step) for number, step in steps.items()}
    rejected = [
        _point(step["flops"], other)
        for step in steps.values()
        for other in step["rejected"]
        if other["traffic_bytes"]
        and other["predicted_seconds"] < _MOST_SLOWDOWN * step["predicted_seconds"]
    ]
    figure.set_size_inches(7.5, 4.8)
    axes = figure.subplots()
    sizes = " ".join(f"{index}={extent}" for index, extent in data["sizes"].items())
    problem = " ".join(line.partition("#")[0] for line in data["problem"].splitlines())
    figure.suptitle(shortened(f"{shortened(problem, 48)} with {sizes}", 76), fontsize=11)
    axes.set_title(f"{data['dtype']} on {roofs['machine']}: predicted, not measured", fontsize=8)
    draw_roofs(axes, roofs["gflops"], roofs["gigabytes_per_second"], [*chosen.values(), *rejected])
    if not steps:
        axes.text(
            0.97,
            0.05,
            "No step has a kernel that multiplies or adds.",
            ha="right",
            transform=axes.transAxes,
        )
        return

    if rejected:
        hollow = {"facecolors": "none", "edgecolors": FAINT_COLOUR}
        axes.scatter(
            *zip(*rejected, strict=True), 22, label="rejected candidates", zorder=3, **hollow
        )
    style = {"color": OUR_COLOUR, "edgecolors": "white", "zorder": 4}
    slowest = sorted(steps, key=lambda number: -steps[number]["predicted_seconds"])
    for number in sorted(slowest[:_MOST_LABELS]):
        step = steps[number]
        seconds = format_seconds(step["predicted_seconds"])
        label = f"step {number}: {step['route']}, {seconds}, bound by {step['bound']}"
        axes.scatter(*chosen[number], 190, label=label, **style)
    for at, *hidden in _overlapping({x: chosen[x] for x in sorted(slowest[:_MOST_LABELS])}):
        text = {"fontsize": 8, "va": "center_baseline", "zorder": 5}
        if hidden:
            beside = {"xytext": (11, 0), "textcoords": "offset points", "color": OUR_COLOUR}
            axes.annotate(", ".join(map(str, [at, *hidden])), chosen[at], **beside, **text)
        else:
            axes.text(*chosen[at], at, color="white", ha="center", **text)
    if others := [chosen[number] for number in slowest[_MOST_LABELS:]]:
        axes.scatter(*zip(*others, strict=True), 30, label="other steps", **style | {"zorder": 3})
    figure.legend(loc="outside lower center", ncols=2, fontsize=8, markerscale=0.65)
