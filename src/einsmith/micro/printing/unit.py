"""Holds what the functions of one `model.c` share: names, storage, and their helpers."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from einsmith.export.code import listed
from einsmith.export.files import render_in
from einsmith.export.names import Names, check_name
from einsmith.ir.dtypes import Array
from einsmith.micro.chips import CodeOptions
from einsmith.micro.program.arena import plan_arena
from einsmith.micro.program.runs import sparse_tables
from einsmith.micro.program.steps import LoopProgram
from einsmith.micro.program.values import FlatArray, Variable

_HELPERS = re.compile(r"(min|max|clamp|read|shift|root|mul|mac|dot|sparse)\d.*")
_MACROS = ("FLASH", "INLINE", "PACKED", "TAKE_TURN")
_RESERVED = (
    *("input", "output", "arena", "interpolate", "left_one", "right_one", "memcpy", "memset"),
    *("binary_exp", "binary_log14", "binary_log24", "multiply_high", "high_product", "rescale"),
)


class DotHelper(NamedTuple):
    """A helper that sums a run of products."""

    kind: str  # It is "dot" or "sparse".
    data_bits: int
    weight_bits: int
    has_zero_point: bool

    @property
    def name(self) -> str:
        return f"{self.kind}{self.data_bits}x{self.weight_bits}{'_centred' * self.has_zero_point}"


class CTable(NamedTuple):
    type: str
    name: str
    elements: Sequence[object]
    comment: str = ""


def spelled(name: str) -> str:
    """Returns the author's name, changed if it could be a keyword, a helper or a register."""
    plain = Names(()).of("v", name)
    if re.fullmatch(r"[A-Z]_[a-z]\w*", name, re.ASCII):
        return name
    is_risky = _HELPERS.fullmatch(plain) or (plain.isupper() and len(plain) > 2)
    return f"v_{plain}" if is_risky else plain


def int_type(bits: int) -> str:
    return f"int{bits}_t"


def table_key(values: Array) -> tuple[str, bytes]:
    """Kernels' tables are stored once for each key, so that a layer's patches share its weights."""
    return values.dtype.name, values.tobytes()


def numbered(stem: str, arrays: Sequence[FlatArray]) -> dict[str, FlatArray]:
    """Names one array "input", or several "input0", "input1" and so on."""
    return {f"{stem}{at}" if arrays[1:] else stem: x for at, x in enumerate(arrays)}


