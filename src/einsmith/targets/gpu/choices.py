"""What tuning may change in a GPU's choice for one step: a recipe names another candidate."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from einsmith.planning.fused_view import FusedView
from einsmith.planning.signatures import fused_signature, signature
from einsmith.planning.view import View
from einsmith.targets.gpu import fused
from einsmith.targets.gpu.choose import rank
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.fused_schedule import FusedSchedule
from einsmith.targets.gpu.product import Product
from einsmith.targets.gpu.schedule import Schedule

S = TypeVar("S", bound=Schedule | FusedSchedule)
Recipe = Mapping[str, Any]

_MOST_CANDIDATES = 24  # each costs a compile


class _Choice(ABC, Generic[S]):
    @property
    @abstractmethod
    def _best(self) -> S: ...

    @property
    @abstractmethod
    def _by_idea(self) -> dict[str, Callable[[], S]]:
        """Best first."""

    def follow(self, recipe: Recipe) -> S:
        other = self._by_idea.get(str(recipe.get("candidate"))) if recipe else None
        return other() if other else self._best

    def seconds(self) -> float:
        return self._best.estimate.seconds

    def neighbours(self, recipe: Recipe) -> list[Recipe]:
        """The best of each kind comes early, since the model is least sure between kinds."""
        ideas = list(self._by_idea)
        kinds = {idea.partition(",")[0]: idea for idea in reversed(ideas)}.values()
        early = dict.fromkeys([*ideas[:3], *sorted(kinds, key=ideas.index), *ideas])
        return [{"candidate": idea} for idea in list(early)[:_MOST_CANDIDATES]]

    def fingerprint(self, recipe: Recipe) -> str:
        schedule = self.follow(recipe)
        own = schedule.constants if isinstance(schedule, Schedule) else schedule.candidate.bits
        return repr((own, schedule.shape))


class ProductChoice(_Choice[Schedule]):
    """`as_product` adds what the call knows: its alignments, scaling and precision."""

    def __init__(
        self,
        view: View,
        as_product: Callable[[View], Product],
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
    def _best(self) -> Schedule:
        candidates, _ = rank(self._product, self._device, True, self._shares_kernels)
        if not candidates:
            raise ValueError(
                f"a step of {self._view.multiply_adds:,} products is too large for one launch"
            )
        return candidates[0].schedule()

    @cached_property
    def _by_idea(self) -> dict[str, Callable[[], Schedule]]:
        """An idea is told in terms of the axes' numbers, since names differ from call to call."""
        view = self._view
        found: dict[str, Callable[[], Schedule]] = {}
        numbered = {x: x._replace(indices=(f"axis{at}",)) for at, x in enumerate(view.axes)}
        groups: dict[str, Any] = {
            name: tuple(numbered[x] for x in getattr(view, name))
            for name in ("batch", "m", "n", "k")
        }
        products = (self._as_product(replace(view, **groups)), self._product)
        for told, own in zip(
            *(rank(x, self._device, True, False)[0] for x in products), strict=True
        ):
            found[told.idea] = found.get(told.idea, own.schedule)
        return found


class FusedChoice(_Choice[FusedSchedule]):
    def __init__(self, view: FusedView, device: Device) -> None:
        self._view, self._device = view, device

    def problem(self) -> dict[str, Any]:
        device = f"{self._device.name}, {self._device.architecture}"
        return {"device": device, **fused_signature(self._view)}

    @cached_property
    def _best(self) -> FusedSchedule:
        return next(iter(self._by_idea.values()))()

    @cached_property
    def _by_idea(self) -> dict[str, Callable[[], FusedSchedule]]:
        return {
            "fused, " + " x ".join(str(1 << bits) for bits in x.bits): partial(FusedSchedule, x)
            for x in fused.candidates(self._view, self._device)
        }
