"""The suites of symmetric and block-sparse products check their results beside the peers'."""

import json

import pytest
from support import invoke


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "only"), [("symmetric", "iak*-float64"), ("dmrg", "spin-half-hamiltonian-?")]
)
def test_a_few_cases_agree(suite, only):
    report = json.loads(invoke("bench", suite, "--only", only, "--json").stdout)
    assert {row["correct"] for row in report["cases"]} == {True}
