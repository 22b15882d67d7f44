"""Reductions, conditions, gathers and periodic subscripts in index notation."""

import numpy as np
import pytest
from general_programs import GeneralProgram
from plans import run_on_numpy
from support import seeds, with_random_strides

import einsmith as es
from einsmith.frontends.formula import make_formula
from einsmith.ir.evaluate import evaluate

DTYPES = ["float64", "float32", "float64", "complex128"]


@seeds(1, 20)
def test_random_programs_mean_what_numpy_says(seed):
    """The evaluator, and then the plan as NumPy runs it."""
    rng = np.random.default_rng(seed)
    for dtype in DTYPES * 25:
        program = GeneralProgram(rng, dtype)
        workload = make_formula(program.text, program.sizes, program.shapes).workload(program.dtype)
        with np.errstate(all="ignore"):
            program.check(*evaluate(workload.program, workload.sizes, program.arrays))
        arrays = {"y": np.full(program.expected.shape, np.nan, dtype)} | program.inputs()
        run_on_numpy(workload, arrays)
        program.check(arrays["y"])


@pytest.mark.parametrize("dtype", DTYPES[1:])
@seeds(1, 20)
def test_random_programs_on_kernels(seed, dtype):
    rng = np.random.default_rng([seed, DTYPES.index(dtype)])
    program = GeneralProgram(rng, dtype, largest=20, depth=2)
    kernel = es.compile(program.text, program.sizes, dtype=dtype, shapes=program.shapes)
    program.check(kernel(**{x: with_random_strides(rng, y) for x, y in program.inputs().items()}))
    assert "Step 1" in kernel.explain()
