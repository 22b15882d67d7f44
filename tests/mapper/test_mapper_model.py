"""The accelerator cost model, against FactorFlow's results, Timeloop's and the simulation."""

import json
from dataclasses import replace

import numpy as np
import pytest
import yaml
from accelerators import every_bypass, nest_of, pick, random_mapping, random_task
from simulation import simulate
from support import seeds, shared_file

import einsmith as es
from einsmith.mapper.accelerator.mappings import loops_of, parse_mapping
from einsmith.mapper.accelerator.model import evaluate
from einsmith.mapper.accelerator.nest import SlidingWindow
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.descriptions import from_levels, shipped

PRESETS = {"gemm": "gemm", "conv": "conv", "bconv": "conv", "tconv": "transposed-conv"}
COLUMNS = ["in reads", "w reads", "out reads", "in writes", "w writes", "out writes"]


def architectures():
    return yaml.safe_load(shared_file("mapper/architectures.yaml").read_text())


def test_the_shipped_architectures_are_factorflows():
    given = architectures()
    for name, ours in shipped().items():
        unpriced = {at: replace(x, class_=None, word_bits=None) for at, x in ours.memories.items()}
        levels = tuple(unpriced.get(at, x) for at, x in enumerate(ours.levels))
        assert from_levels(name, given[name]) == replace(ours, levels=levels)
    assert len(shipped()) == 8


def test_every_result_of_factorflow():
    cases, given = (
        json.loads(shared_file("mapper/golden.json").read_text())["cases"],
        architectures(),
    )
    assert len(cases) == 366
    for case in cases:
        options = {key: case.get(key, False) for key in ("bias", "free_drains")}
        problem = PRESETS[case["kind"]], case["shape"], given[case["arch"]]
        result = es.map(*problem, model="factorflow", mapping=case["mapping"], **options)
        assert (result.counts, result.mapping) == (case["counts"], case["mapping"])
        assert [result.energy_pj, result.latency_cycles, result.utilisation] == pytest.approx(
            [case["energy_pj"], case["latency"], case["util"]], rel=1e-9
        )
        assert ("break its `order`" in str(result.notes)) == case.get("breaks_order", False)


def test_timeloops_published_counts():
    """They differ only in an older version's first fills, and in one halo."""
    for case in json.loads(shared_file("mapper/timeloop/cases.json").read_text()):
        prices = {"memory": {"read_pj": 1, "write_pj": 1}, "fanout": {}}
        levels = [level | prices[level["type"]] for level in case["levels"]]
        levels.append({"name": "MAC", "type": "compute", "mac_pj": 1})
        options = {"mapping": case["mapping"], "model": "factorflow", "free_drains": True}
        result = es.map("conv", case["shape"], levels, **options)
        differing = {
            f"{level}.{name}"
            for level, operands in case["reads_fills_updates"].items()
            for name, (reads, fills, updates) in operands.items()
            if result.counts[level][["in", "w", "out"].index(name) :: 3] != [reads, fills + updates]
        }
        assert differing == {text.partition(":")[0] for text in case["differs_from_model"]}
        assert result.latency_cycles == case["cycles"]


def task_of(arch, kind, mapping, **steps):
    loops, shape = parse_mapping(mapping), steps
    for name, size in (loop for level in loops.values() for loop in level):
        shape[name] = shape.get(name, 1) * size
    task = Task(shipped()[arch], nest_of(kind, shape))
    return task, loops_of(task, loops)


@pytest.mark.parametrize(
    ("case", "level", "column", "factorflow", "default", "exact"),
    [
        (("simba", "gemm", {"DRAM": "N2", "PEAccuBuffer": "M8"}), 3, "in reads", 2, 16, 16),
        (("eyeriss", "gemm", {"DRAM": "M8"}), 4, "in writes", 8, 8, 1),
        (("eyeriss", "gemm", {"DRAM": "K4 M2"}), 6, "out reads", 20, 20, 14),
        (
            ("eyeriss", "gemm", {"GlobalBuffer": "K2 M2", "SACols": "K4"}),
            6,
            "out writes",
            24,
            24,
            18,
        ),
        (("eyeriss_conv", "conv", {"SACols": "Q4", "SARows": "S3"}), 1, "in reads", 12, 12, 6),
        (("eyeriss_conv", "tconv", {"GlobalBuffer": "P4 R3"}), 1, "out reads", 6, 12, 12),
        (("eyeriss_conv", "conv", {"DRAM": "P4", "GlobalBuffer": "R3"}), 0, "in reads", 8, 12, 12),
    ],
)
def test_the_known_departures_from_the_simulation(case, level, column, factorflow, default, exact):
    task, loops = task_of(*case, Rdilation=2 if level == 0 else 1)
    results = (
        evaluate(replace(task, is_factorflow=True), loops),
        evaluate(task, loops),
        simulate(task, loops),
    )
    assert [x.counts[level][COLUMNS.index(column)] for x in results] == [
        factorflow,
        default,
        exact,
    ]


def test_strides_count_towards_a_buffer():
    problem = "conv", {"c": 1, "m": 1, "p": 8, "r": 3, "stride": 4}
    levels = [
        {"name": "Main", "type": "memory", "read_pj": 1, "write_pj": 1},
        {
            "name": "Buffer",
            "type": "memory",
            "read_pj": 1,
            "write_pj": 1,
            "size": 10,
            "keeps": "in",
        },
        {"name": "MAC", "type": "compute", "mac_pj": 1},
    ]
    es.map(*problem, levels, mapping={"Buffer": "P8 R3"}, model="factorflow")
    with pytest.raises(ValueError, match="Buffer: the tiles of in take 24 values"):
        es.map(*problem, levels, mapping={"Buffer": "P8 R3"})


