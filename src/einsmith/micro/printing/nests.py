"""Prints one step's loop nest: its sums, its maxima, and the loops around them."""

from contextlib import ExitStack

from einsmith.micro.printing.expressions import CExpression, ExpressionPrinter, width
from einsmith.micro.printing.unit import DotHelper, spelled
from einsmith.micro.program.runs import ContiguousRun, GuardWindow, guards_of, run_of, window_of
from einsmith.micro.program.steps import ArrayStore
from einsmith.micro.program.values import (
    ArrayLoad,
    Dot,
    Immediate,
    Linear,
    MaxReduction,
    Reduction,
    ScalarExpr,
    ScalarOp,
    Variable,
    bits_for,
    points_in,
    position_in,
)


class NestPrinter(ExpressionPrinter):
    def store(self, step: ArrayStore) -> None:
        with ExitStack() as loops:
            for at, index in enumerate(step.over):
                self._hoist(step.value, set(step.over[at:]))
                loops.enter_context(self.loop(index))
            value = self.text(step.value).code
            target = self.element(step.buffer, step.address).code
            self.code.add_wrapped(f"{target} {'+=' if step.terms else '='} {value};")

    def _hoist(self, value: ScalarExpr, indices: set[Variable]) -> None:
        """Works out, ahead of their loops, the parts that do not depend on those indices."""

        def varies(part: ScalarExpr) -> bool:
            return not indices.isdisjoint(part.variables)

        for part in value.parts(lambda x: varies(x) and not isinstance(x, Reduction)):
            if not (varies(part) or isinstance(part, Immediate | Linear) or part in self.held):
                self.hold(part, self.text(part))

    def reduction(self, value: Reduction) -> CExpression:
        if isinstance(value, Dot):
            return self._sum(value)
        assert isinstance(value, MaxReduction)
        bits, least = width(value.body.bounds), self.text(Immediate(value.body.bounds[0]))
        best = self.declare("best", least, bits, is_const=False)
        place = None
        if value.locates:
            place = self.declare("best_at", CExpression("0"), width(value.bounds), is_const=False)
        with ExitStack() as loops:
            for index in value.over:
                loops.enter_context(self.loop(index))
            if tests := self._tests(list(value.guards)):
                self.code.add_wrapped(f"if ({tests}) continue;")
            candidate = self.text(value.body)
            if not candidate.code.isidentifier():
                candidate = self.declare("candidate", candidate, bits)
            with self.block(f"if ({candidate.code} > {best.code})"):
                self.code.add(f"{best.code} = {candidate.code};")
                if place:
                    self.code.add(f"{place.code} = {self.text(position_in(value.over)).code};")
        return place or best

    def _sum(self, dot: Dot) -> CExpression:
        run, bits = run_of(dot), max(32, bits_for(dot.bounds))
        weights = self.labels[dot.right.buffer] if isinstance(dot.right, ArrayLoad) else ""
        name = weights.replace("_weights", "_sum") if "_weights" in weights else "sum"
        if run and run.over == dot.over and not guards_of(dot, None):
            name = self.names.fresh(spelled(name))
            self._call_kernel(f"const int32_t {name}", self.text(dot.start), dot, run)
            return CExpression(name, bits=32)
        total = self.declare(name, self.text(dot.start), bits, is_const=False)
        with ExitStack() as blocks:
            if tests := self._tests(guards_of(dot, None)):
                blocks.enter_context(self.block(f"if (!({tests}))"))
            for index in dot.over[: len(dot.over) - len(run.over)] if run else dot.over:
                window = window_of(dot, index)
                ends = [self.text(x).code for x in self._ends(index, window)] if window else []
                blocks.enter_context(self.loop(index, *ends))
                if not window and (tests := self._tests(guards_of(dot, index))):
                    self.code.add_wrapped(f"if ({tests}) continue;")
            if run:
                self._call_kernel(total.code, total, dot, run)
            else:
                self._add_product(dot, total)
        return total

    def _add_product(self, dot: Dot, total: CExpression) -> None:
        sides = sorted((dot.left, dot.right), key=lambda x: -bits_for(x.bounds))
        if isinstance(dot.right, Immediate) and dot.right.value == 1:
            line = f"+= {self.text(dot.left).code}"
        elif self.unit.chip.is_avr and total.bits == 32 and width(sides[0].bounds) == 16:
            helper = "mac" + "x".join(str(bits_for(x.bounds)) for x in sides)
            line = f"= {self.call(helper, total, *map(self.text, sides)).code}"
        else:
            bits = width(ScalarOp("*", (dot.left, dot.right)).bounds)
            line = f"+= {self.product(self.narrow(dot.left), dot.right, bits).code}"
        self.code.add_wrapped(f"{total.code} {line};")

    def _tests(self, guards: list[tuple[Linear, int]]) -> str:
        """Prints the condition that some subscript falls in the padding."""
        tests = []
        for subscript, extent in guards:
            (low, high), code = subscript.bounds, self.text(subscript).code
            tests += [f"{code} < 0"] * (low < 0) + [f"{code} >= {extent}"] * (high >= extent)
        return " || ".join(tests)

    def _ends(self, index: Variable, window: GuardWindow) -> list[Linear]:
        """Returns the first tap that is clear of the padding, and one past the last."""
        ends = []
        for label, function, limit, edge in (
            ("first", "max", 0, -window.shift),
            ("end", "min", index.count, -window.shift + window.extent),
        ):
            value = ScalarOp(function, (edge, Immediate(limit)))
            end = Variable(f"{index.name}_{label}", *value.bounds)
            if end.count > 1:
                self.labels[end] = name = self.names.fresh(end.name)
                declared = f"const {self.unit.index_type(end)} {name}"
                self.code.add(f"{declared} = {self.text(value).code};")
            ends.append(Linear.of(end))
        return ends

    def _call_kernel(self, target: str, total: CExpression, dot: Dot, run: ContiguousRun) -> None:
        table, length = run.weights.buffer, points_in(run.over)
        kind = "sparse" if table in self.unit.sparse else "dot"
        kernel = DotHelper(kind, run.data.buffer.bits, table.bits, bool(run.zero_point))
        most = self.unit.sparse[table].longest if kind == "sparse" else length
        self.unit.kernels[kernel] = max(self.unit.kernels.get(kernel, 0), most)
        first, count = Linear(), Linear({}, length)
        if window := window_of(dot, run.over[0]):
            first, end = (x * points_in(run.over[1:]) for x in self._ends(run.over[0], window))
            count = end - first
        weights, data = (x.address.without(*run.over) + first for x in (run.weights, run.data))
        arguments = [self.pointer(table, weights), self.text(count).code]
        if kind == "sparse":
            steps = {x: step // length for x, step in weights.terms.items()}
            row = Linear(steps, weights.offset // length)
            starts = self.unit.name_of(table, "_starts")
            start, stop = (
                self.declare(name, self.constant(f"{starts}[{self.text(at).code}]", 16), 16).code
                for name, at in (("start", row), ("stop", row + 1))
            )
            arguments = [f"&{self.labels[table]}[{start}]", f"{stop} - {start}"]
        arguments = [total.code, self.pointer(run.data.buffer, data), *arguments]
        arguments += [str(run.zero_point)] * kernel.has_zero_point
        self.code.add_list(f"{target} = {kernel.name}(", arguments, ");")
