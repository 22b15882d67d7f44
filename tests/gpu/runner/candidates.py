"""Lists the cost model's best candidates for a GPU, with all that a fit of the model needs."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from einsmith.bench.peers import Setting
from einsmith.bench.problems import gpu_plan
from einsmith.frontends.presets import AnyProblem
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import name_of
from einsmith.planning.tuned import Choice, Choices, Recipe, watching
from einsmith.reports.facts import Facts
from einsmith.runtime.gpu.driver import card
from einsmith.targets.gpu.build import build_kernels
from einsmith.targets.gpu.schedule import Enumerator, GpuSchedule
from einsmith.targets.gpu.source import kernel_source
from einsmith.toolchain import nvrtc
from einsmith.toolchain.errors import BuildError
from einsmith.tuning.search import describe

_LEAST_SHARE = 0.1  # A step with less of the predicted time would be lost in the call's noise.


class CandidateTrial(NamedTuple):
    """One candidate for one step. The call's other steps keep the model's choice."""

    key: str
    step: str
    choice: Choice[Any]
    recipe: Recipe

    def facts(self) -> Facts:
        schedule = self.choice.follow(self.recipe)
        names = ("family", "blocks", "threads", "shared_bytes", "k_splits", "is_wide")
        own = ("constants", "facts") if isinstance(schedule, GpuSchedule) else ()
        return {
            "step": self.step,
            "problem": self.choice.problem(),
            "candidate": describe(self.recipe),
            "schedule": {name: _plain(getattr(schedule, name)) for name in names + own},
            "predicted": _plain(schedule.estimate),
        }


def _plain(value: Any) -> Any:
    """Returns the value as JSON would hold it, with the names of its fields."""
    if isinstance(value, Enumerator):
        return value.member
    if isinstance(value, np.dtype):
        return name_of(value)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {name: _plain(member) for name, member in value.items()}
    return value


def describe_card() -> Facts:
    return dict(_plain(asdict(card(0).device)))


def trials_for(choices: Choices, count: int) -> Iterator[CandidateTrial]:
    """Yields each step's `count` best candidates in order, then each other family's best."""
    least = _LEAST_SHARE * sum(choice.seconds() for _, choice in choices.values())
    for key, (step, choice) in choices.items():
        if choice.seconds() < least:
            continue
        seen, families = set[str](), set[str]()
        for recipe in [{}, *choice.neighbours({})]:
            fingerprint, family = choice.fingerprint(recipe), choice.follow(recipe).family
            if fingerprint not in seen and (len(seen) < count or family not in families):
                seen.add(fingerprint)
                families.add(family)
                yield CandidateTrial(key, step, choice, recipe)


def build_ahead(problem: AnyProblem, setting: Setting, count: int) -> None:
    """Fills the cache with a case's kernels and its candidates'.

    A kernel that cannot be built says so when it is timed.
    """
    device = card(0).device
    with suppress(BuildError):
        with watching() as watch:
            build_kernels(gpu_plan(problem, setting, device, fixes_shape=False), device)
        if isinstance(problem, Problem):
            build_kernels(gpu_plan(problem, setting, device, fixes_shape=True), device)
        for trial in trials_for(watch.choices, count):
            source = kernel_source(trial.choice.follow(trial.recipe), fixes_shape=False)
            nvrtc.cubin_for(source, device.architecture)
