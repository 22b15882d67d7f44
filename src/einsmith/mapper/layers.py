"""A network as `map` sees it: a list of layers that each multiply two tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from einsmith.frontends import presets
from einsmith.frontends.cases import Case
from einsmith.frontends.workload import Workload
from einsmith.ir import Affine, Sizes, Statement, Term
from einsmith.ir.dtypes import FLOAT32
from einsmith.mapper.redundancy import Band, cuts_into_bands
from einsmith.models.graph import Graph, Node
from einsmith.models.graph.redundancy import Mask
from einsmith.planning.order import AUTOMATIC
from einsmith.planning.pairwise import numbered, split_into_pairs
from einsmith.planning.rewriting import substituted


@dataclass(frozen=True, eq=False)
class NetworkLayer:
    name: str
    statement: Statement  # It has one term, of one or two factors.
    sizes: Sizes
    count: int = 1
    bias: bool = False
    weights: str | None = None  # It names the factor that is the operand w, where that is known.
    mask: Mask | None = None
    masked_indices: tuple[str, ...] = ()  # These are a query's index and a key's.
    macs: int | None = None  # In a band, the mask leaves this many.
    as_written: "NetworkLayer | None" = None  # It is set if the model multiplies copies.
    origin: Node | Statement | None = None  # This part of its list's `source` does the work.

    def cuts(self) -> list[list["NetworkLayer"]]:
        """Returns the ways to run it: whole, or if it has a mask, in bands of queries."""
        if not self.mask or not (cuts := list(cuts_into_bands(self.mask))):
            return [[self]]
        return [[self._part(band, is_only=not cut[1:]) for band in cut] for cut in cuts]

    def _part(self, band: Band, is_only: bool) -> "NetworkLayer":
        sizes = {**self.sizes, **dict(zip(self.masked_indices, band[1:3], strict=True))}
        name = self.name + f"[{band.first}:{band.first + band.queries}]" * (not is_only)
        macs = prod(sizes.values()) // (band.queries * band.keys) * band.pairs
        return replace(self, name=name, sizes=sizes, count=self.count * band.repeats, macs=macs)


@dataclass
class LayerList:
    name: str
    layers: list[NetworkLayer] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_list: bool = True  # A list is reported as one, even if it has a single layer.
    # This is the file with Timeloop's problem, which its other files may refer to.
    context: dict[str, Any] = field(default_factory=dict)
    source: Graph | Workload | None = None  # It says how the layers are connected.

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def add(self, whole: NetworkLayer) -> None:
        """Adds any statement, as a layer for each term and each pair of its factors."""
        statement, sizes = whole.statement, whole.sizes
        terms = [
            x for x in statement.terms if len(x.factors) > 1 or set(x.indices) - set(statement.kept)
        ]
        if terms and (len(terms) < len(statement.terms) or not statement.is_product):
            self.note("Element-wise work on the results, such as a bias or a relu, is not counted.")
        if not terms and statement.reads:
            self.note("Element-wise work counts as a multiply-add for each pair of its tensors.")
            terms = [Term(tuple(dict.fromkeys(statement.reads)))]
        steps: list[NetworkLayer] = []
        for number, term in enumerate(terms):
            pairs = [Statement(statement.output, (Term(term.factors),))]
            if len(term.factors) > 2:
                accesses = (*term.factors, statement.output)
                strides = {x.tensor: (1,) * len(x.subscripts) for x in accesses}
                declare = numbered("pair'", FLOAT32)  # The notation's own temporaries are t'.
                pairs = split_into_pairs(pairs[0], sizes, strides, AUTOMATIC, declare)
            for pair in pairs:
                bias = pair is pairs[-1] and (whole.bias or number > 0)
                steps.append(replace(whole, statement=pair, bias=bias))
        for number, step in enumerate(steps, 1):
            for index in (*step.statement.terms[0].indices, *step.statement.output.indices):
                if not sizes[index]:
                    raise ValueError(f"index {index!r} of {whole.name} has size 0: nothing to map")
            self.layers.append(replace(step, name=f"{step.name}.{number}") if steps[1:] else step)

    def add_problem(self, name: str, problem: presets.AnyProblem) -> None:
        sizes: Sizes
        if isinstance(problem, presets.Layer):
            plain = problem.convolution.workload(problem.which, FLOAT32)
            names, (product,) = problem.index_names, plain.program.statements
            renamed = substituted(product, {x: Affine.of(y) for x, y in names.items()})
            sizes = {names.get(x, x): n for x, n in plain.sizes.items()}
            self.add(NetworkLayer(name, renamed, sizes, bias=problem.has_bias))
            return
        workload = problem.workload(FLOAT32)
        statements, sizes = workload.program.statements, workload.sizes
        self.source = None if self.is_list else workload
        has_products = any(statement.terms for statement in statements)
        for statement in statements:
            output = statement.output
            label = f"{name}.{output.tensor}".lstrip(".") if statements[1:] else name
            is_irregular = not all(x.is_affine for x in (output, *statement.reads))
            if is_irregular or (statement.is_general and not has_products):
                raise ValueError(f"only sums with affine subscripts can be mapped: {statement}")
            if has_products and not statement.terms:
                self.skipped.append({"name": label, "operator": "element-wise", "reason": ""})
                continue
            # A scatter can only be written with +=, which then says nothing of stored values.
            adds = statement.accumulates and all(x.index for x in output.subscripts)
            # An earlier sum that this one is added to is where its outputs start.
            adds |= has_products and any(x.tensor not in workload.inputs for x in statement.extras)
            label = label or output.tensor
            self.add(NetworkLayer(label, statement, sizes, bias=adds, origin=statement))

    def add_cases(self, cases: Iterable[Case]) -> "LayerList":
        for name, problem in cases:
            self.add_problem(name, problem)
        return self
