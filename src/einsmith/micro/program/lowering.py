"""Turns a graph into a loop program over real numbers, with its operators fused."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from einsmith.micro.program import formulas
from einsmith.micro.program.evaluate import table_of
from einsmith.micro.program.formulas import ElementFormula, flat, indices_for, stored_in
from einsmith.micro.program.fusion import TensorUses
from einsmith.micro.program.steps import (
    ArrayStore,
    Assign,
    Conditional,
    ExternalCall,
    LoopProgram,
    LoopStep,
    Repeat,
)
from einsmith.micro.program.values import (
    ArrayLoad,
    FlatArray,
    Immediate,
    Linear,
    MaxReduction,
    ScalarExpr,
    ScalarOp,
    Variable,
    signed_range,
)
from einsmith.models.graph import Branch, Graph, GraphLoop, GraphSum, Node, Tensor, integer, walk
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import Operator, error_in

MAX_NODE_RUNS = 1_000_000
MAX_OPERATIONS = 2_000_000_000


def work_of(node: Node) -> int:
    """Counts a node's multiply-adds, or the elements that it takes in or writes."""
    what, results = node.operator, sum(x.size for x in node.outputs)
    match what:
        case op.Contraction():
            return what.multiply_adds
        case op.MaxPool():
            return results * math.prod(what.window)
        case integer.Int8Convolution():
            return results * int(what.weights[0].size)
        case integer.Pool():
            return results * what.y.taps * what.x.taps
        case integer.MatrixProduct():
            return results * node.inputs[0].shape[-2 if what.are_transposed[0] else -1]
        case integer.Lstm():
            return results * 4 * (what.from_input.channels + what.from_hidden.channels)
    return results


def check_work(graph: Graph) -> None:
    runs = operations = 0
    for node, repeats in walk(graph):
        what = node.operator
        rounds = len(what.rounds) if isinstance(what, GraphLoop | GraphSum) else 1
        runs, operations = runs + repeats * rounds, operations + repeats * work_of(node)
        if runs > MAX_NODE_RUNS or operations > MAX_OPERATIONS:
            limits = f"{MAX_NODE_RUNS:,} operators or {MAX_OPERATIONS:,} operations"
            raise error_in(node.place, f"one inference runs over {limits}, which is the limit")


def lower(graph: Graph) -> LoopProgram:
    check_work(graph)
    inputs = [FlatArray("input", x.size, "input", shape=x.shape) for x in graph.inputs]
    outputs = [
        FlatArray("output", x.size, "output", is_whole=x.is_integer, shape=x.shape)
        for x in graph.outputs
    ]
    state = [FlatArray(x.name, x.size, "state", initial) for x, _, initial in graph.state]
    program = LoopProgram(inputs, outputs, state)
    lowering = _GraphLowering(program.steps)
    given = (*graph.inputs, *(x.before for x in graph.state))
    for tensor, buffer in zip(given, program.given, strict=True):
        lowering.reals[tensor] = stored_in(buffer, tensor.shape)
    lowering.body(graph)
    for tensor, buffer in zip(graph.outputs, outputs, strict=True):
        lowering.store(buffer, lowering.formula(tensor))
    lowering.advance([*zip(state, (lowering.formula(x.after) for x in graph.state), strict=True)])
    return program


