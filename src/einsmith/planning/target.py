"""All that the planner knows of a target, and what a caller may ask of a plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

from einsmith.ir import Fused, Nest, Sizes, Statement
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layouts
from einsmith.planning.order import AUTOMATIC, Strategy
from einsmith.planning.pad_view import PadView
from einsmith.planning.symmetry import SymmetricView
from einsmith.planning.view import View

if TYPE_CHECKING:
    from einsmith.planning.blocks import BlockProducts
    from einsmith.planning.cascades.regions import Region
    from einsmith.planning.chains.model import RoughModel
    from einsmith.planning.fused_view import FusedView
    from einsmith.planning.temporaries import Tensors

# Up to this many multiplications NumPy's loop is done before a kernel has started.
TINY = 256


class Policy(NamedTuple):
    strategy: Strategy = AUTOMATIC
    tiny: int = TINY
    allows_tf32: bool = False
    fixes_shape: bool = False  # A GPU's kernel then has its extents compiled in.
    allows_fast: bool = False  # Methods that multiply less, and round differently, may be taken.
    spares_memory: bool = False  # No tensor is copied or halved for speed alone.

    @property
    def precision(self) -> str | None:
        return "tf32" if self.allows_tf32 else "fast" if self.allows_fast else None

    def with_precision(self, given: Any) -> "Policy":
        name = precision_named(given)
        return self._replace(allows_tf32=name == "tf32", allows_fast=name == "fast")


def precision_named(given: Any) -> str | None:
    if given is None:
        return None
    if not (isinstance(given, str) and given.lower() in ("tf32", "fast")):
        raise ValueError(f"precision must be None, 'tf32' or 'fast', not {given!r:.80}")
    return given.lower()


DEFAULT = Policy()
ALWAYS_KERNELS = Policy(tiny=0)


class LibraryReason(Enum):
    TINY = "NumPy's loop, since the step is tiny"
    EMPTY = "nothing to multiply, since an extent is 0"
    NO_KERNEL = "NumPy's loop, since its types have no kernel"
    NO_COMPILER = "NumPy runs it, since no kernel could be built; see `einsmith doctor`"
    FFT = "NumPy's FFT"


class Traits(NamedTuple):
    """Facts about a target. Cycles are summed over all of a CPU's threads."""

    threads: int = 1
    launch_cycles: float = 0
    joined_cycles: float | None = None  # This is for each further launch, if they can run as one.
    fresh_byte_cycles: float = 0  # This is for mapping and clearing a temporary's memory.
    memory_bytes: float = inf
    sum_bytes: int = 2 << 20  # An operand that is summed on its own is sliced to so much.
    slab_bytes: float = 0  # The most that a padded slab may take; 0 if kernels test their bounds.
    cached_slab_bytes: float = inf  # The most that it may take and stay in the inner caches.
    least_to_halve: int | None = None  # So many multiplications may repay 16-bit halves.
    rewrites_convolutions: bool = False
    can_branch: bool = True  # Whether the host may wait to learn that a tensor is finite.
    library: LibraryReason | None = None  # Why NumPy takes a step that has no kernel, if it can.
    has_fixed_sizes: bool = True  # If not, sizes may be polynomials in an export's arguments.
    has_semirings: bool = False  # Whether `schedule` takes a view in a semiring.
    generates_nests: bool = False  # Whether `loop_nest` takes a `Nest`, and prices it.
    fuses_rows: bool = False  # Whether `cascade` may have a kernel for a region.
    only_nests: bool = False  # Whether every step must be one.


