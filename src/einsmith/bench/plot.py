"""Draws a benchmark's JSON: each case beside the peers, and under the measured roofline."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from einsmith.bench.peers import OURS
from einsmith.bench.problems import demands_of
from einsmith.frontends.presets import read_problem
from einsmith.ir.dtypes import as_dtype
from einsmith.reports import figures
from einsmith.reports.facts import Facts
from einsmith.reports.figures import FAINT_COLOUR, OUR_COLOUR, ROOF_COLOUR
from einsmith.units import format_seconds

_MOST_NAMES = 60
_WIDEST_LINEAR_RANGE = 30  # If our speeds differ by more than this ratio, the axis is logarithmic.


class _PlotStyle(NamedTuple):
    label: str
    color: str
    marker: str


# The colour-blind can tell Okabe and Ito's colours apart. The shapes differ too.
_STYLES = {
    OURS: _PlotStyle(OURS, OUR_COLOUR, "o"),
    "numpy": _PlotStyle("NumPy", "#e69f00", "s"),
    "torch": _PlotStyle("PyTorch", "#009e73", "^"),
    "tblis": _PlotStyle("TBLIS", "#cc79a7", "D"),
    "cutensor": _PlotStyle("cuTENSOR", "#cc79a7", "D"),
    "blas": _PlotStyle("BLAS", "#56b4e9", "P"),
    "onnxruntime": _PlotStyle("ONNX Runtime", "#d55e00", "v"),
    "ncnn": _PlotStyle("ncnn", "#cc79a7", "D"),
    "jax": _PlotStyle("JAX", "#d55e00", "v"),
    "c": _PlotStyle("plain C", "#777777", "X"),
    "numpy-plain": _PlotStyle("NumPy, plain", "#777777", "X"),
}


class _PlottedCase(NamedTuple):
    name: str
    intensity: float  # The unit is FLOP per byte.
    gigaflops: float
    floor_seconds: float
    seconds: dict[str, float]  # It has our time and each peer's.

    def speed(self, library: str) -> float:
        return self.gigaflops / self.seconds[library]

    @property
    def floor_speed(self) -> float:
        return self.gigaflops / self.floor_seconds

    @property
    def best_peer_speed(self) -> float | None:
        return max((self.speed(x) for x in self.seconds if x != OURS), default=None)


def _cases(run: Facts) -> list[_PlottedCase]:
    """Returns the cases that have a speed: those that ran, were right and have arithmetic."""
    cases = []
    for row in run["cases"]:
        if "error" in row or row["correct"] is False:
            continue
        if "flops" not in row:  # Results that earlier releases saved lack the counts.
            problem = read_problem(row["subscripts"], row["sizes"])
            row = row | demands_of(problem, as_dtype(run["dtype"]))
        if flops := row["flops"]:
            seconds = {OURS: row["seconds"]} | {x: y["seconds"] for x, y in row["peers"].items()}
            cases.append(
                _PlottedCase(
                    row["name"], flops / row["bytes"], flops / 1e9, row["floor_seconds"], seconds
                )
            )
    return cases


def save_plot(result: Facts, path: Path) -> None:
    """Draws `result`, which is what `bench --json` prints."""
    runs = result.get("runs", [result])

    def paint(figure: Any) -> None:
        figure.set_size_inches(11, 4.5 * len(runs))
        for run, part in zip(runs, figure.subfigures(len(runs), squeeze=False).flat, strict=True):
            _paint_run(run, part)

    figures.save_picture(paint, path)


def _paint_run(run: Facts, figure: Any) -> None:
    cases = _cases(run)
    speeds, roofline = figure.subplots(1, 2, width_ratios=(7, 4))
    figure.suptitle(_headline(run, cases), x=0.006, ha="left", fontsize=12, fontweight="bold")
    figure.supxlabel(_setting(run, cases), x=0.006, ha="left", fontsize=8, color="#666666")
    if len(cases) == 1:
        _draw_one(speeds, cases[0])
    elif cases:
        _draw_many(speeds, cases)
    else:
        speeds.set_axis_off()
    _draw_roofline(roofline, run["floor"], cases)


def _headline(run: Facts, cases: list[_PlottedCase]) -> str:
    gains = [x.speed(OURS) / x.best_peer_speed for x in cases if x.best_peer_speed]
    if not gains:
        return f"{len(cases)} case(s) in {run['dtype']}"
    gain = f"einsmith runs at {geometric_mean(gains):.2f}x the speed of the best peer"
    if len(cases) == 1:
        return f"{gain} on {figures.shortened(cases[0].name, 44)}"
    return f"{gain} (geometric mean of {len(gains)} cases)"


def _setting(run: Facts, cases: list[_PlottedCase]) -> str:
    parts = [run["dtype"], run.get("precision"), run["machine"]]
    if "target" not in run:
        parts.append(f"{run['threads']} thread(s)")
    if len(run["cases"]) == 1:
        sizes = " ".join(f"{index}={extent}" for index, extent in run["cases"][0]["sizes"].items())
        parts.insert(0, figures.shortened(sizes, 70))
    if missing := len(run["cases"]) - len(cases):
        parts.append(f"not shown: {missing} failed, wrong or empty case(s)")
    if left_out := run.get("left_out"):
        parts.append(f"{len(left_out)} case(s) left out by --quick")
    return "; ".join(filter(None, parts))


def _draw_one(axes: Any, case: _PlottedCase) -> None:
    libraries = sorted(case.seconds, key=case.speed)
    bars = axes.barh(
        [_STYLES[x].label for x in libraries],
        list(map(case.speed, libraries)),
        height=0.6,
        color=[_STYLES[x].color for x in libraries],
    )
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    times = [format_seconds(case.seconds[x]) for x in libraries]
    axes.bar_label(bars, times, padding=5, fontsize=9, bbox=backing)
    axes.axvline(case.floor_speed, color=ROOF_COLOUR, linewidth=1.2, zorder=1)
    floor = f"roofline, {format_seconds(case.floor_seconds)}"
    axes.text(
        case.floor_speed,
        1.01,
        floor,
        ha="center",
        va="bottom",
        fontsize=9,
        transform=axes.get_xaxis_transform(),
    )
    axes.set(xlabel="GFLOP/s", xlim=(0, 1.13 * max(case.floor_speed, case.speed(libraries[-1]))))
    axes.tick_params(axis="y", length=0)
    axes.grid(True, axis="x")


def _draw_many(axes: Any, cases: list[_PlottedCase]) -> None:
    places, ours = range(len(cases)), [x.speed(OURS) for x in cases]
    area = min(60, max(6, 1200 / len(cases)))
    for library, look in _STYLES.items():
        ran = [(at, x.speed(library)) for at, x in enumerate(cases) if library in x.seconds]
        size, layer = (1.4 * area, 4) if library == OURS else (0.7 * area, 3)
        if ran:
            points = zip(*ran, strict=True)
            axes.scatter(*points, size, linewidths=0, zorder=layer, **look._asdict())
    theirs = [x.best_peer_speed or own for x, own in zip(cases, ours, strict=True)]
    colours = [OUR_COLOUR if x >= y else FAINT_COLOUR for x, y in zip(ours, theirs, strict=True)]
    axes.vlines(places, theirs, ours, colours, alpha=0.25, linewidth=area**0.5 * 0.7)
    edges = [at - 0.5 for at in range(len(cases) + 1)]
    floors = [x.floor_speed for x in cases]
    axes.stairs(floors, edges, baseline=None, color=ROOF_COLOUR, linewidth=1, label="roofline")

    if max(ours) > _WIDEST_LINEAR_RANGE * min(ours):
        every = [x.speed(library) for x in cases for library in x.seconds]
        figures.use_log_scale(axes, "y", min(every) / 1.5, max(every + floors) * 1.5)
    else:
        axes.set_ylim(bottom=0)
    named = places[:: (len(cases) - 1) // _MOST_NAMES + 1]
    names = [figures.shortened(cases[at].name, 20) for at in named]
    is_crowded = len(names) * max(map(len, names)) > 70
    axes.set_xticks(named, names, rotation=90 * is_crowded, fontsize=7 if is_crowded else 9)
    axes.set(ylabel="GFLOP/s", xlim=(edges[0], edges[-1]))
    axes.grid(True, axis="y")
    _add_legend(axes)


def _draw_roofline(axes: Any, floor: Facts, cases: list[_PlottedCase]) -> None:
    ours = [(x.intensity, x.speed(OURS)) for x in cases]
    theirs = [(x.intensity, x.best_peer_speed) for x in cases if x.best_peer_speed]
    memories = {"memory": floor["gigabytes_per_second"]}
    figures.draw_roofs(axes, floor["gflops"], memories, ours + theirs)
    area = 70 if len(cases) < 5 else 28
    if ours:
        style = {"color": OUR_COLOUR, "edgecolors": "white", "linewidths": 0.4, "zorder": 4}
        axes.scatter(*zip(*ours, strict=True), 1.2 * area, label=OURS, **style)
    if theirs:
        style = {"facecolors": "none", "edgecolors": FAINT_COLOUR, "zorder": 3}
        axes.scatter(*zip(*theirs, strict=True), 0.7 * area, label="best peer", **style)
    if cases:
        _add_legend(axes)


def _add_legend(axes: Any) -> None:
    """Adds a legend of one row above the axes."""
    spacing = {"columnspacing": 1, "handletextpad": 0.4, "handlelength": 1.2, "borderaxespad": 0}
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=8, fontsize=9, **spacing)
