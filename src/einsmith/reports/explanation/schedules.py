"""The facts and lines that the schedules of all the CPU's kernels have in common."""

from typing import Any

from einsmith.reports.facts import Facts
from einsmith.targets.cpu.machine import Machine


def machine_text(machine: Machine) -> str:
    return f"{machine.name}, {machine.isa.name}"


def seconds_of(cycles: float, machine: Machine) -> float:
    return cycles / machine.gigahertz / 1e9


def prediction_facts(schedule: Any) -> Facts:
    """Returns what the cost model predicts of any schedule that has an `estimate`."""
    return {
        "predicted_seconds": seconds_of(schedule.cycles, schedule.machine),
        "traffic_bytes": round(schedule.estimate.traffic_bytes),
        "bound": schedule.estimate.bound,
    }


def threads_line(step: Facts) -> tuple[str, str]:
    return "threads", f"{step['threads']}, sharing {step['tasks']} task(s)"