class Target(ABC):
    """Equal targets make equal plans. By default one has no kernels, and nothing costs anything.

    A schedule has the `family` of its kernel, and the number of parts into which it splits K.
    """

    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    @property
    def in_tile(self) -> "Target | None":
        """The target as a tile of a parallel loop sees it, or None if it runs no such loops."""
        return None

    @property
    def for_typical_sizes(self) -> "Target | None":
        """A target whose schedules are faster, but have `conditions` on a call's extents."""
        return None

    def rough_model(self, dtype: DType) -> "RoughModel":
        """Returns quick costs for sums of that type. A target that has `in_tile` has these too."""
        raise NotImplementedError

    def schedule(self, statement: Statement, view: View, layouts: Layouts, may_split: bool) -> Any:
        """Returns the schedule of a product, or None if its types have no kernel."""
        return None

    def awkward_tensors(self, statement: Statement, view: View, layouts: Layouts) -> list[int]:
        """Returns which of A, B and C are worth pricing as copies in other layouts."""
        return []

    def small(self, statement: Statement, view: View) -> Any:
        """Returns the schedule of a kernel that starts sooner than NumPy's loop, or None."""
        return None

    def fuse(self, statement: Fused, view: "FusedView") -> Any:
        """Returns the schedule of a fused statement whose cycles are finite."""
        raise NotImplementedError

    def loop_nest(self, statement: Statement | Nest, sizes: Sizes, layouts: Layouts) -> Any:
        """Returns the schedule of a nest or a general statement, or None to leave it to NumPy."""
        return None

    def cascade(self, region: "Region", tensors: "Tensors", may_halve: bool) -> tuple[float, Any]:
        """Returns the cycles of a kernel for the whole region, and what stands for its loop."""
        return inf, None

    def general_cycles(self, statement: Statement, layouts: Layouts) -> float:
        """Returns the cost of a general statement, where a cascade might spare its launch."""
        return 0

    def symmetric(self, view: SymmetricView) -> Any:
        """Returns a schedule that computes half and mirrors it, or None if that would not pay."""
        return None

    def blocks(self, view: "BlockProducts") -> Any:
        """Returns the schedule of a table of block products, or None if it has no kernel."""
        return None

    def pad(self, view: PadView) -> Any:
        """Returns the schedule of a copy with zeros around it, or None to run it as a product."""
        return None

    def kernel_cycles(self, statement: Statement | Fused, sizes: Sizes, layouts: Layouts) -> float:
        """Returns the cost of one launch, which is infinite if no kernel takes the statement."""
        return inf if isinstance(statement, Fused) else 0

    def cycles_below(
        self, ceiling: float, statement: Statement, sizes: Sizes, layouts: Layouts
    ) -> float:
        """Returns `kernel_cycles`, but may save time with any answer of `ceiling` or more."""
        return self.kernel_cycles(statement, sizes, layouts)

    def is_tuned(self, statement: Statement | Fused, sizes: Sizes, layouts: Layouts) -> bool:
        """Whether the tuning store has a schedule for it."""
        return False

    def wasted_cycles(self, statement: Statement, sizes: Sizes, layouts: Layouts) -> float:
        """Returns the cost of memory traffic that is the same for all of its schedules."""
        return 0

    def with_constants(self, names: frozenset[str]) -> "Target":
        """Returns a target that may count on those inputs being the same in every call."""
        return self

    def winograd(self, view: View, constants: tuple[bool, bool]) -> Any:
        """Returns the schedule of a kernel that transforms its operands, or None if it has none."""
        return None

    def fft_cycles(self, length: int, lines: int, together: int, dtype: DType) -> float:
        """Returns the cost of transforming lines, of which so many lie at even distances."""
        return inf

    def pass_cycles(self, buffer_bytes: float, product_bytes: float) -> float:
        """Returns the cost of all but the transforms, for one block of an FFT convolution."""
        return inf

    def least_cycles(
        self, statement: Statement, sizes: Sizes, layouts: Layouts
    ) -> Callable[[float], float]:
        """Returns a bound on any rewrite, by its share of the statement's arithmetic."""
        return lambda share: 0


@dataclass(frozen=True)
class NumpyTarget(Target):
    """NumPy runs every step of its plans."""

    memory_bytes: float = inf

    @property
    def traits(self) -> Traits:
        return Traits(memory_bytes=self.memory_bytes, library=LibraryReason.NO_COMPILER)
