"""Finds how the layers of a program in index notation are connected."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Apply, Constant, Expression, Statement
from einsmith.mapper.fusion.dataflow import Dataflow, DerivedTensor, touched_by, window_in
from einsmith.mapper.layers import NetworkLayer
from einsmith.models.graph.views import AxisSource, InputView, broadcast_view


class _Dependence(Enum):
    """How a value depends on reductions. An online softmax is found so, however it is spelled."""

    NONE = auto()
    TOTAL = auto()  # It depends only on what one pass can reduce.
    SHIFTED = auto()  # It is a value with no such dependence, plus a total.
    SCALED = auto()  # It is such a value, times a total.
    OTHER = auto()


class ProgramWiring:
    def __init__(
        self, flow: Dataflow, workload: Workload, layers: Mapping[int, Sequence[NetworkLayer]]
    ) -> None:
        """`layers` are listed under the ids of their statements."""
        self._flow, self._workload, self._layers = flow, workload, layers
        self._values: dict[str, DerivedTensor] = {}
        self._dependences: dict[str, _Dependence] = {}

    def run(self) -> None:
        program = self._workload.program
        has_products = any(map(_multiplies, program.statements))
        for statement in program.statements:
            output, layers = statement.output, self._layers.get(id(statement), ())
            is_added = statement.accumulates and output.tensor in self._values
            rest, terms, dependence = [*statement.reads, *[output] * is_added], [], _Dependence.NONE
            if layers and (_multiplies(statement) or not has_products):
                terms = self._add_layers(layers, statement.accumulates and not is_added)
                counted = {x for layer in layers for x in layer.statement.factors}
                rest = [x for x in rest if x not in counted]
            else:
                dependence = self._dependence_of(statement)
            shape = self._workload.shape_of(output.tensor)
            reads = [(self._value(x), self._view(x, output, dependence)) for x in rest]
            reads += [(x, broadcast_view(shape, shape)) for x in terms]
            self._values[output.tensor] = self._flow.between(output.tensor, shape, reads)
            self._dependences[output.tensor] = dependence
        for name in program.outputs:
            self._flow.export(self._values[name])

    def _value(self, access: Access) -> DerivedTensor:
        if (name := access.tensor) not in self._values:
            self._values[name] = self._flow.given(name, self._workload.shape_of(name))
        return self._values[name]

    def _add_layers(self, layers: Sequence[NetworkLayer], is_stored: bool) -> list[DerivedTensor]:
        """Adds a statement's layers, and returns the value of each of its terms."""
        terms: list[DerivedTensor] = []
        last = layers[-1].statement.output
        pairs = {x.statement.output.tensor for x in layers} - {last.tensor}
        results: dict[str, DerivedTensor] = {}
        for layer in layers:
            *factors, output = accesses = (*layer.statement.factors, layer.statement.output)
            reads = [results[x.tensor] if x.tensor in pairs else self._value(x) for x in factors]
            views = [touched_by(x, layer.sizes) for x in accesses]
            for at, name in enumerate(x.tensor for x in accesses):
                if name not in pairs:
                    views[at] = views[at]._replace(shape=self._workload.shape_of(name))
            # Only the user's array is a bias. An earlier sum is a branch, which may be on chip.
            layer = replace(layer, bias=layer.bias and is_stored and not terms)
            name = layer.name if layers[1:] else output.tensor
            results[output.tensor] = self._flow.product(layer, name, reads, views)
            terms += [results[output.tensor]] * (output.tensor not in pairs)
        return terms

    def _view(self, access: Access, output: Access, dependence: _Dependence) -> InputView | None:
        if not (access.is_affine and output.is_affine):
            return None
        sources = {}
        for axis, subscript in enumerate(access.subscripts):
            if window := window_in(subscript, output.indices, self._workload.sizes):
                sources[window[0]] = AxisSource(axis, window[1])
        is_scaled = dependence is _Dependence.SCALED
        return InputView(
            self._workload.shape_of(access.tensor),
            tuple(sources.get(x.index or "") for x in output.subscripts),
            is_linear=is_scaled,
            is_deferred=is_scaled and self._dependence(access) is _Dependence.TOTAL,
        )

    def _dependence_of(self, statement: Statement) -> _Dependence:
        if not statement.terms:
            inner = self._dependence(statement.epilogue)
        elif statement.is_product and len(statement.reads) == 1:
            inner = self._dependence(statement.reads[0])
        else:
            is_plain = all(self._dependence(x) is _Dependence.NONE for x in statement.reads)
            inner = _Dependence.NONE if is_plain else _Dependence.OTHER
        if statement.accumulates:
            return _Dependence.OTHER
        if {x for read in statement.reads for x in read.indices} <= set(statement.output.indices):
            # What is stored of a shifted value needs its total at once.
            return _Dependence.OTHER if inner is _Dependence.SHIFTED else inner
        is_repairable = inner is _Dependence.SCALED and statement.reduction == "sum"
        is_total = is_repairable or inner in (_Dependence.NONE, _Dependence.TOTAL)
        return _Dependence.TOTAL if is_total else _Dependence.OTHER

    def _dependence(self, node: Expression) -> _Dependence:
        if isinstance(node, Access):
            return self._dependences.get(node.tensor, _Dependence.NONE)
        if not isinstance(node, Apply):
            return _Dependence.NONE
        varying = [x for x in node.arguments if not isinstance(x, Constant)]
        found = set(map(self._dependence, varying)) or {_Dependence.NONE}
        if found in ({_Dependence.NONE}, {_Dependence.TOTAL}):
            return found.pop()
        if node.function == "exp" and found == {_Dependence.SHIFTED}:
            return _Dependence.SCALED
        sums = found - {_Dependence.NONE, _Dependence.TOTAL, _Dependence.SHIFTED}
        products = found - {_Dependence.NONE, _Dependence.TOTAL, _Dependence.SCALED}
        if node.function in ("*", "/") and not products:
            return _Dependence.SCALED
        is_multiple = node.function == "*" or (
            node.function == "/" and varying[0] is node.arguments[0]
        )
        is_linear = node.function in ("+", "-") or (is_multiple and len(varying) == 1)
        return _Dependence.SHIFTED if is_linear and not sums else _Dependence.OTHER


def _multiplies(statement: Statement) -> bool:
    """Tells whether it has a product. A sum of squares, as in a norm, is work between layers."""
    return any(len(set(term.factors)) > 1 for term in statement.terms)
