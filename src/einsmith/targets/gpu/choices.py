"""What tuning may change in a GPU's choice for one step: a recipe names another candidate."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from math import inf
from typing import Any, Generic, TypeVar

from einsmith.planning.fused_view import FusedView
from einsmith.planning.signatures import fused_signature, signature
from einsmith.planning.tuned import Recipe
from einsmith.planning.view import View
from einsmith.targets.gpu.choose import rank
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.fused.choose import fused_candidates
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.product import GpuProduct
from einsmith.targets.gpu.schedule import GpuSchedule

S = TypeVar("S", bound=GpuSchedule | GpuFusedSchedule)

_MOST_CANDIDATES = 24  # Each costs a compile.


class _GpuChoice(ABC, Generic[S]):
    @property
    @abstractmethod
    def _best(self) -> S: ...

    @property
    @abstractmethod
    def _by_idea(self) -> dict[str, Callable[[], S]]:
        """Maps each candidate's stored name to its schedule, best first."""

    def follow(self, recipe: Recipe) -> S:
        other = self._by_idea.get(str(recipe.get("candidate"))) if recipe else None
        return other() if other else self._best

    def seconds(self) -> float:
        return self._best.estimate.seconds

    def neighbours(self, recipe: Recipe) -> list[Recipe]:
        """Lists recipes, with each kernel's best early, since the model compares kernels worst."""
        ideas = list(self._by_idea)
        kinds = {idea.partition(",")[0]: idea for idea in reversed(ideas)}.values()
        early = dict.fromkeys([*ideas[:3], *sorted(kinds, key=ideas.index), *ideas])
        return [{"candidate": idea} for idea in list(early)[:_MOST_CANDIDATES]]

    def fingerprint(self, recipe: Recipe) -> str:
        schedule = self.follow(recipe)
        own = schedule.constants if isinstance(schedule, GpuSchedule) else schedule.bits
        return repr((own, schedule.shape))


class GpuProductChoice(_GpuChoice[GpuSchedule]):
    """Chooses for a product. `as_product` adds the call's alignments, scaling and precision."""

    def __init__(
        self,
        view: View,
        as_product: Callable[[View], GpuProduct],
        device: Device,
        shares_kernels: bool,
    ) -> None:
        self._view, self._as_product, self._device = view, as_product, device
        self._product, self._shares_kernels = as_product(view), shares_kernels

    def problem(self) -> dict[str, Any]:
        product = self._product
        return {
            "device": f"{self._device.name}, {self._device.architecture}",
            "alignments": [*product.alignments, *(extra.alignment for extra in product.extras)],
            "adds": product.reads_result,
            "tf32": product.allows_tf32,
            **signature(self._view),
        }

    @cached_property
    def _best(self) -> GpuSchedule:
        candidates, _ = rank(self._product, self._device, True, self._shares_kernels, inf)
        if not candidates:
            raise ValueError(
                f"a step of {self._view.multiply_adds:,} products is too large for one launch"
            )
        return candidates[0].schedule()

    @cached_property
    def _by_idea(self) -> dict[str, Callable[[], GpuSchedule]]:
        """A stored name has the axes' numbers, since their names differ from call to call."""
        view = self._view
        found: dict[str, Callable[[], GpuSchedule]] = {}
        numbered = {x: x._replace(indices=(f"axis{at}",)) for at, x in enumerate(view.axes)}
        groups: dict[str, Any] = {
            name: tuple(numbered[x] for x in getattr(view, name))
            for name in ("batch", "m", "n", "k")
        }
        products = (self._as_product(replace(view, **groups)), self._product)
        rankings = (rank(x, self._device, True, False)[0] for x in products)
        for told, own in zip(*rankings, strict=True):
            # Format 1 of the store spells split-K in these words.
            name = re.sub(r"split-K (\d+)$", r"depth in \1 parts", told.idea)
            found.setdefault(name, own.schedule)
        return found


class GpuFusedChoice(_GpuChoice[GpuFusedSchedule]):
    def __init__(self, view: FusedView, device: Device) -> None:
        self._view, self._device = view, device

    def problem(self) -> dict[str, Any]:
        device = f"{self._device.name}, {self._device.architecture}"
        return {"device": device, **fused_signature(self._view)}

    @cached_property
    def _best(self) -> GpuFusedSchedule:
        return next(iter(self._by_idea.values()))()

    @cached_property
    def _by_idea(self) -> dict[str, Callable[[], GpuFusedSchedule]]:
        return {
            "fused, " + " x ".join(str(1 << bits) for bits in x.bits): partial(GpuFusedSchedule, x)
            for x in fused_candidates(self._view, self._device)
        }
