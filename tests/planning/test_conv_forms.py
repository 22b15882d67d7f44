"""Every form that a CPU may give a convolution, whatever its cost; and joined launches."""

import itertools
import math

import numpy as np
import pytest
from exports import Export
from layers import channels_last, check_all_passes, random_layer
from support import seeds, small_integers, with_random_strides

import einsmith as es
from einsmith.frontends.convolution import Pass, convolution_of
from einsmith.frontends.formula import make_formula
from einsmith.ir import Access, Affine, Statement, Term
from einsmith.planning import convolutions, taps
from einsmith.planning import padding as slabs
from einsmith.planning.absence import Absence
from einsmith.planning.borders import borders_of, cut_at
from einsmith.planning.costs import multiplications_in
from einsmith.planning.independence import independent_runs
from einsmith.planning.lowering import lower
from einsmith.planning.planner import best_lowering, make_plan
from einsmith.planning.rewriting import Indices
from einsmith.planning.target import ALWAYS_KERNELS, DEFAULT, NumpyTarget
from einsmith.runtime import plan_cache
from einsmith.runtime.targets import this_cpu

FLOAT32 = np.dtype("float32")


def some_of(rng, windows):
    return [x for x in windows if rng.random() < 0.7] or windows[:1]


def cut_each(own, statements, count=None):
    return own._cut(statements, [borders_of(x, own.sizes, own.layouts)[:count] for x in statements])


def cut(rng, own, statement):
    return cut_each(own, [statement], rng.choice([1, 2, 3, 3]))


def cut_along_the_sum(rng, own, statement):
    return own._cut_along_the_sum(statement)


def moved(rng, own, statement):
    movable = [
        x
        for x in taps.own_windows(statement)
        if taps.can_move(statement, x, own.sizes, own.layouts)
    ]
    windows = some_of(rng, [x for x in movable if x.factor == movable[0].factor])
    return windows and taps.with_taps_moved(statement, windows, own.sizes, own.layouts)


def multiplied_first(rng, own, statement):
    possible = list(filter(taps.can_multiply_first, taps.own_windows(statement)))
    factor = possible and rng.choice([x.factor for x in possible])
    windows, room = (
        some_of(rng, [x for x in possible if x.factor == factor]),
        4 << rng.integers(8, 18),
    )
    steps = windows and taps.multiplied_first(
        statement, windows, own.sizes, own.layouts, room, 12, own._declare
    )
    return (rng.random() < 0.5 and cut_each(own, steps)) or steps


def check_in_some_layout(rng, dtype):
    arrange = [np.copy, channels_last, lambda v: with_random_strides(rng, v)][rng.integers(3)]
    layer, is_spoilt = random_layer(rng, 60_000), "float" in dtype and rng.random() < 0.5
    check_all_passes(
        rng, *layer, dtype, lambda v: arrange(v) if v.ndim > 1 else v, is_spoilt=is_spoilt
    )


@pytest.fixture
def insist_on(monkeypatch, library_kernels):
    """Gives every statement that form, where it has one. Returns a list of those that had."""
    taken = []

    def insist(form, rng):
        def best(own, statement):
            own._most_pieces = 60
            pieces = form(rng, own, statement)
            taken.extend(pieces[:1])
            return pieces or [statement]

        monkeypatch.setattr(convolutions.RewriteSearch, "best", best)
        monkeypatch.setattr(convolutions, "_MOST_PASSES", -1)
        monkeypatch.setattr(taps, "_LEAST_ROWS", 8)
        plan_cache.clear()
        return taken

    yield insist
    plan_cache.clear()


@pytest.mark.parametrize("form", [cut, cut_along_the_sum, moved, multiplied_first])
@seeds(1, 16)
def test_a_form_gives_the_same_result(form, seed, insist_on):
    rng = np.random.default_rng(seed)
    taken = insist_on(form, rng)
    dtype = ["float32", "float64", "complex64", "float16"][seed % 4]
    while len(taken) < 15:
        check_in_some_layout(rng, dtype)


