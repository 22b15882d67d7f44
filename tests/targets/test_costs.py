"""The records of costs, and the script that fits them."""

import random
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from einsmith.bench.generators.mixed import any_pair
from einsmith.frontends.problem import make_problem
from einsmith.ir.dtypes import FLOAT32
from einsmith.targets.cpu import costs
from einsmith.targets.cpu.machine import AVX2, Machine, this_machine

MACHINE = Machine("made-up", AVX2)


@pytest.fixture(scope="module")
def script():
    pytest.importorskip("scipy")
    return SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/fit_costs.py"))


def test_a_family_overrules_its_vendor_and_an_unknown_one_has_the_default(monkeypatch):
    newer = costs.Costs(gemm=costs.GemmCosts(tile_cycles=11))
    monkeypatch.setitem(costs.FAMILIES, "AuthenticAMD 99 avx2", newer)
    assert costs.costs_for("AuthenticAMD", "99", "avx2") is newer
    assert costs.costs_for("AuthenticAMD", "99", "avx512") is costs.ZEN
    assert costs.costs_for("", "", "portable") is costs.GENERIC


def test_the_fit_recovers_the_record_that_made_the_timings(script):
    truth = {
        "core.multiply_adds_per_cycle": 1.4,
        "memory.dram.bytes_per_cycle": 3.5,
        "core.stall_factor": 2.5,
        "stream.real_vector_cycles": 2.0,
    }
    real = replace(MACHINE, costs=script.with_constants(MACHINE.costs, truth))

    def measured(machine, seed):
        def timer(problem, dtype, plans):
            return script.predicted_seconds(plans, real)

        draw = random.Random(seed)
        cases = [(any_pair(draw, 6), FLOAT32) for _ in range(16)]
        return script.measure(cases, [machine], 2, timer)[0]

    after = MACHINE
    for _ in range(2):
        fitted = script.fit(measured(after, 0), after, list(truth), prior=0.001)
        after = replace(MACHINE, costs=fitted)
    assert script.constants_of(fitted) == pytest.approx(script.constants_of(real.costs), rel=0.03)
    assert eval(script.source_of(fitted), vars(costs).copy()) == fitted

    assert script.judge(measured(MACHINE, 1), MACHINE)[0] > 1.04
    assert script.judge(measured(after, 1), after)[0] < 1.02


def test_the_fit_times_each_candidate_once(script, tmp_path):
    cases = [(make_problem("ik,kj->ji", {"i": 200, "j": 150, "k": 100}), FLOAT32)]
    (first,), (again,) = (
        script.measure(cases, [this_machine()], 1, script.Notebook(tmp_path / "notes").seconds)[0]
        for _ in range(2)
    )
    assert first.plans[0].route == "gemm"
    assert len({repr(x.launches[0].schedule.fields()) for x in first.plans}) == len(first.plans) > 1
    assert min(first.seconds) > 0
    assert again.seconds == first.seconds


@pytest.mark.slow
def test_the_script_prints_a_record_that_can_be_pasted(script, capsys):
    script.main(count=10, seed=0, only="memory.dram.*", rounds=1, prior=0.1)
    names = vars(costs) | {"FAMILIES": {}}
    exec(capsys.readouterr().out, names)
    (fitted,) = names["FAMILIES"].values()
    assert fitted.memory.dram != costs.GENERIC.memory.dram
    assert fitted.gemm == costs.GENERIC.gemm
