"""The sparse and the symmetric kernel compile for other processors, and suit other vectors."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import run_python

from einsmith.targets.cpu import machine
from einsmith.targets.cpu.source import KernelKey, kernel_source

TESTS = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["standalone.WIDE", "machine.PORTABLE"])
def test_other_vectors(isa):
    code = f"""
        import sys
        sys.path.insert(0, {str(TESTS)!r})
        import pytest, standalone
        from einsmith.targets.cpu import machine

        machine._chosen_instruction_set = lambda: {isa}
        machine.this_machine.cache_clear()
        files = [f"{TESTS}/api/test_{{x}}.py" for x in ("block_sparse", "symmetry")]
        chosen = "any_sub or any_sym or any_bl or pieces or one_tensor"
        sys.exit(pytest.main(["-qx", "-k", chosen, *files]))
    """
    run_python(code, timeout=900)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((x, y) for x in ("sparse", "symmetric") for y in ("float32", "complex128")),
        *(("layers", y) for y in ("float32", "float64")),
    ],
)
@pytest.mark.parametrize(
    ("compiler", "isa"),
    [("gcc", machine.AVX512), ("clang", machine.AVX512), ("aarch64-linux-gnu-gcc", machine.NEON)],
)
def test_they_compile_cleanly_for_other_processors(family, dtype, compiler, isa, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    (tmp_path / "k.c").write_text(kernel_source(KernelKey(family, (np.dtype(dtype),) * 3, isa)))
    strict = ["-O2", "-Wall", "-Wno-unused-function", "-Werror", "-c", "k.c"]
    subprocess.run([compiler, *isa.flags, *strict], cwd=tmp_path, check=True)
