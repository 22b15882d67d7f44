"""Prints what `bench` measured."""

from einsmith.cli.common import plain_console, print_table
from einsmith.reports.facts import Facts
from einsmith.units import format_bytes, format_seconds

_VERDICTS = {True: "ok", False: "WRONG", None: "-"}


def print_report(report: Facts) -> None:
    console, floor = plain_console(), report["floor"]
    threads = None if "target" in report else f"{report['threads']} thread(s)"
    setting = [report["machine"], threads, report["dtype"], report.get("precision")]
    console.print("; ".join(filter(None, setting)))
    console.print(f"Floor: {floor['gflops']:.0f} GFLOP/s, {floor['gigabytes_per_second']:.1f} GB/s")
    for name, facts in report["libraries"].items():
        line = f"  {name}: {facts['library']}"
        if "gflops" in facts:
            line += f"; {facts['gflops']:.0f} GFLOP/s on a matrix product"
            if facts["gflops"] < 0.75 * floor["gflops"]:
                line += " (well below the best: check its set-up)"
        console.print(line)
    if report["cases"]:
        _print_cases(report, every_peer=console.width >= 130 or len(report["cases"]) == 1)
    for line in _summary(report):
        console.print(line)


def _print_cases(report: Facts, every_peer: bool) -> None:
    peers = list(report["summary"]["speedup_by_peer"]) if every_peer else []
    ours = {"einsmith": "seconds"}
    if "compiled_speedup" in report["summary"]:
        ours["compiled"] = "compiled_seconds"

    def cells(row: Facts) -> list[str]:
        if "error" in row:
            return [row["name"], row["error"]]
        theirs = [row["peers"].get(x, {}).get("seconds") for x in peers or [row["best_peer"]]]
        times = [format_seconds(x) if x else "-" for x in (*map(row.get, ours.values()), *theirs)]
        ratios = _times(row["speedup"]), _times(row["over_floor"])
        return [row["name"], row["route"], *times, *ratios, _VERDICTS[row["correct"]]]

    headings = [
        "case",
        "route",
        *ours,
        *(peers or ["best peer"]),
        "speed-up",
        "over floor",
        "check",
    ]
    print_table(headings, map(cells, report["cases"]), numbers=range(2, len(headings) - 1))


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
    return lines + _left_out(report)


def _left_out(report: Facts) -> list[str]:
    count = len(report["left_out"])
    return [f"--quick left out {count} case(s) for lack of time."] if count else []


def print_races(report: Facts) -> None:
    console, summary = plain_console(), report["summary"]
    console.print(f"{report['machine']}; {report['threads']} thread(s)")

    def cells(row: Facts) -> list[str]:
        times = map(format_seconds, (row["seconds"], min(row["peers"].values())))
        return [row["name"], *times, _times(row["speedup"]), _VERDICTS[row["correct"]]]

    headings = ["case", "einsmith", "best peer", "speed-up", "check"]
    print_table(headings, map(cells, report["cases"]), numbers=range(1, 4))
    by_peer = ", ".join(f"{name} {_times(x)}" for name, x in summary["speedup_by_peer"].items())
    console.print(f"Speed over the best peer (geometric mean): {_times(summary['speedup'])}")
    console.print(f"  over each peer: {by_peer}")
    console.print(f"  worst: {_times(summary['worst']['speedup'])} on {summary['worst']['name']}")


def print_scaling(report: Facts) -> None:
    console, more = plain_console(), report["threads"][1:]
    console.print(f"{report['machine']}; {report['dtype']}; speed over that of one thread")

    def cells(row: Facts) -> list[str]:
        if "error" in row:
            return [row["name"], row["error"]]
        alone, *others = row["seconds"]
        speedups = [_times(alone / seconds) for seconds in others]
        return [row["name"], format_seconds(alone), *speedups, _VERDICTS[row["correct"]]]

    rows = list(map(cells, report["cases"]))
    if rows[1:] and more:
        rows.append(["geometric mean", "", *map(_times, report["speedups"][1:])])
    headings = ["case", "1 thread", *map(str, more), "check"]
    print_table(headings, rows, numbers=range(1, len(headings) - 1))
    for line in _left_out(report):
        console.print(line)


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"


def print_overheads(figures: Facts) -> None:
    for name, value in figures.items():
        label = name.removesuffix("_seconds").replace("_", " ")
        as_text = format_seconds if name.endswith("seconds") else format_bytes
        print(f"{label:<24}{as_text(value)}")
