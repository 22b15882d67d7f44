"""Every loop that is offered for a region of a random program gives the program's values.

The evaluator runs each launch, so nothing is compiled.
"""

from dataclasses import replace

import numpy as np
import pytest
from cascades import PROGRAMS, inputs_of, workload_of
from general_programs import GeneralProgram

from einsmith.frontends.derivatives import differentiate
from einsmith.frontends.formula import make_formula
from einsmith.frontends.writing import FreshNames
from einsmith.ir import Access, Affine, Program
from einsmith.ir.evaluate import evaluate
from einsmith.ir.sizes import evaluated
from einsmith.ir.statements import REDUCTIONS
from einsmith.planning.cascades import regions, search
from einsmith.planning.loops import LoopBuilder
from einsmith.planning.plan import Deferred, Launch, Loop, When, children_of, in_order
from einsmith.planning.rewriting import map_accesses, map_leaves
from einsmith.planning.temporaries import Tensors
from einsmith.runtime.targets import this_cpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Walker:
    def __init__(self, tensors, arrays):
        self.tensors, self.arrays = tensors, {name: x.copy() for name, x in arrays.items()}

    def walk(self, node, turns):
        if isinstance(node, Launch):
            self.run(getattr(node.statement, "statements", [node.statement]), turns)
        elif isinstance(node, Deferred):
            self.run(node.statements, turns)
        elif isinstance(node, Loop):
            for turn in range(node.turns):
                self.walk(children_of(node)[turn == node.count], turns | {node.variable: turn})
        elif isinstance(node, When):
            holds = all(np.isfinite(self.arrays[name]).all() for name in node.finite)
            holds &= all(evaluated(x, turns) >= 0 for x in node.nonnegative)
            self.walk(node.body if holds else node.otherwise, turns)
        else:
            for child in children_of(node):
                self.walk(child, turns)

    def run(self, statements, turns):
        def placed(x):
            return Affine(x.terms, evaluated(x.offset, turns))

        def moved(leaf):
            if isinstance(leaf, Access):
                return replace(leaf, subscripts=tuple(map(placed, leaf.subscripts)))
            return (
                replace(leaf, subscript=placed(leaf.subscript))
                if hasattr(leaf, "subscript")
                else leaf
            )

        for statement in statements:
            statement = map_accesses(statement, moved)
            statement = replace(statement, epilogue=map_leaves(statement.epilogue, moved))
            output, sizes = statement.output, self.tensors.sizes
            shape, _, dtype = self.tensors.layouts[output.tensor]
            result = self.arrays.setdefault(output.tensor, np.full(shape, np.nan, dtype))
            if not statement.accumulates:
                box = [slice(x.offset, x.range(sizes)[1] + 1) for x in output.subscripts]
                result = result.copy()
                result[tuple(box)] = REDUCTIONS[statement.reduction]
            joining = replace(statement, output=replace(output, tensor="new"), accumulates=True)
            given = self.arrays | {"new": result}
            (self.arrays[output.tensor],) = evaluate(Program((joining,), ("new",)), sizes, given)


@pytest.fixture(autouse=True)
def tiny_tiles(monkeypatch):
    monkeypatch.setattr(regions, "_LEAST_BYTES", 0)
    monkeypatch.setattr(search, "_LEAST_POINTS", 8)
    monkeypatch.setattr(search, "_WHOLE_ROWS", {False: 2, True: 2})
    monkeypatch.setattr(search, "_TILES", {False: ((2, 3),), True: ((3, 2),)})


def check_loops(workload, arrays):
    """Returns how many loops there were."""
    program, count = workload.program, 0
    expected = evaluate(program, workload.sizes, arrays)
    tensors = Tensors(workload.sizes, workload.layouts({}))
    finder = search.CascadeSearch(tensors, this_cpu(2), None, None, True)
    for before, region, after in regions.regions_in(
        [*program.statements], workload.arguments, tensors
    ):
        for cascade in finder._loops(region):
            loops = LoopBuilder(Tensors(tensors.sizes, tensors.layouts), this_cpu(2))
            root = cascade.nodes(loops, lambda x: in_order(Launch(y, None) for y in x))
            walker, count = Walker(loops.tensors, arrays), count + 1
            walker.run(before, {})
            walker.walk(root, {})
            walker.run(after, {})
            for name, wanted in zip(program.outputs, expected, strict=True):
                np.testing.assert_allclose(
                    walker.arrays[name], wanted, 1e-8, 1e-8, err_msg=workload.text
                )
    return count


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.slow)]
)
def test_random_programs(seeds):
    cases = (GeneralProgram(np.random.default_rng(seed)) for seed in seeds)
    workloads = (
        (make_formula(x.text, x.sizes, x.shapes).workload(x.dtype), x.arrays) for x in cases
    )
    assert sum(check_loops(*x) for x in workloads) > len(seeds) / 10


@pytest.mark.parametrize("is_gradient", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_kinds_of_attention(name, is_gradient):
    text, outputs, sizes = PROGRAMS[name][0], None, {"h": 1, "g": 2, "i": 5, "j": 7, "d": 2, "c": 2}
    if is_gradient:
        program = make_formula(text, {}).checked(np.dtype(float))
        text, _, gradients, *_ = differentiate(program, program.outputs, "k", FreshNames([text]))
        outputs = list(gradients.values())
    workload = workload_of(text, sizes=sizes, outputs=outputs)
    arrays = inputs_of(workload, float)
    assert check_loops(workload, arrays)
    for special, tensor in (np.inf, "v"), (np.nan, "k"), (-np.inf, "k"):
        if tensor in arrays and not is_gradient:
            (changed := arrays[tensor].copy()).flat[-1] = special
            check_loops(workload, arrays | {tensor: changed})