class _GraphLowering:
    def __init__(self, steps: list[LoopStep]) -> None:
        self.steps, self.place = steps, ""
        self.reals: dict[Tensor, ElementFormula] = {}
        self.ints: dict[Tensor, Linear] = {}
        self.owned: dict[Tensor, FlatArray] = {}  # These tensors are the whole of their own buffer.

    @contextmanager
    def collecting(self, steps: list[LoopStep]) -> Iterator[None]:
        outer, self.steps = self.steps, steps
        yield
        self.steps = outer

    def whole(self, tensor: Tensor) -> Linear:
        return self.ints[tensor] if tensor.values is None else Linear({}, int(tensor.values))

    def formula(self, tensor: Tensor) -> ElementFormula:
        if tensor.is_integer:
            return ElementFormula((), lambda at: self.whole(tensor))
        if tensor not in self.reals:
            if tensor.values is None:
                raise ValueError(f"the model has no values for {tensor.name}")
            self.reals[tensor] = self.constant(tensor.name, np.asarray(tensor.values, float))
        return self.reals[tensor]

    def constant(self, name: str, values: np.ndarray) -> ElementFormula:
        if not np.isfinite(values).all():
            raise error_in(self.place, f"the constant {name} is not finite")
        if values.min() == values.max():
            return formulas.number(values.item(0), values.shape)
        return stored_in(FlatArray(name, values.size, "constant", values.ravel()), values.shape)

    def store(self, buffer: FlatArray, source: ElementFormula, terms: int = 0) -> None:
        over, at = indices_for(source.shape)
        address = flat(source.shape, at)
        self.steps.append(ArrayStore(buffer, over, address, source.at(at), terms, self.place))

    def copy(self, name: str, source: ElementFormula, kin: FlatArray | None = None) -> FlatArray:
        buffer = FlatArray(name, math.prod(source.shape), kin=kin)
        self.store(buffer, source)
        return buffer

    def own(self, tensor: Tensor, buffer: FlatArray) -> None:
        self.owned[tensor], self.reals[tensor] = buffer, stored_in(buffer, tensor.shape)

    def reshaped(self, name: str, source: ElementFormula, shape: tuple[int, ...]) -> ElementFormula:
        return (
            formulas.reshaped(source, shape)
            or self.folded(name, source, shape)
            or stored_in(self.copy(name, source), shape)
        )

    def folded(
        self, name: str, source: ElementFormula, shape: tuple[int, ...]
    ) -> ElementFormula | None:
        """Folds a formula into a constant, if its values are known before the program runs."""
        over, at = indices_for(source.shape)
        element = source.at(at)
        if element.is_constant and set(element.variables) <= set(over):
            return self.constant(name, table_of(element, over).reshape(shape))
        return None

    def assign(self, name: str, value: ScalarExpr, checked: Linear | None = None) -> Variable:
        if value.magnitude >= 2**31:
            raise error_in(self.place, f"the int {name} may need over 32 bits")
        variable = Variable(name, *value.bounds)
        self.steps.append(Assign(variable, value, self.place, checked))
        return variable

    def starts(self, starts: Sequence[Tensor], within: Tensor, block: Tensor) -> list[Linear]:
        """Returns a block's starts, clamping any that might lie outside the tensor."""
        safe = []
        for tensor, extent, length in zip(starts, within.shape, block.shape, strict=True):
            start = self.whole(tensor)
            if start.bounds[0] < 0 or start.bounds[1] > extent - length:
                raised = ScalarOp("max", (start, Immediate(0)))
                clamped = ScalarOp("min", (raised, Immediate(extent - length)))
                start = Linear.of(self.assign(f"{within.name}_at", clamped, start))
            safe.append(start)
        return safe

    def body(self, graph: Graph) -> None:
        uses = TensorUses(graph)
        for node in uses.nodes:
            self.place = node.place
            match node.operator:
                case GraphLoop() as loop:
                    self.loop(node, loop)
                case GraphSum() as summation:
                    self.sum(node, summation)
                case Branch() as branch:
                    self.branch(node, branch)
                case op.UserCall(function):
                    self.call(node, function)
                case op.Update():
                    self.update(node, uses)
                case _ if node.output.is_integer:
                    self.ints[node.output] = self.integer(node)
                case _:
                    self.define(node.output, self.operator(node), node.output in uses.fused)

    def define(self, tensor: Tensor, source: ElementFormula, is_fused: bool) -> None:
        source.name = tensor.name
        if source.is_in_memory:
            self.reals[tensor] = formulas.strided(source)
        elif kept := self.folded(tensor.name, source, tensor.shape) or (is_fused and source):
            self.reals[tensor] = kept
        else:
            self.own(tensor, self.copy(tensor.name, source))

    def operator(self, node: Node) -> ElementFormula:
        inputs, shape = [self.formula(x) for x in node.inputs], node.output.shape
        match node.operator:
            case op.Elementwise(function):
                return formulas.elementwise(function, inputs, shape)
            case op.Clip() as clip:
                return formulas.clipped(inputs[0], clip)
            case op.Reshape():
                return self.reshaped(node.inputs[0].name, inputs[0], shape)
            case op.Transpose(axes):
                return formulas.transposed(inputs[0], axes)
            case op.Reverse(axis):
                return formulas.mirrored(inputs[0], axis)
            case op.Slice():
                starts = self.starts(node.inputs[1:], node.inputs[0], node.output)
                return formulas.sliced(inputs[0], starts, shape)
            case op.MaxPool() as pool:
                return formulas.pooled(inputs[0], pool, shape)
            case op.Contraction() as product:
                named = zip(product.operands, node.inputs, inputs, strict=True)
                seen = [self.reshaped(y.name, z, product.shapes[x]) for x, y, z in named]
                return self.reshaped(node.name, formulas.contracted(product, seen), shape)
        return formulas.normalised(inputs[0])

    def integer(self, node: Node) -> Linear:
        value = self.integer_value(node.operator, node.inputs)
        if isinstance(value, Linear) and value.magnitude < 2**31:
            return value
        return Linear.of(self.assign(node.name, value))

    def integer_value(self, what: Operator, inputs: Sequence[Tensor]) -> ScalarExpr:
        match what:
            case op.ArgMax():
                over, at = indices_for(inputs[0].shape)
                score = self.formula(inputs[0]).at(at)
                return MaxReduction(over, score, locates=True) if over else Linear()
            case op.Relabel(labels):
                return formulas.relabelled(self.whole(inputs[0]), labels)
            case op.Elementwise("positive"):
                return self.sign(inputs[0])
        a, b = map(self.whole, inputs)
        if what != op.Elementwise("*"):
            return a + b if what == op.Elementwise("+") else a - b
        if a.terms and b.terms:
            return ScalarOp("*", (a, b))
        return a * b.offset if a.terms else b * a.offset

    def sign(self, tensor: Tensor) -> ScalarExpr:
        return ScalarOp("positive", (self.formula(tensor).at([Linear()] * len(tensor.shape)),))

    def update(self, node: Node, uses: TensorUses) -> None:
        base, block = node.inputs[:2]
        starts = self.starts(node.inputs[2:], base, block)
        buffer = self.owned.get(base)
        if not (buffer and uses.is_only_use(base)):
            buffer = self.copy(node.name, self.formula(base), buffer and buffer.head)
        over, at = indices_for(block.shape)
        address = flat(base.shape, [x + y for x, y in zip(starts, at, strict=True)])
        value = self.formula(block).at(at)
        self.steps.append(ArrayStore(buffer, over, address, value, place=node.place))
        self.own(node.output, buffer)

    def call(self, node: Node, function: str) -> None:
        tensor = node.output
        result = FlatArray(node.name, tensor.size, is_whole=tensor.is_integer)
        result.bounds = signed_range(16)
        arguments = tuple(self.copy(x.name, self.formula(x), result) for x in node.inputs)
        self.steps.append(ExternalCall(function, arguments, result, tensor.shape, node.place))
        if tensor.is_integer:
            self.ints[tensor] = Linear.of(self.assign(node.name, ArrayLoad(result, Linear())))
        else:
            self.reals[tensor] = stored_in(result, tensor.shape)

    def repeat(self, rounds: range, counter: Tensor) -> list[LoopStep]:
        variable = Variable(counter.name, rounds.start, rounds.stop - 1)
        self.ints[counter] = Linear.of(variable)
        self.steps.append(repeat := Repeat(variable, []))
        return repeat.steps

    def sum(self, node: Node, summation: GraphSum) -> None:
        total = self.copy(node.name, formulas.number(0, node.output.shape))
        with self.collecting(self.repeat(summation.rounds, summation.body.inputs[0])):
            self.body(summation.body)
            self.store(total, self.formula(summation.body.outputs[0]), len(summation.rounds))
        self.reals[node.output] = stored_in(total, node.output.shape)

    def loop(self, node: Node, loop: GraphLoop) -> None:
        counter, *state = loop.body.inputs
        for tensor, start in zip(state, node.inputs, strict=True):
            self.own(tensor, self.copy(tensor.name, self.formula(start)))
        buffers = [self.owned[x] for x in state]
        with self.collecting(self.repeat(loop.rounds, counter)):
            self.body(loop.body)
            results = list(zip(node.outputs, loop.body.outputs, strict=True))
            for output, given in results[len(state) :]:
                self.deliver(output, given)
            following = list(zip(buffers, loop.body.outputs, strict=False))
            self.advance([(x, self.formula(y)) for x, y in following if self.owned.get(y) is not x])
        for output, buffer in zip(node.outputs, buffers, strict=False):
            self.own(output, buffer)

    def advance(self, changes: list[tuple[FlatArray, ElementFormula]]) -> None:
        """Writes a loop's next state, in place unless something still reads the old value."""
        waiting, changing = [], {buffer for buffer, _ in changes}
        for buffer, source in changes:
            _, at = indices_for(source.shape)
            parts, written = source.at(at).parts(), flat(source.shape, at).key
            loads = [x for x in parts if isinstance(x, ArrayLoad) and x.buffer in changing]
            if any(x.buffer is not buffer or x.address.key != written for x in loads):
                source = stored_in(self.copy(f"next_{buffer.name}", source, buffer), source.shape)
            waiting.append((buffer, source))
        for buffer, source in waiting:
            self.store(buffer, source)

    def deliver(self, output: Tensor, given: Tensor) -> None:
        """Passes a body's result to its node's output, which both arms of a branch share."""
        if not output.is_integer:
            if output not in self.owned:
                self.own(output, FlatArray(output.name, output.size))
            self.store(self.owned[output], self.formula(given))
        elif output in self.ints:
            (variable,), value = self.ints[output].terms, self.whole(given)
            variable.low = min(variable.low, value.bounds[0])
            variable.high = max(variable.high, value.bounds[1])
            self.steps.append(Assign(variable, value, self.place))
        else:
            self.ints[output] = Linear({self.assign(output.name, self.whole(given)): 1})

    def branch(self, node: Node, branch: Branch) -> None:
        choice = Conditional(self.assign(f"{node.name}_test", self.sign(node.inputs[0])), [], [])
        self.steps.append(choice)
        for steps, body in ((choice.then, branch.then), (choice.otherwise, branch.otherwise)):
            with self.collecting(steps):
                self.body(body)
                for output, given in zip(node.outputs, body.outputs, strict=True):
                    self.deliver(output, given)
