"""Plans for a GPU. Nothing here needs one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import gcd, inf

from einsmith.frontends.equation import RESULT
from einsmith.ir import Access, Fused, Statement
from einsmith.ir.layouts import Layout
from einsmith.planning import tuned
from einsmith.planning.fused_view import FusedView, make_fused_view
from einsmith.planning.view import View, make_view, origin_of
from einsmith.runtime.plans import Policy
from einsmith.runtime.programs.plans import Prepared
from einsmith.targets.gpu.choices import GpuFusedChoice, GpuProductChoice
from einsmith.targets.gpu.choose import rank
from einsmith.targets.gpu.cost import LEAST_SECONDS
from einsmith.targets.gpu.devices import VECTOR_BYTES, Device
from einsmith.targets.gpu.fused.choose import GpuFusedCandidate, fused_candidates
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.product import GpuProduct, Scaling, Span, make_product
from einsmith.targets.gpu.schedule import GpuCandidate, GpuSchedule, Pruned

_HOST_SECONDS = 4e-6  # for each launch


@dataclass(frozen=True)
class OnGpu:
    device: Device
    policy: Policy
    scaling: Scaling = Scaling.NONE  # of the last step
    alignments: Mapping[str, int] = field(default_factory=dict)  # a vector's, where none is given

    def fuse(self, statement: Fused, view: FusedView) -> GpuFusedSchedule:
        return tuned.decide(GpuFusedChoice(view, self.device), statement)

    def seconds(self, prepared: Prepared) -> float:
        total = 0.0
        for statement in prepared.statements:
            options: Sequence[GpuCandidate | GpuFusedCandidate]
            if isinstance(statement, Fused):
                view = make_fused_view(statement, prepared.sizes, prepared.layouts)
                options = fused_candidates(view, self.device)
                total += LEAST_SECONDS * sum(result.is_reduced for result in view.results)
            else:
                plain = make_view(statement, prepared.sizes, prepared.layouts)
                options, _ = self.rank(statement, plain, prepared.layouts, False)
            total += options[0].estimate.seconds + _HOST_SECONDS if options else inf
        return total

    def schedule(
        self, statement: Statement, view: View, layouts: Mapping[str, Layout], adds_parts: bool
    ) -> GpuSchedule:
        if adds_parts:
            return self.rank(statement, view, layouts, adds_parts)[0][0].schedule()
        as_product = partial(self._product, statement, layouts)
        choice = GpuProductChoice(view, as_product, self.device, not self.policy.fixes_shape)
        return tuned.decide(choice, statement)

    def rank(
        self, statement: Statement, view: View, layouts: Mapping[str, Layout], adds_parts: bool
    ) -> tuple[list[GpuCandidate], list[Pruned]]:
        product = self._product(statement, layouts, view)
        return rank(product, self.device, not adds_parts, not self.policy.fixes_shape)

    def _product(
        self, statement: Statement, layouts: Mapping[str, Layout], view: View
    ) -> GpuProduct:
        factors = statement.factors
        alignments = [
            gcd(
                self.alignments.get(x.tensor, VECTOR_BYTES), origin_of(x, layouts[x.tensor].strides)
            )
            for x in (factors[0], factors[-1], statement.output, *statement.extras)
        ]
        scaling = self.scaling if statement.output.tensor == RESULT else Scaling.NONE
        scaling = Scaling.ADDS if statement.accumulates else scaling
        arrays = [_span_of(x, layouts[x.tensor]) for x in (factors[0], factors[-1])]
        return make_product(view, alignments, arrays, scaling, self.policy.allows_tf32)


def _span_of(access: Access, layout: Layout) -> Span:
    moves = [(n - 1) * stride for n, stride in zip(layout.shape, layout.strides, strict=True)]
    origin, size = origin_of(access, layout.strides), access.dtype.itemsize
    lowest, highest = sum(x for x in moves if x < 0), sum(x for x in moves if x > 0)
    return Span((lowest - origin) // size, (highest - origin) // size + 1)
