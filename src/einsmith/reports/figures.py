"""What every picture shares: the check for matplotlib, the style, the formats, and a roofline."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from math import atan, degrees
from pathlib import Path
from typing import Any

from einsmith.extras import how_to_install
from einsmith.files import check_writable, write_file
from einsmith.units import format_flops

Painter = Callable[[Any], None]  # It gets a figure, which it may resize.

OUR_COLOUR, ROOF_COLOUR, FAINT_COLOUR = "#0b5fc0", "#333333", "#999999"

_FORMATS = (".png", ".svg", ".pdf")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Users' text stays text.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


def can_draw() -> bool:
    return find_spec("matplotlib") is not None


def check_plot(path: Path, inputs: Iterable[str]) -> None:
    """Refuses a plot before the work starts, since that time would otherwise be lost."""
    if not can_draw():
        raise ValueError(f"--plot needs matplotlib: {how_to_install('plots')}")
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"cannot write {path}: a plot's name ends in {', '.join(_FORMATS)}")
    check_writable(path, inputs)


def picture(paint: Painter, suffix: str = ".png") -> bytes:
    """It leaves pyplot, and so the user's own figures, alone."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):
        figure, content = Figure(figsize=(8, 4.5), layout="constrained"), io.BytesIO()
        paint(figure)
        figure.savefig(content, format=suffix[1:].lower(), dpi=150)
    return content.getvalue()


def save_picture(paint: Painter, path: Path) -> None:
    write_file(path, picture(paint, path.suffix))


def shortened(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most - 1]}…"


def use_log_scale(axes: Any, which: str, low: float, high: float) -> None:
    """Labels the axis with plain numbers, since the usual labels are mathematical text."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    axes.set(**{f"{which}scale": "log", f"{which}lim": (low, high)})
    axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_locator(NullLocator())


def draw_roofs(
    axes: Any, gflops: float, memories: Mapping[str, float], points: Sequence[tuple[float, float]]
) -> None:
    """`memories` has GB/s by name, the slowest first. The axes take in the points and the ridge."""
    ridge = gflops / next(iter(memories.values()))
    intensities, speeds = zip((ridge, gflops), *points, strict=True)
    left, right = min(min(intensities) / 5, ridge / 20), max(max(intensities) * 2, ridge * 6)
    use_log_scale(axes, "x", left, right)
    use_log_scale(axes, "y", min(*speeds, gflops * left / ridge) / 1.3, max(speeds) * 1.6)
    axes.set(xlabel="arithmetic intensity (FLOP per byte)", ylabel="GFLOP/s")
    axes.grid(True)

    def label_above(text: str, x: float, y: float, slope: float, colour: str) -> None:
        """An empty second line lifts it off the roof, whatever the angle."""
        along = {"transform_rotates_text": True, "rotation_mode": "anchor", "va": "center"}
        rotation = degrees(atan(slope))
        axes.text(
            x, y, f"{text}\n", rotation=rotation, color=colour, fontsize=9, linespacing=1.5, **along
        )

    start = left * (right / left) ** 0.06
    for at, (name, rate) in enumerate(memories.items()):
        if at and all(y < x * gflops / ridge for x, y in points):
            break  # Caches explain only the points above the memory's roof.
        colour, width = (FAINT_COLOUR, 0.8) if at else (ROOF_COLOUR, 1.6)
        corners = [left, gflops / rate, right], [left * rate, gflops, gflops]
        axes.plot(*corners, color=colour, linewidth=width, zorder=2 - at / 10)
        label_above(f"{name}, {rate:,.{int(rate < 10)}f} GB/s", start, start * rate, rate, colour)
    label_above(format_flops(gflops * 1e9), ridge, gflops, 0, ROOF_COLOUR)
