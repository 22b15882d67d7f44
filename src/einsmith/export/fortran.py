"""Prints an export's two Fortran modules: the C functions, and subroutines that take arrays."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from einsmith.export.files import render
from einsmith.export.interface import ArrayParameter, Interface
from einsmith.export.names import Names
from einsmith.ir.dtypes import DType, name_of

_MOST_RANK = 15
_TYPES = {
    "float32": "real(c_float)",
    "float64": "real(c_double)",
    "complex64": "complex(c_float_complex)",
    "complex128": "complex(c_double_complex)",
}
# A subroutine uses these, so none of its arguments may hide one.
_INTRINSICS = ("is_contiguous", "max", "present", "shape", "size")


class _Procedure(NamedTuple):
    """An interface in Fortran's spelling, which ignores case."""

    interface: Interface
    spellings: dict[str, str]

    @property
    def arrays(self) -> list[ArrayParameter]:
        return self.interface.arrays

    def spelled(self, value: Any) -> str:
        """Returns a name or a size."""
        own = self.spellings | {"es_larger": "max"}
        text = self.interface.in_arguments(value)
        long_number = r"\b\d+\b" if "es_larger" in text else r"\b\d{10,}\b"
        text = re.sub(long_number, r"\g<0>_c_int64_t", text)
        return re.sub(r"\w+", lambda x: own.get(x[0], x[0]), text)

    def listed(self, values: Sequence[object]) -> list[str]:
        return list(map(self.spelled, values))

    @property
    def measured(self) -> dict[str, str]:
        """Returns the extents that an array's shape gives, and how."""
        found: dict[str, str] = {}
        for array in self.arrays:
            for axis, extent in enumerate(map(str, array.dimensions), 1):
                if extent in self.interface.extents:
                    found.setdefault(extent, f"size({self.spelled(array.name)}, {axis}, c_int64_t)")
        tied = {y: found.get(x, x) for x, y in self.interface.ties if x in found or x.isdigit()}
        return tied | found

    @property
    def asked(self) -> list[str]:
        """Returns the extents that the caller must give."""
        return [x for x in self.interface.contiguous.extents if x not in self.measured]

    def neighbour(self, array: ArrayParameter, axis: int | None) -> str:
        """Returns the first element, or the next along an axis."""
        places = ["2" if own == axis else "1" for own in array.nesting]
        return self.spelled(array.name) + f"({', '.join(places)})" * bool(places)


def module_names(name: str) -> tuple[str, str]:
    """Fortran does not let one module have a function and a subroutine of the same name."""
    return f"{name}_mod", f"{name}_calls"


def fortran_modules(name: str, interfaces: Sequence[Interface]) -> str:
    suitable = [x for x in interfaces if all(len(y.nesting) <= _MOST_RANK for y in x.arrays)]
    return render(
        "module.f90",
        name=name,
        interfaces=interfaces,
        functions=[_procedure(x, module_names(name)[:1]) for x in interfaces],
        subroutines=[_procedure(x, (*module_names(name), *_INTRINSICS, "stat")) for x in suitable],
        type=_type_of(interfaces[0].dtype),
        scale_type=_type_of(interfaces[0].scale_type),
    )


def _type_of(dtype: DType) -> str:
    """Fortran has neither unsigned integers nor 16-bit floats."""
    return _TYPES.get(name_of(dtype), f"integer(c_int{8 * dtype.itemsize}_t)")


def _procedure(interface: Interface, taken: Sequence[str]) -> _Procedure:
    names = Names([*interface.own_names, *taken], ignores_case=True)
    spellings = {
        name: names.fresh(f"tensor_{name}" if re.match("(?i)c_", name) else name)
        for name in (*interface.arguments, *interface.scales)
    }
    return _Procedure(interface, spellings)
