"""Plans for a GPU. Nothing here needs one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from einsmith.frontends.equation import RESULT
from einsmith.ir import Statement
from einsmith.planning.view import View
from einsmith.runtime.plans import Policy
from einsmith.targets.gpu.choose import rank
from einsmith.targets.gpu.devices import VECTOR_BYTES, Device
from einsmith.targets.gpu.product import Epilogue, make_product
from einsmith.targets.gpu.schedule import Candidate, Pruned, Schedule


@dataclass(frozen=True)
class OnGpu:
    device: Device
    policy: Policy
    epilogue: Epilogue = Epilogue.NONE  # of the last step
    alignments: Mapping[str, int] = field(default_factory=dict)  # a vector's, where none is given

    def schedule(self, statement: Statement, view: View, adds_parts: bool) -> Schedule:
        candidates, _ = self.rank(statement, view, adds_parts)
        if not candidates:
            raise ValueError(f"{statement} is too large for one launch")
        return candidates[0].schedule()

    def rank(
        self, statement: Statement, view: View, adds_parts: bool
    ) -> tuple[list[Candidate], list[Pruned]]:
        accesses = (statement.reads[0], statement.reads[-1], statement.output)
        a, b, c = (self.alignments.get(access.tensor, VECTOR_BYTES) for access in accesses)
        epilogue = self.epilogue if statement.output.tensor == RESULT else Epilogue.NONE
        product = make_product(view, (a, b, c), epilogue, self.policy.allows_tf32)
        return rank(
            product, self.device, not adds_parts, shares_kernels=not self.policy.fixes_shape
        )