def test_everything_leaks_for_the_whole_run():
    free = {"type": "memory", "read_pj": 0, "write_pj": 0}
    levels = [
        free | {"name": "Main", "read_bw": 0.5},
        {"name": "Lanes", "type": "fanout", "mesh": 3},
        free | {"name": "Buffer", "leak_pj": 1},
        {"name": "MAC", "type": "compute", "mac_pj": 0, "leak_pj": 10},
    ]
    problem = "gemm", {"m": 1, "n": 1, "k": 5}, levels
    default, faulty = (
        es.map(*problem, mapping={"Main": "K5"}, model=x) for x in ("default", "factorflow")
    )
    assert (default.latency_cycles, default.energy_pj) == (20, 3 * (1 + 10) * 20)
    assert faulty.energy_pj == 3 * (1 * 5 + 10 * 1)


def test_a_window_spans_its_distinct_values():
    for a, b, first, second in np.ndindex(4, 4, 7, 7):
        values = {(a + 1) * i - (b + 1) * j for i in range(first + 1) for j in range(second + 1)}
        window = SlidingWindow.of(("P", a + 1), ("R", -b - 1))
        assert window.span({"P": first + 1, "R": second + 1}) == len(values)


@pytest.mark.parametrize("lacking", ["multicast", "reduction"])
def test_an_instance_that_shares_nothing_has_only_its_own_accesses(lacking):
    ports = {"type": "memory", "read_pj": 1, "write_pj": 2}
    lanes = {"name": "Lanes", "type": "fanout", "mesh": 4, lacking: False}
    compute = {"name": "MAC", "type": "compute", "mac_pj": 1}
    levels = [ports | {"name": "Main"}, lanes, ports | {"name": "Buffer"}, compute]
    task = Task(from_levels("lanes", levels), nest_of("gemm", {"M": 4, "K": 4, "N": 3}))
    spread, rest = ("M4", "K4") if lacking == "multicast" else ("K4", "M4")
    loops = loops_of(task, parse_mapping({"Main": "N3", "Lanes": spread, "Buffer": rest}))
    assert evaluate(task, loops).counts == simulate(task, loops).counts


def check_against_the_simulation(task, loops):
    cost, exact = evaluate(task, loops), simulate(task, loops)
    architecture, slack = task.architecture, 1 + 1e-9
    if task.nest.operands[2].windows and not task.nest.bias:
        slack = 2  # The model shares out evenly the first touches of overlapping outputs.
    assert (exact.macs, exact.steps * architecture.compute.cycles) == (
        task.nest.macs,
        cost.compute_cycles,
    )
    for at, memory in architecture.memories.items():
        word = memory.word_bits or 8
        bits = np.array(task.bits or [word] * 3)
        assert np.all(np.array(cost.counts[at]) >= exact.counts[at])
        held = np.dot(
            [exact.peaks[at, x] for x in range(3)], bits if memory.word_bits else [word] * 3
        )
        assert held <= memory.capacity * word
        reads, writes = np.reshape(cost.counts[at], (2, 3)) @ bits / word
        if not memory.leak_pj:
            assert cost.energies[at] == pytest.approx(
                reads * memory.read_pj + writes * memory.write_pj
            )
        for row in (row for (level, _), row in exact.accesses.items() if level == at):
            reads, writes = np.reshape(row, (2, 3)) @ bits / word
            busy = (
                reads / memory.read_bw,
                writes / memory.write_bw,
                (reads + writes) / memory.shared_bw,
            )
            assert np.all(np.array(cost.ports[at]) * slack >= busy)
    for at, fanout in architecture.fanouts.items():
        hops = np.dot([exact.hops[at, x] for x in range(3)], task.bits or [8] * 3) / 8
        assert cost.energies.get(at, 0) * slack >= hops * fanout.hop_pj
    return cost, exact


@seeds(3, 60)
def test_the_default_model_never_counts_less_than_the_simulation(seed):
    rng, checked = np.random.default_rng(seed), 0
    while checked < 25:
        task = random_task(rng, 200, architecture=pick(rng, [*shipped().values(), *[None] * 24]))
        task = pick(rng, list(every_bypass(task)))
        if loops := random_mapping(rng, task, tries=20):
            check_against_the_simulation(task, loops)
            checked += 1


@pytest.mark.parametrize(
    ("kind", "shape", "mapping"),
    [
        (
            "gemm",
            {"M": 13, "K": 7, "N": 5},
            {"Main": "M3 N3 K3", "Lanes": "M3", "Buffer": "M2 N2 K3"},
        ),
        ("conv", {"M": 4, "P": 11, "R": 3}, {"Main": "M2 P3", "Lanes": "M2", "Buffer": "P4 R3"}),
    ],
)
def test_short_tiles_and_hops_are_counted_exactly(kind, shape, mapping):
    ports = {"type": "memory", "read_pj": 1, "write_pj": 2}
    levels = [
        ports | {"name": "Main", "keeps": "in w out"},
        {"name": "Lanes", "type": "fanout", "mesh": 3, "hop_pj": 0.5},
        ports | {"name": "Buffer"},
        {"name": "MAC", "type": "compute", "mac_pj": 1},
    ]
    task = Task(from_levels("lanes", levels), nest_of(kind, shape), remainders=True)
    loops = loops_of(task, parse_mapping(mapping))
    assert not any(task.faults(loops))
    cost, exact = check_against_the_simulation(task, loops)
    assert cost.counts == exact.counts
    # The busier instances are the nearer, which the model does not credit.
    assert cost.energies[1] == pytest.approx(exact.hops.total() / 2, rel=0.04 * (kind == "gemm"))
