"""The sparse and the symmetric kernel pass their tests with vectors of other widths too."""

from pathlib import Path

import pytest
from support import run_python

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
        sys.exit(pytest.main(["-qx", "-k", "any_sub or any_sym or any_bl or pieces", *files]))
    """
    run_python(code, timeout=900)
