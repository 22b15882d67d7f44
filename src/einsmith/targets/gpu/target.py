"""A GPU as the planner sees it. Nothing here needs one."""

from dataclasses import dataclass
from functools import cached_property, partial
from math import gcd, inf

from einsmith.frontends.equation import RESULT
from einsmith.ir import Access, Fused, Nest, Sizes, Statement
from einsmith.ir.expressions import is_redo
from einsmith.ir.layouts import Layout, Layouts, byte_range
from einsmith.ir.sizes import Size, terms_of
from einsmith.planning import tuned
from einsmith.planning.cascades.regions import Region
from einsmith.planning.fused_view import FusedView, make_fused_view
from einsmith.planning.target import Policy, Target, Traits
from einsmith.planning.temporaries import Tensors
from einsmith.planning.view import C, View, make_view, origin_of
from einsmith.targets.gpu.cascade.choose import CascadeProblem, cascade_candidates
from einsmith.targets.gpu.cascade.program import row_program
from einsmith.targets.gpu.cascade.schedule import GpuCascade
from einsmith.targets.gpu.choices import GpuFusedChoice, GpuProductChoice
from einsmith.targets.gpu.choose import rank
from einsmith.targets.gpu.cost import LEAST_SECONDS
from einsmith.targets.gpu.devices import VECTOR_BYTES, Device
from einsmith.targets.gpu.fused.choose import fused_candidates
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.loads import awkward_tensors
from einsmith.targets.gpu.nest.schedule import GpuNestSchedule, least_seconds
from einsmith.targets.gpu.product import GpuProduct, Scaling, Span, make_product
from einsmith.targets.gpu.schedule import GpuCandidate, GpuSchedule, Pruned

_HOST_SECONDS = 4e-6  # for each launch
_LEAST_TO_COPY = 1 << 28  # multiply-adds. Fewer take less time than a launch for a copy does.
_SUM_BYTES = 256 << 20  # A smaller slice would not keep a card busy for the time of its launch.


