"""Prints the function that runs an export's steps in order, with memory for what lies between."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from einsmith.export.code import Code, identifiers_in
from einsmith.export.interface import Interface
from einsmith.export.steps import Backend, Steps
from einsmith.ir import Fused, Statement
from einsmith.ir.sizes import largest
from einsmith.ir.statements import Guard
from einsmith.planning.guards import checked_afterwards, regions_of, tensors_of
from einsmith.runtime.programs.plans import Prepared, prepare_source
from einsmith.targets.cpu.source import exponent_bits


class Driver:
    def __init__(
        self,
        interface: Interface,
        prepared: Prepared,
        backend: Backend,
        for_sources: Backend | None = None,
    ) -> None:
        """`for_sources` runs what a guard falls back on, if there are guards. It is dynamic."""
        self._interface, self._for_sources = interface, for_sources
        self._code, self._names = Code(), interface.names()
        self._steps = Steps(interface, backend, self._code, self._names)
        self.launches = self._steps.launches
        for name, value in interface.derived.items():
            self._code.add(f"const int64_t {name} = {value};")
        self._program(prepared)

    @property
    def text(self) -> str:
        text, interface = str(self._code), self._interface
        used = set(identifiers_in(text))
        arguments = [*interface.arguments, "state"]
        return "".join(f"    (void){x};\n" for x in arguments if x not in used) + text

    def _buffers(self, prepared: Prepared) -> dict[str, str]:
        """Intermediates whose lives do not meet take turns in one buffer."""
        uses = list(map(tensors_of, prepared.statements))
        last_use = {tensor: at for at, tensors in enumerate(uses) for tensor in tensors}
        tenants: list[list[str]] = []
        placed = set(self._steps.pointers)
        for at, tensor in ((at, x) for at, tensors in enumerate(uses) for x in tensors):
            if tensor not in placed:
                placed.add(tensor)
                if not (free := [x for x in tenants if last_use[x[-1]] < at]):
                    tenants.append([])
                (free or tenants)[-1].append(tensor)
        buffers: dict[str, str] = {}
        for number, tensors in enumerate(tenants, 1):
            size = largest([prepared.layouts[x].bytes for x in tensors])
            name = self._names.fresh(f"buffer_{number}")
            self._code.add_list(f"void *{name} = es_take(", ["state", size], ");")
            buffers |= dict.fromkeys(tensors, name)
        return buffers

    def _program(self, prepared: Prepared) -> None:
        buffers, absence = self._buffers(prepared), prepared.absence()
        tests = [f"!{self._steps.pointers[name]}" for name in absence.optional]
        for number, (is_any, parts) in enumerate(absence.conditions, 1):
            tests.append(self._names.fresh(f"absent_{number}"))
            joint = " ||" if is_any else " &&"
            self._code.add_list(
                f"const bool {tests[-1]} = ", [tests[x] for x in sorted(parts)], ";", joint
            )
        for positions, guard in regions_of(prepared.statements):
            lacking = [{x: tests[n] for x, n in absence.reads[at].items()} for at in positions]
            statements = [prepared.statements[at] for at in positions]
            for statement in statements if guard else ():
                self._introduce(statement, buffers)  # The guard's blocks would hide them.
            with self._guarding(prepared, guard, lacking[0]) if guard else nullcontext():
                for at, statement, own in zip(positions, statements, lacking, strict=True):
                    self._code.add("")
                    self._code.comment(statement)
                    self._introduce(statement, buffers)
                    self._steps.note_absence(statement, own)
                    skip = absence.skips[at]
                    is_needed = "" if skip is None else f"!{tests[skip]}".removeprefix("!!")
                    with self._only_if(is_needed):
                        self._steps.add(statement, prepared.sizes, prepared.layouts)

    def _introduce(self, statement: Statement | Fused, buffers: dict[str, str]) -> None:
        for tensor in tensors_of(statement):
            if buffer := buffers.pop(tensor, None):
                self._steps.pointers[tensor] = self._names.of("tensor", tensor)
                self._code.add(f"void *{self._steps.pointers[tensor]} = {buffer};")

    def _only_if(self, test: str) -> AbstractContextManager[None]:
        return self._code.block(f"if ({test})") if test else nullcontext()

    @contextmanager
    def _guarding(
        self, prepared: Prepared, guard: Guard, lacking: dict[str, str]
    ) -> Iterator[None]:
        """Prints the test, before the rewrite or after it, and then the source's own steps."""
        code, layouts, source = self._code, prepared.layouts, guard.source[-1]
        result = checked_afterwards(guard, prepared.sizes, layouts)
        is_exact = self._names.fresh("is_exact")

        def is_finite(tensor: str) -> str:
            size, bits = layouts[tensor].bytes, exponent_bits(layouts[tensor].dtype)
            return f"es_is_finite(state, {self._steps.pointers[tensor]}, {size}, {bits:#x})"

        def add_test() -> None:
            proofs = list({lacking[x.tensor]: None for x in source.factors if x.tensor in lacking})
            proofs += [is_finite(result)] if result else []
            each = " && ".join(map(is_finite, sorted(guard.tensors)))
            proofs.append(f"({each})" if len(guard.tensors) > 1 else each)
            code.add("")
            code.add_list(f"const bool {is_exact} = ", proofs, ";", " ||")

        if not result:
            add_test()
        with self._only_if("" if result else is_exact):
            yield
        if result:
            add_test()
        assert self._for_sources
        self._steps.note_absence(source, lacking)
        plain = prepare_source(prepared, guard, has_fixed_sizes=False)
        pointers, backend = self._steps.pointers, self._steps.backend
        self._steps.pointers = {
            x: self._steps.to_read(x) for x in (*plain.workload.inputs, source.output.tensor)
        }
        self._steps.backend = self._for_sources
        with self._only_if(f"!{is_exact} || state->is_measuring"):
            self._program(plain)
        self._steps.pointers, self._steps.backend = pointers, backend
