"""Climbs from the model's choice for each step, timing whole calls.

A machine's speed drifts, so a challenger is only ever compared with the leader's turns beside it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from statistics import median
from time import perf_counter
from typing import Any

from einsmith.planning import tuned
from einsmith.planning.tuned import Choice, Recipe
from einsmith.tuning.harness import PlanCall, TimingHarness

_TURN_SECONDS = 0.004
_LEAST_GAIN = 1.03
_LEAST_SHARE = 0.02  # of the predicted time; a smaller step is left to the model
_CONFIRMING_SHARE = 0.15  # of a step's budget


@dataclass
class Outcome:
    """For one step. Speedups are of the whole call, over the leader at the time."""

    step: str
    recipe: Recipe = field(default_factory=dict)
    speedup: float = 1
    trials: list[tuple[Recipe, float | None]] = field(default_factory=list)  # None if it was wrong
    is_finished: bool = False


class TuningSearch:
    def __init__(self, harness: TimingHarness, report: Callable[[str], None]) -> None:
        self._harness, self._report = harness, report
        self._recipes: dict[str, Recipe] = {}
        self.outcomes: list[Outcome] = []
        with tuned.watching({}) as watch:
            self._untuned = self._leader = harness.build()
        self._choices = watch.choices
        harness.agrees(self._untuned)
        self._seconds = harness.seconds(self._untuned, 1)
        self._repeats = max(1, int(_TURN_SECONDS / self._seconds))

    def run(self, deadline: float) -> None:
        """Each step gets its share of the time that is left, and is stored when that ends."""
        predicted = {
            key: choice.seconds() * self._harness.turns.get(step, 1)
            for key, (step, choice) in self._choices.items()
        }
        least = _LEAST_SHARE * sum(predicted.values())
        waiting = sorted(
            (key for key in predicted if predicted[key] >= least), key=predicted.__getitem__
        )
        for at, key in enumerate(waiting):
            share = predicted[key] / sum(predicted[x] for x in waiting[at:])
            self._tune(key, *self._choices[key], share * (deadline - perf_counter()))

    def times(self) -> tuple[float, float]:
        """Of an untuned call and of a tuned one."""
        return self._seconds * prod(x.speedup for x in self.outcomes), self._seconds

    def _tune(self, key: str, step: str, choice: Choice[Any], budget: float) -> None:
        start, first, outcome = perf_counter(), self._leader, Outcome(step)
        self.outcomes.append(outcome)
        deadline, seen = start + budget * (1 - _CONFIRMING_SHARE), {choice.fingerprint({})}
        waiting = [tuned.stored(key), *choice.neighbours({})]  # an earlier winner defends its place
        while waiting and perf_counter() + 3 * self._seconds < deadline:
            recipe = waiting.pop(0)
            if (fingerprint := choice.fingerprint(recipe)) in seen:
                continue
            seen.add(fingerprint)
            self._report(describe(recipe))
            with tuned.watching({**self._recipes, key: recipe}):
                challenger = self._harness.build()
            is_right = self._harness.agrees(challenger)
            speedup = self._challenge(challenger, deadline) if is_right else None
            outcome.trials.append((recipe, speedup))
            if speedup and speedup > _LEAST_GAIN:
                self._leader, outcome.recipe = challenger, recipe
                waiting = choice.neighbours(recipe)
        outcome.is_finished = not waiting

        if outcome.recipe:  # whatever won may have been lucky, so it must win again
            self._report("confirming")
            outcome.speedup = self._speedup(first, self._leader, 15, start + budget)
            if outcome.speedup <= _LEAST_GAIN:
                self._leader, outcome.recipe, outcome.speedup = first, {}, 1
        self._recipes[key] = outcome.recipe
        if outcome.recipe or outcome.is_finished:
            tuned.save(choice, outcome.recipe, outcome.speedup)
        self._seconds = min(self._seconds, self._harness.seconds(self._leader, self._repeats))

    def _challenge(self, challenger: PlanCall, deadline: float) -> float:
        """One that is clearly behind is dropped early."""
        for turns, needed in ((1, 0.6), (3, 0.99)):
            if (speedup := self._speedup(self._leader, challenger, turns, deadline)) < needed:
                return speedup
        return self._speedup(self._leader, challenger, 7, deadline)

    def _speedup(self, old: PlanCall, new: PlanCall, turns: int, deadline: float) -> float:
        ratios: list[float] = []
        while len(ratios) < turns and not (ratios and perf_counter() > deadline):
            order = (old, new) if len(ratios) % 2 else (new, old)
            seconds = {call: self._harness.seconds(call, self._repeats) for call in order}
            ratios.append(seconds[old] / seconds[new])
            self._report("")
        return median(ratios)


def describe(recipe: Mapping[str, Any]) -> str:
    parts = [str(recipe.get("candidate", "the model's choice"))]
    parts += [f"blocks for {recipe['cache']}x the caches"] if recipe.get("cache", 1) != 1 else []
    return ", ".join(parts + ["prefetching flipped"] * bool(recipe.get("flips_prefetch")))