@pytest.fixture
def padded_inputs(monkeypatch, library_kernels):
    """Pads an input once wherever that can be done. Returns a list of the plans that do."""
    taken = []

    def is_padded(lowered):
        return any("'padded" in name for name in lowered.layouts)

    def rewritten(*arguments, own=convolutions.rewritten):
        lowered = own(*arguments)
        taken.extend([lowered] * is_padded(lowered))
        return lowered

    monkeypatch.setattr(convolutions, "cycles_of", lambda lowered, _: 2 - is_padded(lowered))
    monkeypatch.setattr(convolutions, "rewritten", rewritten)
    plan_cache.clear()
    yield taken
    plan_cache.clear()


@seeds(1, 16)
def test_an_input_padded_once_gives_the_same_result(seed, padded_inputs):
    rng = np.random.default_rng(seed)
    dtype = ["float32", "float64", "complex64", "float16"][seed % 4]
    for number in range(150):
        if number < 30 or not padded_inputs:
            check_in_some_layout(rng, dtype)
    assert padded_inputs


def test_an_input_padded_once_may_be_absent(padded_inputs):
    text, sizes = "x[c,2*p+r] += sum(y[m,p] * w[m,c,r])", {"m": 2, "c": 5, "r": 5, "p": 30}
    kernel = es.compile(text, sizes, dtype="float32")
    x = kernel(x=np.ones((5, 63), "f"), y=None, w=np.full((2, 5, 5), np.nan, "f"))
    assert (x == 1).all()
    assert padded_inputs


@pytest.mark.usefixtures("padded_inputs")
def test_a_padded_input_may_be_boolean(insist_on, monkeypatch):
    rng = np.random.default_rng(0)
    insist_on(lambda *_: [], rng)
    monkeypatch.setattr(slabs, "_has_plain_windows", lambda _: False)  # so that slabs are used
    text, sizes = "x[2*p+r,c] += sum(y[p,m] * w[r,m,c])", {"m": 64, "c": 64, "r": 5, "p": 30}
    y, w = rng.random((30, 64)) < 0.5, small_integers(rng, (5, 64, 64), FLOAT32)
    expected = np.zeros((63, 64), "f")
    for r in range(5):
        expected[r : r + 59 : 2] += y @ w[r]
    x = es.compile(text, sizes, dtype="float32")(x=np.zeros((63, 64), "f"), y=y, w=w)
    assert np.array_equal(x, expected)


@pytest.mark.parametrize("form", [cut, multiplied_first])
def test_a_form_keeps_its_epilogue_and_minds_an_absent_operand(form, insist_on):
    rng = np.random.default_rng(0)
    taken = insist_on(form, rng)
    x, w, e = (small_integers(rng, shape, FLOAT32) for shape in ((5, 30), (2, 5, 3), (2, 30)))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1)]), 3, axis=1)
    text = "y[m,p] = relu(sum(x[c,p+r-1] * w[m,c,r]) + e[m,p])"
    expected = np.maximum(np.einsum("cpr,mcr->mp", windows, w) + e, 0)
    kernel = es.compile(text, {"m": 2, "c": 5, "r": 3, "p": 30}, dtype="float32")
    assert np.array_equal(kernel(x=x, w=w, e=e), expected)
    assert np.array_equal(kernel(x=None, w=w * np.nan, e=e), np.maximum(e, 0))
    assert taken


@pytest.mark.parametrize("form", [cut, multiplied_first])
def test_a_form_still_skips_a_sum_of_three_with_an_absent_factor(form, insist_on, tmp_path):
    taken = insist_on(form, np.random.default_rng(0))
    text = "y[o,p] = sum(x[c,p+r-1] * w[m,c,r] * v[o,m,p])"
    sizes, shapes = {"o": 9, "m": 2, "c": 5, "r": 3, "p": 300}, {"x": (5, 300)}
    given = {"x": None, "w": np.ones((2, 5, 3), "f"), "v": np.full((9, 2, 300), np.nan, "f")}
    assert not es.compile(text, sizes, dtype="float32", shapes=shapes)(**given).any()
    assert taken
    if form is cut:  # a build takes seconds
        export = Export(tmp_path, make_formula(text, sizes, shapes), "float32")
        assert not export.call(export.library().f, given, sizes, {"y": (9, 300)})[0].any()