class TranslationUnit:
    def __init__(self, program: LoopProgram, options: CodeOptions) -> None:
        self.program, self.options, self.state_bytes = program, options, program.state_bytes
        self.chip, self.name, self.in_place = options.chip, options.name, options.in_place
        self.inputs = numbered("input", program.inputs)
        self.outputs = numbered("output", program.outputs)
        self.ports = self.inputs | self.outputs
        # With the widest first, C leaves no gaps between them.
        self.state = numbered("values", sorted(program.state, key=lambda x: -x.bits))
        self.arena = plan_arena(program, self.in_place)
        self.sparse = sparse_tables(program)
        self.calls = program.kernel_calls
        # A state that starts with one value throughout needs no table.
        self.tables = [x for x in program.state if np.ptp(np.asarray(x.values))]
        self.tables += [x for x in program.buffers if x.role == "constant"]
        self.tables += {
            table_key(x): FlatArray(
                f"{call.place}'s {role}", x.size, "constant", bits=8 * x.itemsize
            )
            for call in reversed(self.calls)
            for role, x in call.kernel.tables.items()
        }.values()
        self.helpers: set[str] = set()
        self.kernels: dict[DotHelper, int] = {}  # Each has the most products in one call.
        scratch = {x.scratch for x in self.calls}
        self.widths = sorted({x.bits for x in self.arena.offsets if x not in scratch})
        entries = [
            "run",
            *["reset"] * bool(self.state),
            *("run_in_place", *self.ports) * self.in_place,
        ]
        self._own = [*_RESERVED, *self.ports, *(f"{self.name}_{x}" for x in entries)]
        self._given: dict[object, str] = {x: name for name, x in self.ports.items()}
        self.reserve(["state"] * bool(self.state) + ([options.arena] if options.arena else []))

    def reserve(self, names: Iterable[str]) -> None:
        """Keeps names from the model's own tensors and functions. It comes before any is named."""
        self._own += names
        self.reserved = (*self._own, *(x.function for x in self.program.calls))
        self.names = Names(self.reserved)

    def render(self, template: str, **facts: object) -> str:
        """Fills in a template, which also sees the unit, its options, inputs and outputs."""
        own = {"unit": self, "name": self.name, "chip": self.chip, "in_place": self.in_place}
        own |= {"inputs": self.inputs, "outputs": self.outputs, "ports": self.ports}
        return render_in(__package__, template, read=self.read, **own | facts)

    def parameters(self, qualifier: str = "const ") -> list[str]:
        """Returns the parameters of `NAME_run`."""
        return [f"{qualifier * (x in self.inputs)}{self.name}_{x}_t *{x}" for x in self.ports]

    @property
    def ram_bytes(self) -> int:
        return self.arena.bytes + self.state_bytes

    def address(self, buffer: FlatArray) -> str:
        if buffer.role == "state":
            return next(f"state.{name}" for name, x in self.state.items() if x is buffer)
        return f"&arena.q{buffer.bits}[{self.arena.offsets[buffer] * 8 // buffer.bits}]"

    def read(self, bits: int, element: str) -> str:
        """Returns the C that reads an element of a table, which on an AVR is in flash."""
        self.helpers.add(f"read{bits}")
        return f"read{bits}(&{element})" if self.chip.may_be_avr else element

    def name_of(self, what: FlatArray | Variable, suffix: str = "") -> str:
        key = (what, suffix) if suffix else what
        if key not in self._given:
            is_table = isinstance(what, FlatArray) and what.role == "constant"
            # A table's name has a lower-case suffix, which keeps it apart from macros.
            wanted = re.sub(r"^(?=[\W\d_])", "v", what.name) if is_table else spelled(what.name)
            self._given[key] = self.names.fresh(wanted + suffix)
        return self._given[key]

    def check_function(self, name: str) -> None:
        """Refuses a user's function whose name the generated C already uses."""
        check_name(name)
        is_helper = _HELPERS.fullmatch(name) and re.search(r"(8|16|32|64)(_centred)?$", name)
        if name in (*self._own, *_MACROS) or is_helper:
            raise ValueError(f"{name!r} cannot name a function: {self.name}.c uses it")

    def index_type(self, variable: Variable) -> str:
        """Returns a C type that holds a variable, and one past its greatest value too."""
        if self.chip.is_avr and variable.low >= 0 and variable.high < 255:
            return "uint8_t"
        return "int" if max(-variable.low, variable.high) < 2**15 - 1 else "int32_t"

    def count_type(self, kernel: DotHelper) -> str:
        return self.index_type(Variable("count", 0, self.kernels[kernel]))

    def signature(self, kernel: DotHelper, storage: str = "INLINE") -> str:
        weight = f"{'entry' if kernel.kind == 'sparse' else 'int'}{kernel.weight_bits}_t"
        arrays = f"const int{kernel.data_bits}_t *x", f"const {weight} *weights"
        parameters = ["int32_t sum", *arrays, f"{self.count_type(kernel)} count"]
        parameters += ["int8_t zero_point"] * kernel.has_zero_point
        return listed(f"{storage} int32_t {kernel.name}(", parameters, ") {")

    def table_bytes(self, table: FlatArray) -> int:
        return self.sparse[table].bytes(table.bits) if table in self.sparse else table.bytes

    @property
    def constant_bytes(self) -> int:
        return sum(map(self.table_bytes, self.tables))