@dataclass(frozen=True)
class GpuTarget(Target):
    device: Device
    policy: Policy
    scaling: Scaling = Scaling.NONE  # This is what the caller's scales do to an einsum's result.
    alignments: tuple[tuple[str, int], ...] = ()  # Other tensors start on a whole vector.

    @cached_property
    def traits(self) -> Traits:
        launch_cycles = self._cycles(_HOST_SECONDS)
        return Traits(
            launch_cycles=launch_cycles,
            memory_bytes=self.device.memory_bytes or inf,
            sum_bytes=_SUM_BYTES,
            least_to_halve=_LEAST_TO_COPY,
            fuses_rows=not self.device.gfx,
            can_branch=False,
        )

    def _cycles(self, seconds: float) -> float:
        return seconds * self.device.gigahertz * 1e9

    def schedule(
        self, statement: Statement, view: View, layouts: Layouts, may_split: bool
    ) -> GpuSchedule:
        if not may_split:
            return self.rank(statement, view, layouts, may_split, inf)[0][0].schedule()
        return tuned.decide(self._choice(statement, view, layouts), statement)

    def _choice(self, statement: Statement, view: View, layouts: Layouts) -> GpuProductChoice:
        as_product = partial(self._product, statement, layouts)
        return GpuProductChoice(view, as_product, self.device, not self.policy.fixes_shape)

    def awkward_tensors(self, statement: Statement, view: View, layouts: Layouts) -> list[int]:
        if not view.has_b or view.multiply_adds < _LEAST_TO_COPY or is_redo(view.epilogue):
            return []
        product = self._product(statement, layouts, view)
        awkward = [
            x if x == C else x ^ product.swapped for x in awkward_tensors(product, self.device)
        ]
        if awkward and tuned.has_recipe(self._choice(statement, view, layouts)):
            return []  # It was timed as it lies.
        sizes = {
            at: layouts[(*statement.factors, statement.output)[at].tensor].bytes for at in awkward
        }
        return sorted((at for at in awkward if sizes[at] <= _SUM_BYTES), key=sizes.__getitem__)

    def fuse(self, statement: Fused, view: FusedView) -> GpuFusedSchedule:
        return tuned.decide(GpuFusedChoice(view, self.device), statement)

    def loop_nest(
        self, statement: Statement | Nest, sizes: Sizes, layouts: Layouts
    ) -> GpuNestSchedule:
        assert isinstance(statement, Statement), "a GPU's nests take one statement each"
        return GpuNestSchedule(statement, sizes, layouts, self.device, self.policy.fixes_shape)

    def cascade(
        self, region: Region, tensors: Tensors, may_halve: bool
    ) -> tuple[float, GpuCascade | None]:
        is_scaled = self.scaling is not Scaling.NONE  # Only a product's kernel takes the scales.
        if is_scaled or not (program := row_program(region, tensors)):
            return inf, None
        facts = tensors.sizes, tensors.layouts, dict(self.alignments), self.device
        problem = CascadeProblem(program, *facts, self.policy.allows_tf32, may_halve)
        for best in cascade_candidates(problem):
            seconds = best.estimate.seconds + 2 * LEAST_SECONDS * len(program.mask.finite)
            return self._cycles(seconds), GpuCascade(best, self.policy.fixes_shape)
        return inf, None

    def general_cycles(self, statement: Statement, layouts: Layouts) -> float:
        return self._cycles(
            least_seconds((*statement.reads, statement.output), layouts, self.device)
        )

    def kernel_cycles(self, statement: Statement | Fused, sizes: Sizes, layouts: Layouts) -> float:
        if not isinstance(statement, Fused):
            return self.cycles_below(inf, statement, sizes, layouts)
        view = make_fused_view(statement, sizes, layouts)
        adding = LEAST_SECONDS * sum(result.is_reduced for result in view.results)
        options = fused_candidates(view, self.device)
        return self._cycles(options[0].estimate.seconds + adding) if options else inf

    def cycles_below(
        self, ceiling: float, statement: Statement, sizes: Sizes, layouts: Layouts
    ) -> float:
        view = make_view(statement, sizes, layouts)
        options, _ = self.rank(statement, view, layouts, True, ceiling / self._cycles(1))
        return self._cycles(options[0].estimate.seconds) if options else inf

    def rank(
        self,
        statement: Statement,
        view: View,
        layouts: Layouts,
        may_split: bool,
        ceiling: float | None = None,
    ) -> tuple[list[GpuCandidate], list[Pruned]]:
        product = self._product(statement, layouts, view)
        return rank(product, self.device, may_split, not self.policy.fixes_shape, ceiling)

    def _product(self, statement: Statement, layouts: Layouts, view: View) -> GpuProduct:
        a, b, known = statement.factors[0], statement.factors[-1], dict(self.alignments)
        alignments = [
            gcd(
                known.get(x.tensor, VECTOR_BYTES),
                *terms_of(origin_of(x, layouts[x.tensor].strides)).values(),
            )
            for x in (a, b, statement.output, *statement.extras)
        ]
        scaling = self.scaling if statement.output.tensor == RESULT else Scaling.NONE
        scaling = Scaling.ADDS if statement.accumulates else scaling
        spans = [_span_of(x, at, layouts, view) for at, x in enumerate((a, b))]
        return make_product(view, alignments, spans, scaling, self.policy.allows_tf32)


def span_in_array(access: Access, layouts: Layouts) -> Span:
    layout, size = layouts[access.tensor], access.dtype.itemsize
    origin = origin_of(access, layout.strides)
    start, end = byte_range(layout)
    return Span((start - origin) // size, (end - origin) // size)


def _span_of(access: Access, tensor: int, layouts: Layouts, view: View) -> Span:
    """Returns the elements that a kernel may load. In a loop only those that it needs are safe."""
    if not isinstance(origin_of(access, layouts[access.tensor].strides), Size):
        return span_in_array(access, layouts)
    strides = tuple(axis.strides[tensor * view.has_b] for axis in view.axes)
    start, end = byte_range(Layout(tuple(x.extent for x in view.axes), strides, access.dtype))
    return Span(start // access.dtype.itemsize, end // access.dtype.itemsize)
