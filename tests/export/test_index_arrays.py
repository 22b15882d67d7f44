"""Exports of programs with reductions, conditions, gathers and periodic subscripts."""

import numpy as np
import pytest
from exports import Export, run
from general_programs import GeneralProgram
from support import seeds

from einsmith.frontends.formula import make_formula

TEXT = "y[2*index[e+1]+c] += max(x[(e+j) % n] * (j != c))"
SIZES = {"e": 3, "c": 2, "j": 2, "n": 4}


@pytest.mark.parametrize("dynamic", [False, True])
@seeds(0, 20)
def test_random_programs(seed, dynamic, tmp_path):
    rng, dtype = (
        np.random.default_rng([seed, dynamic]),
        ["float32", "float64", "complex64"][seed % 3],
    )
    program = GeneralProgram(rng, dtype, largest=12, depth=2)
    export = Export(
        tmp_path, make_formula(program.text, program.sizes, program.shapes), dtype, dynamic
    )
    shapes = {"y": program.expected.shape}
    program.check(*export.call(export.library().f, program.inputs(), program.sizes, shapes))
    export.self_test()


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_nothing_is_written_if_an_index_is_out_of_range(dynamic, tmp_path):
    problem = make_formula(TEXT, SIZES, {"y": (6,), "index": (4,)})
    export = Export(tmp_path, problem, "float32", dynamic)
    given = {"y": np.zeros(6, "f"), "index": np.array([9, 2, 0, 2]), "x": np.float32([1, 2, 4, 8])}
    function = export.library().f
    assert export.call(function, given, SIZES, {})[0].tolist() == [4, 2, 0, 0, 10, 5]
    indices = [np.array([0, 2, bad, 2]) for bad in (3, -1, 2**63 - 1)]
    for index in [*indices, *([np.array([0, 0, 0])] if dynamic else [None])]:
        assert not export.call(function, given | {"index": index}, SIZES, {}, status=1)[0].any()
    if dynamic:
        assert not export.call(function, given, SIZES | {"n": 0}, {}, status=1)[0].any()


def test_a_fixed_export_needs_the_extent_of_what_it_gathers_from(tmp_path):
    problem = make_formula("y[e] = x[index[e]]", {"e": 3})
    with pytest.raises(ValueError, match="column 8: to export this, give the shape of x"):
        Export(tmp_path, problem)


EVERY_FUNCTION = """
    r[i] = abs(x[index[i]]) + 0.25
    a[i] = sqrt(r[i]) + log(r[i]) + sin(7 * r[i]) * cos(3 * r[i]) + r[i] ** r[(i+1) % n]
    b[i] = silu(r[i]) + tanh(r[i]) + gelu(r[i]) + sigmoid(r[i]) + relu(1 - r[i]) + r[i] ** -3
    y[i] = where(0.31 < r[i] <= 0.61 or i != 2 and i >= 1, a[i], b[i]) * conj(exp(x[index[i]]))
    y[i] += logsumexp(r[j] * i) + max(r[j] - r[i]) + min(r[j] * r[i])
"""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize(
    "compiler",
    ["gcc -O2 -Wno-psabi", "clang -O2 -march=native", "aarch64-linux-gnu-gcc -O2 -static"],
)
def test_every_function_with_other_vectors_and_compilers(compiler, dtype, tmp_path):
    export = Export(tmp_path, make_formula(EVERY_FUNCTION, {"i": 37, "j": 37}, {"x": (50,)}), dtype)
    export.self_test(compiler.split(), ["qemu-aarch64"] * ("aarch64" in compiler))


@pytest.mark.slow
def test_fortran_passes_an_index_array(tmp_path):
    Export(tmp_path, make_formula("y[e] = x[index[e]]", {"e": 2}, {"x": (3,)}))
    lines = [
        "use f_mod",
        "real(8) :: y(2)",
        "if (f([5d0, 6d0, 7d0], [2_8, 0_8], y) /= 0) error stop",
    ]
    (tmp_path / "main.f90").write_text(
        "\n".join([*lines, "if (any(y /= [7, 5])) error stop", "end\n"])
    )
    run(tmp_path, "gfortran", "f_mod.f90", "main.f90", "f.c", "-o", "main")
    run(tmp_path, "./main")
