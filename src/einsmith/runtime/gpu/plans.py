"""Plans for a GPU. Nothing here needs one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from einsmith.frontends.equation import RESULT
from einsmith.ir import Statement
from einsmith.planning.view import View
from einsmith.targets.gpu.choose import rank
from einsmith.targets.gpu.devices import VECTOR_BYTES, Device
from einsmith.targets.gpu.product import Product, make_product
from einsmith.targets.gpu.schedule import Candidate, Pruned, Schedule


@dataclass(frozen=True)
class OnGpu:
    device: Device
    allows_tf32: bool = False
    reads_result: bool = False
    alignments: Mapping[str, int] = field(default_factory=dict)  # a vector's, where none is given

    def schedule(self, statement: Statement, view: View, adds_parts: bool) -> Schedule:
        candidates, _ = self.rank(self.product(statement, view), adds_parts)
        if not candidates:
            raise ValueError(f"{statement} is too large for one launch")
        return candidates[0].schedule()

    def product(self, statement: Statement, view: View) -> Product:
        accesses = (statement.reads[0], statement.reads[-1], statement.output)
        a, b, c = (self.alignments.get(access.tensor, VECTOR_BYTES) for access in accesses)
        reads_result = self.reads_result and statement.output.tensor == RESULT
        return make_product(view, (a, b, c), reads_result, self.allows_tf32)

    def rank(self, product: Product, adds_parts: bool) -> tuple[list[Candidate], list[Pruned]]:
        return rank(product, self.device, may_split=not adds_parts)