def test_an_intermediate_of_two_products_outlasts_a_factor_of_one():
    def is_absent_without_b(second):
        text = f"t[i] = sum(a[i,j] * b[j])\nt[i] += sum({second})\ny[k] = t[k+1] * t[k+2]"
        workload = make_formula(text, dict.fromkeys("ijk", 4)).workload(FLOAT32)
        plan = make_plan(workload, {}, NumpyTarget(), ALWAYS_KERNELS)
        absence = Absence(plan.root, workload)
        return absence.skips.get(plan.steps[0]) in absence.holding(["b"])

    assert is_absent_without_b("a[j,i] * b[j]")
    assert not is_absent_without_b("a[j,i] * c[j]")


def test_a_form_takes_no_name_from_a_tensor_called_taps(insist_on):
    taken = insist_on(multiplied_first, np.random.default_rng(0))
    text = "taps[o,p] += sum(x[c,p+r-1] * w[m,c,r] * v[o,m,p])\n" * 6
    formula = make_formula(text, {"o": 9, "m": 2, "c": 5, "r": 3, "p": 30})
    before = lower(formula.workload(FLOAT32), {})
    assert (
        convolutions.with_best_rewrites(before, this_cpu(2)).layouts.items()
        > before.layouts.items()
    )
    assert taken


def test_pieces_multiply_no_padding():
    convolution = convolution_of((1, 1, 5, 9), (1, 1, 3, 3), (2, 1), (1, 2), (1, 2), 1, False)
    _, (statement,), layouts, sizes = lower(convolution.workload(Pass.FORWARD, FLOAT32), {})
    sizes = Indices(sizes)
    pieces = cut_at(statement, borders_of(statement, sizes, layouts), sizes, layouts)
    assert not any(x.bounded for piece in pieces for x in piece.factors)
    assert multiplications_in(pieces, sizes) == (2 + 3 + 2) * (2 + 2 + 5 * 3 + 2 + 2)
    assert list(independent_runs(pieces, sizes)) == [range(9)]


def test_windows_that_do_not_overlap_are_one_product_and_a_margin_of_zeros():
    convolution = convolution_of((1, 4, 9, 7), (5, 4, 2, 2), 2, 0, 1, 1, False)
    _, (product, *margins), _, sizes = lower(convolution.workload(Pass.INPUT_GRAD, FLOAT32), {})
    assert not any(x.bounded for x in product.factors)
    assert multiplications_in([product], sizes) == 5 * 4 * 8 * 6
    assert [math.prod(sizes[i] for i in x.output.indices) for x in margins] == [4 * 7, 4 * 8]


@pytest.mark.slow
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_a_scatter_reaches_both_ends_of_every_residue(stride):
    rng = np.random.default_rng(stride)
    for dilation, width, shift in itertools.product((1, 2, 5, -3), (1, 2, 3, 5), (-7, -1, 0, 6)):
        y, w, b = (small_integers(rng, x, FLOAT32) for x in ((4, 2), (width, 2), (17,)))
        expected = b.copy()
        for p, r in np.ndindex(4, width):
            if 0 <= (at := stride * p + dilation * r + shift) < 17:
                expected[at] += y[p] @ w[r]
        text = f"x[i] = b[i]\nx[{stride}*p{dilation:+}*r{shift:+}] += sum(y[p,m] * w[r,m])"
        kernel = es.compile(text, {"i": 17, "p": 4, "r": width, "m": 2}, dtype="float32")
        assert np.array_equal(kernel(y=y, w=w, b=b), expected), text


@pytest.mark.parametrize(
    ("stride", "rows", "complaint"),
    [
        (2100, 4300, None),
        (5000, 5100, "5,000 passes; the limit is 4,096"),
        (40_000, 10, "passes to fill its gaps; the limit is 32,768"),
    ],
)
def test_a_scatter_has_a_limit_on_its_passes(stride, rows, complaint):
    text = f"x[i] = 0\nx[{stride}*p+{stride + 1}*r] += sum(y[p,m] * w[r,m])"
    sizes = {"i": stride * rows, "p": stride + 100, "r": stride, "m": 2}
    workload = make_formula(text, sizes).workload(FLOAT32)
    if complaint:
        with pytest.raises(ValueError, match=complaint):
            lower(workload, {})
    else:
        assert len(lower(workload, {}).statements) > 4096


