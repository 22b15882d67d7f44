"""What tuning may change for a small product."""

from typing import Any

from einsmith.planning.tuned import Recipe
from einsmith.targets.cpu.choices import CpuProductChoice
from einsmith.targets.cpu.small.schedule import SmallSchedule


class SmallChoice(CpuProductChoice):
    """The small kernel is the model's own choice, and any recipe names one of the others."""

    def __init__(self, small: SmallSchedule, threads: int) -> None:
        super().__init__(small.view, small.machine, threads)
        self._small = small

    def follow(self, recipe: Recipe) -> Any:
        return super().follow(recipe) if recipe else self._small
