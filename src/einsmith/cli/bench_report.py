"""Prints what `bench` measured."""

from rich import box
from rich.table import Column, Table

from einsmith.cli.common import plain_console
from einsmith.reports.facts import Facts
from einsmith.units import format_bytes, format_seconds


def print_report(report: Facts) -> None:
    console, floor = plain_console(), report["floor"]
    threads = None if "target" in report else f"{report['threads']} thread(s)"
    console.print(
        "; ".join(
            filter(None, [report["machine"], threads, report["dtype"], report.get("precision")])
        )
    )
    console.print(f"Floor: {floor['gflops']:.0f} GFLOP/s, {floor['gigabytes_per_second']:.1f} GB/s")
    for name, facts in report["libraries"].items():
        line = f"  {name}: {facts['library']}"
        if "gflops" in facts:
            line += f"; {facts['gflops']:.0f} GFLOP/s on a matrix product"
            if facts["gflops"] < 0.75 * floor["gflops"]:
                line += " (well below the best: check its set-up)"
        console.print(line)
    if report["cases"]:
        console.print(_table(report, every_peer=console.width >= 130 or len(report["cases"]) == 1))
    for line in _summary(report):
        console.print(line)


def _table(report: Facts, every_peer: bool) -> Table:
    peers = list(report["summary"]["speedup_by_peer"]) if every_peer else []
    ours = {"einsmith": "seconds"} | (
        {"compiled": "compiled_seconds"} if "compiled_speedup" in report["summary"] else {}
    )
    numbers = [*ours, *(peers or ["best peer"]), "speed-up", "over floor"]
    columns = [Column(name, justify="right", overflow="fold") for name in numbers]
    table = Table(Column("case", overflow="fold"), "route", *columns, "check", box=box.SIMPLE_HEAD)
    for row in report["cases"]:
        if "error" in row:
            table.add_row(row["name"], row["error"])
            continue
        times = [row["peers"].get(name, {}).get("seconds") for name in peers or [row["best_peer"]]]
        table.add_row(
            row["name"],
            row["route"],
            *(
                format_seconds(time) if time else "-"
                for time in (*map(row.get, ours.values()), *times)
            ),
            _times(row["speedup"]),
            _times(row["over_floor"]),
            {True: "ok", False: "WRONG", None: "-"}[row["correct"]],
        )
    return table


def _summary(report: Facts) -> list[str]:
    summary, lines = report["summary"], []
    if worst := summary["worst"]:
        by_peer = ", ".join(f"{name} {_times(x)}" for name, x in summary["speedup_by_peer"].items())
        lines += [
            f"Speed over the best peer (geometric mean): {_times(summary['speedup'])}",
            f"  when peers may return any layout: {_times(summary['speedup_any_layout'])}",
            f"  over each peer, where it ran: {by_peer}",
            f"  worst: {_times(worst['speedup'])} on {worst['name']}",
            f"Time over the floor, into any given out=: {_times(summary['over_floor'])}",
        ]
    if "compiled_speedup" in summary:
        lines += [
            f"Speed with extents compiled in, over eager: {_times(summary['compiled_speedup'])}",
            f"Host time for a call, over torch.einsum's: {_times(summary['host_over_torch'])}",
        ]
    if report["left_out"]:
        lines.append(f"--quick left out {len(report['left_out'])} case(s) for lack of time.")
    return lines


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"


def print_overheads(figures: Facts) -> None:
    for name, value in figures.items():
        label = name.removesuffix("_seconds").replace("_", " ")
        as_text = format_seconds if name.endswith("seconds") else format_bytes
        print(f"{label:<24}{as_text(value)}")