@pytest.mark.parametrize(
    ("x", "w", "padding", "which", "is_changed"),
    [
        ((1, 256, 56, 56), (256, 256, 3, 3), 1, Pass.FORWARD, False),
        ((1, 500, 200, 200), (2, 500, 5, 5), 0, Pass.FORWARD, True),
        ((16, 3, 100, 100), (4, 3, 7, 7), 3, Pass.FILTER_GRAD, True),
        ((64, 128, 3, 3), (128, 128, 5, 5), 2, Pass.FORWARD, True),
    ],
)
def test_only_a_thin_or_much_padded_layer_changes_its_form(x, w, padding, which, is_changed):
    workload = convolution_of(x, w, 1, padding, 1, 1, False).workload(which, FLOAT32)
    chosen = best_lowering(workload, {}, this_cpu(2), DEFAULT)
    assert (chosen.statements != lower(workload, {}).statements) == is_changed
    assert all(y.bytes <= 6 << 20 for name, y in chosen.layouts.items() if "'" in name)


@seeds(1, 20)
def test_statements_in_one_run_share_no_element(seed):
    rng, sizes = np.random.default_rng(seed), {"i": 2, "j": 3, "k": 5}

    def subscript():
        terms = tuple((x, int(rng.choice([-2, 1, 2, 3, 6]))) for x in sizes if rng.random() < 0.4)
        return Affine(terms, int(rng.integers(12)))

    def elements(access):
        points = [dict(zip(sizes, x, strict=True)) for x in np.ndindex(*sizes.values())]
        return {
            tuple(x.offset + sum(step * at[i] for i, step in x.terms) for x in access.subscripts)
            for at in points
        }

    def statement():
        output, read = (
            Access(x, (subscript(), subscript()), FLOAT32) for x in rng.choice([*"yyyz"], 2)
        )
        return Statement(output, (Term((read if rng.random() < 0.1 else output,)),))

    statements = [statement() for _ in range(300)]
    runs = list(independent_runs(statements, sizes))
    assert [at for run in runs for at in run] == list(range(300))
    assert max(map(len, runs)) > 2
    for run in runs:
        for one, other in itertools.permutations([statements[at] for at in run], 2):
            touched = [x for x in (other.output, *other.reads) if x.tensor == one.output.tensor]
            assert all(elements(one.output).isdisjoint(elements(x)) for x in touched)


def test_the_residues_of_a_long_stride_are_not_listed():
    sizes = {"i": 2, "j": 10**12}
    output = Access("y", (Affine((("i", 10**12), ("j", 1))),), FLOAT32)
    statements = [Statement(output, (Term((output,)),))] * 2
    assert list(independent_runs(statements, sizes)) == [range(1), range(1, 2)]


def test_a_cut_layer_multiplies_a_nan_in_the_weights_by_the_padding_too(insist_on):
    insist_on(cut, np.random.default_rng(0))
    y = es.conv(np.ones((1, 1, 4), "f"), np.array([[[math.nan, 1, 1]]], "f"), padding=1)
    assert np.isnan(y).all()


@pytest.mark.parametrize("first", [1, math.inf])
def test_a_cut_layer_minds_whether_its_constant_weights_are_finite(first, insist_on):
    insist_on(cut, np.random.default_rng(0))
    text, w = "y[p] = sum(x[p+r-1] * w[r])", np.array([first, 1, 1], "f")
    kernel = es.compile(text, {"p": 3, "r": 3}, dtype="float32", constants={"w": w})
    expected = [2, 3, 2] if first == 1 else [math.nan, math.inf, math.inf]
    assert np.array_equal(kernel(x=np.ones(3, "f")), expected, equal_nan=True)


def test_an_explanation_of_many_pieces_shows_the_slowest(insist_on):
    insist_on(lambda _, own, statement: cut_each(own, [statement]), None)
    text = "y[m,p,q] = sum(x[c,p+r-6,q+s-6] * w[m,c,r,s])"
    explanation = es.compile(text, dict.fromkeys("mcpq", 20) | {"r": 7, "s": 7}).explain()
    assert len(explanation.data["steps"]) == 49
    assert explanation.count("\nStep ") == 16
    assert "Step 49: y[m,p'of14+6,q'of14+6]" in explanation
    assert "33 quicker steps" in explanation
