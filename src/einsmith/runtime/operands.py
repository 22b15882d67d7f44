"""The arrays of one call, as the dispatch sees them on any device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from einsmith.frontends.equation import Equation
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout, byte_range
from einsmith.planning.plan import Plan
from einsmith.planning.target import Policy, Target
from einsmith.runtime.executor import Executor
from einsmith.runtime.options import Options
from einsmith.runtime.scales import Scales


class Operand(NamedTuple):
    """Its values are those in its memory, conjugated and negated as the flags say."""

    layout: Layout
    conjugate: bool = False
    negative: bool = False


class PreparedCall(NamedTuple):
    """All that the shapes, strides and types of a call settle has been done."""

    run: Callable[["Operands", Any], Any]  # It holds nothing of a call's own, such as its options.
    bare: Callable[..., Any] | None = None  # It takes the handles, if no check is left to make.
    executor: Executor | None = None  # This is for `explain`.


Allocate = Callable[[], tuple[Any, Any]]  # It returns a new array and its handle.
Contract = Callable[[str, "Operands", Options], Any]  # It is `einsum`, for a device to call.


class Operands(ABC):
    """Making one is quick. What is wrong with an array shows in `described`, if not before."""

    given: Sequence[Any]
    names: Sequence[str]  # These are for errors.
    handles: Sequence[Any]  # These are what an executor takes.
    traits: tuple[Any, ...]  # These are all that a plan depends on.
    are_plain: bool = False  # Whether `dispatch.by_shortcut` finds the same traits and handles.

    @abstractmethod
    def described(self) -> list[Operand]: ...

    @abstractmethod
    def addresses(self) -> Sequence[int]: ...

    def readable(self, at: int) -> Any:
        """Returns an array that can be sliced, and has `min` and `max`."""
        return self.given[at]

    @abstractmethod
    def gives_tensors(self) -> bool: ...

    @abstractmethod
    def target(self, tensors: Sequence[str], policy: Policy, scales: Scales) -> Target:
        """`tensors` has the plan's name for each array."""

    @abstractmethod
    def device(self) -> Hashable:
        """Returns what an executor depends on, beside its plan."""

    @abstractmethod
    def executor(self, plan: Plan) -> Executor: ...

    @abstractmethod
    def allocator(self, layout: Layout) -> Allocate: ...

    def finished(self, result: Any) -> Any:
        """Returns a new array as the caller's kind."""
        return result

    def bare_call(self, executor: Executor, result: Layout) -> Callable[..., Any] | None:
        """Returns the quickest function from the handles to a new result."""
        return None

    def bare_call_into(self, executor: Executor) -> Callable[..., Any] | None:
        """Returns a bare call that takes `out` last, and gives None if it may not write there."""
        return None

    @abstractmethod
    def viewing(self, equation: Equation) -> PreparedCall | None:
        """Returns a call that gives the one operand rearranged, if its kind has views."""

    @abstractmethod
    def converted(self, positions: Collection[int], dtype: DType) -> "Operands": ...

    @abstractmethod
    def copied(self, positions: Collection[int], contract: Contract) -> "Operands":
        """Puts copies that hold plain values in those places."""

    def check_writable(self, at: int, message: str) -> None:  # noqa: B027
        """Raises a ValueError with that message if the array is read-only."""

    def check_type(self, dtype: DType) -> None:  # noqa: B027
        """Raises a TypeError if nothing on the device can compute in that type."""

    @abstractmethod
    def without_out(self) -> "Operands":
        """Returns all but the last array. A result of those can be given to `store_in_out`."""

    @abstractmethod
    def store_in_out(self, result: Any, beta: Any, contract: Contract) -> None:
        """Sets the last array to `result + beta * out`, where no kernel may write it."""


class Extents:
    """Tests whether arrays of known layouts lie in the same memory."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._ranges = [byte_range(layout) if layout.bytes else (0, 0) for layout in layouts]

    def meeting(self, at: int, addresses: Sequence[int]) -> list[int]:
        """Returns the other arrays that may share memory with that one."""
        spans = [
            (x + low, x + high) for x, (low, high) in zip(addresses, self._ranges, strict=True)
        ]
        start, end = spans[at]
        return [
            x for x, (low, high) in enumerate(spans) if x != at and max(start, low) < min(end, high)
        ]
