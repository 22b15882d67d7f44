"""Derivatives of random programs agree with finite differences. The evaluator runs both."""

from dataclasses import replace

import numpy as np
import pytest
from general_programs import GeneralProgram

from einsmith.frontends.derivatives import differentiate
from einsmith.frontends.notation import parse_notation
from einsmith.frontends.programs import check_program
from einsmith.frontends.writing import FreshNames, written
from einsmith.ir.evaluate import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(program, sizes, arrays):
    workload = program.bind(sizes, {name: arrays[name].shape for name in program.inputs})
    return dict(zip(program.outputs, evaluate(workload.program, sizes, arrays), strict=True))


def like(rng, array):
    real, imaginary = rng.normal(size=(2, *array.shape))
    return np.asarray(real + 1j * imaginary if array.dtype.kind == "c" else real)


def check_derivative(rng, program, sizes, arrays, order):
    """Checks one random direction, and then the derivative's own derivative."""
    wanted, results = (
        [x for x in program.inputs if x not in program.tables],
        run(program, sizes, arrays),
    )
    names = FreshNames([program.notation.text, *sizes, *arrays])
    derivative = differentiate(program, program.outputs, wanted, names)
    seeds = {name: like(rng, x) for name, x in results.items()}
    steps = {name: like(rng, arrays[name]) for name in wanted}

    def loss(step):
        moved = run(program, sizes, arrays | {x: arrays[x] + step * steps[x] for x in wanted})
        return sum(np.vdot(seeds[name], x).real for name, x in moved.items())

    slope = (loss(1e-7) - loss(-1e-7)) / 2e-7
    if not derivative.gradients:
        assert slope == 0
        return
    dtype = next(iter(results.values())).dtype
    backward = check_program(
        parse_notation(derivative.text), dtype, [*derivative.gradients.values()]
    )
    backward = replace(backward, shifted=derivative.shifted)
    sizes = sizes | {x: arrays[name].shape[axis] for x, (name, axis) in derivative.extents.items()}
    arrays = arrays | {derivative.seeds[name]: x for name, x in seeds.items()}
    gradients = run(backward, sizes, arrays)
    found = sum(np.vdot(gradients[new], steps[x]).real for x, new in derivative.gradients.items())
    assert found == pytest.approx(slope, rel=1e-4, abs=1e-5), (
        program.notation.text,
        derivative.text,
    )
    if order > 1:
        check_derivative(rng, backward, sizes, arrays, order - 1)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 200), marks=pytest.mark.slow)])
def test_random_programs(dtype, seeds):
    for seed in seeds:
        case = GeneralProgram(rng := np.random.default_rng(seed), dtype, largest=4)
        if "inf" in case.text or case._has_specials:
            continue
        # Noise takes the values off the places where a function has a corner.
        arrays = {
            k: x if x.dtype.kind == "i" else x + like(rng, x) / 20 for k, x in case.arrays.items()
        }
        program = check_program(parse_notation(case.text), case.dtype, None)
        check_derivative(rng, program, case.sizes, arrays, order=2)


def test_a_program_reads_back_as_it_is_written():
    for seed in range(30):
        case = GeneralProgram(np.random.default_rng(seed))
        notation = parse_notation(written(parse_notation(case.text).assignments))
        case.check(run(check_program(notation, case.dtype, None), case.sizes, case.arrays)["y"])


@pytest.mark.parametrize(
    "value",
    ["tanh(0.5 * " * 22 + "x[i]" + ")" * 22, " * ".join(["cos(x[i] / 9)"] * 60)],
    ids=["deep", "long"],
)
def test_the_derivative_of_a_large_statement_is_within_the_limits(value):
    program = check_program(parse_notation(f"y[i] = {value}"), np.dtype(float), None)
    check_derivative(np.random.default_rng(0), program, {"i": 2}, {"x": np.array([0.3, 1])}, 1)
