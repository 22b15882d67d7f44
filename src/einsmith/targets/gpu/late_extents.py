"""Plans a product whose extents arrive at run time, on the kernels that fixed extents have.

The kernels take their shapes as arguments anyway, so only their constants must suit every call.
The choosers see a stand-in with plain numbers, which claims no more than is known of any call. A
schedule's shape is then worked out from the exact product, as expressions in the extents.
"""

from dataclasses import dataclass, replace
from math import gcd

from einsmith.ir.sizes import Size, guided, terms_of
from einsmith.planning.view import Axis
from einsmith.targets.gpu.devices import VECTOR_BYTES
from einsmith.targets.gpu.product import AxisGroup, Extra, GpuProduct, LateExtent


@dataclass(frozen=True, kw_only=True)
class StandIn(GpuProduct):
    """A typical one suits the calls that pass its `tests`, and any other suits all calls."""

    source: GpuProduct
    is_typical: bool
    tests: tuple[str, ...]  # They are in C.

    @property
    def exact(self) -> GpuProduct:
        return self.source

    @property
    def takes_any_size(self) -> bool:
        return not self.is_typical

    @property
    def conditions(self) -> tuple[str, ...]:
        return self.tests

    def for_split_k(self) -> GpuProduct:
        return stand_in(self.source.for_split_k(), self.is_typical)


def is_late(product: GpuProduct) -> bool:
    numbers = [x for axis in product.axes for x in (axis.extent, *_strides(axis))]
    numbers += [x for bound in product.bounds for x in (bound.start, bound.extent)]
    return any(isinstance(x, Size) for x in numbers)


def stand_in(exact: GpuProduct, is_typical: bool) -> GpuProduct:
    """A typical call has no empty axis, and its rows are aligned as well as the guides' are."""
    sizes = [*exact.itemsizes, *(extra.dtype.itemsize for extra in exact.extras)]
    alignments = [*exact.alignments, *(extra.alignment for extra in exact.extras)]
    factors: dict[int, int] = {}  # Each of these sizes is counted on to be a multiple of so much.
    for tensor, size in enumerate(sizes):
        unit = next((x for x in exact.axes if _strides(x)[tensor] == 1), None)
        strides = [_strides(x)[tensor] for x in exact.axes if x is not unit]
        known = strides if is_typical and unit else map(_sure_factor, strides)
        width = gcd(gcd(VECTOR_BYTES, alignments[tensor]) // size, *known)
        alignments[tensor] = width * size
        for value in (*strides, unit.extent) if is_typical and unit else ():
            factors[value] = max(factors.get(value, 1), gcd(value, width))

    def plain(axes: AxisGroup) -> AxisGroup:
        return tuple(guided(x)._replace(extent=_guide(x.extent, factors)) for x in axes)

    a, b, c, *of_extras = alignments
    own = replace(
        exact,
        batch=plain(exact.batch),
        m=plain(exact.m),
        n=plain(exact.n),
        k=plain(exact.k),
        alignments=(a, b, c),
        extras=tuple(Extra(x.dtype, y) for x, y in zip(exact.extras, of_extras, strict=True)),
        bounds=guided(exact.bounds),
        arrays=guided(exact.arrays),
    )
    tests = _tests(exact, factors) if is_typical else ()
    return StandIn(**vars(own), source=exact, is_typical=is_typical, tests=tests)


def _strides(axis: Axis) -> tuple[int, ...]:
    return axis.strides + axis.extra_strides


def _sure_factor(value: int) -> int:
    return gcd(*terms_of(value).values())


def _guide(extent: int, factors: dict[int, int]) -> int:
    """Returns an odd multiple of the power of two that divides it, so no other seems to."""
    if not isinstance(extent, Size):
        return extent
    factor = max(factors.get(extent, 1), (sure := _sure_factor(extent)) & -sure)
    odd = max(int(extent) // factor - 1, 0) | 1
    return LateExtent(factor * odd if factor * odd > int(extent) // 2 else 3 * factor)


def _tests(exact: GpuProduct, factors: dict[int, int]) -> tuple[str, ...]:
    positive = [x.extent for x in exact.axes]
    for stride in (x for axis in exact.axes for x in _strides(axis)):
        positive += [abs(stride)] * (min(terms_of(abs(stride)).values()) < 0)
    tests = [f"{x} > 0" for x in positive if isinstance(x, Size)]
    tested: dict[str, int] = {}
    for value in sorted(factors, key=abs):
        follows = 0
        for names, coefficient in terms_of(value).items():
            follows = gcd(follows, coefficient * max((tested.get(x, 1) for x in names), default=1))
        if follows % factors[value]:
            tested[text := str(value)] = factors[value]
            tests.append(f"{text if text.isidentifier() else f'({text})'} % {factors[value]} == 0")
    return tuple(dict.fromkeys(tests))
