"""The fusion of layers: against a literal walk, against enumeration, and as users call it."""

import csv
import itertools
import json
import math
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from accelerators import nest_of, pick
from fused_simulation import FusedWalk, Layer
from support import invoke, seeds

import einsmith as es
from einsmith.mapper.accelerator.search import MappingSearch, NoMapping, Objective
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.designs import read_design
from einsmith.mapper.fusion import network, solving
from einsmith.mapper.fusion.results import ScheduleReporter
from einsmith.mapper.fusion.solving import NetworkSearch
from einsmith.mapper.fusion.space import TileProblem

KEYS = {"edp": "edp", "energy": "energy_pj", "latency": "latency_cycles"}
WIDTHS = {"in": 8, "w": 4, "out": 32}
CHAIN = "s[i,j] = sum(q[i,d] * k[j,d])\no[i,e] = sum(s[i,j] * v[j,e])"


def levels_of(size, registers=64, **buffer):
    return [
        {"name": "DRAM", "type": "memory", "read_pj": 64, "write_pj": 64},
        {"name": "Buffer", "type": "memory", "size": size, "read_pj": 2, "write_pj": 2, **buffer},
        {
            "name": "Registers",
            "type": "memory",
            "size": registers,
            "read_pj": 0.15,
            "write_pj": 0.15,
        },
        {"name": "MAC", "type": "compute", "mac_pj": 0.25},
    ]


def random_levels(rng, most):
    keeps = pick(
        rng,
        [
            {},
            {},
            {"keeps": ["in", "out"]},
            {"keeps": ["in", "w"]},
            {"keeps": ["in"], "may_keep": ["w", "out"]},
        ],
    )
    levels = levels_of(int(rng.integers(most // 6, most)), pick(rng, [3, 4, 8]), **keeps)
    levels[0] |= pick(rng, [{}, {"read_bw": 0.5, "write_bw": 0.5}, {"shared_bw": 1}])
    levels[1] |= pick(rng, [{}, {"read_bw": 1}, {"leak_pj": 2}])
    return (
        levels[:2]
        + [{"name": "Array", "type": "fanout", "mesh": pick(rng, [2, 3])}] * pick(rng, [0, 1])
        + levels[2:]
    )


def access(text):
    name, *subscripts = text.split()
    return name, subscripts


def layer(output, first, second, residual=None, between=""):
    residuals = (access(residual),) if residual else ()
    return Layer(access(output), (access(first), access(second)), residuals, tuple(between))


def random_network(rng, kind):
    """Returns a program, the same as layers, and the sizes."""

    def sizes(**options):
        return {x: pick(rng, y) for x, y in options.items()}

    few, many = [2, 3], [4, 6, 7, 8]
    if kind == "products":
        text = f"{CHAIN}\ny[i,f] = sum(relu(o[i,e]) * u[e,f])"
        layers = [layer("s i j", "q i d", "k j d"), layer("o i e", "s i j", "v j e")]
        return (
            text,
            [*layers, layer("y i f", "o i e", "u e f")],
            sizes(i=many, j=many, d=few, e=few, f=many),
        )
    if kind == "norm":  # The norm needs whole rows, and the input comes back as a residual.
        text = """h[i,j] = sum(x[i,d] * a[d,j])
                  mean[i] = sum(h[i,j])
                  y[i,d] = sum(relu(h[i,j] - mean[i]) * b[j,d]) + x[i,d]"""
        layers = [layer("h i j", "x i d", "a d j"), layer("y i d", "h i l", "b j d", "x i d", "l")]
        own = sizes(i=many, j=many, d=few)
        return text, layers, own | {"l": own["j"]}
    if kind == "gate":
        text = """g[i,j] = sum(x[i,d] * a[d,j])
                  u[i,j] = sum(x[i,d] * b[d,j]) + g[i,j]
                  y[i,e] = sum(u[i,j] * c[j,e])"""
        layers = [layer("g i j", "x i d", "a d j"), layer("u i j", "x i d", "b d j", "g i j")]
        return (
            text,
            [*layers, layer("y i e", "u i j", "c j e")],
            sizes(i=many, j=many, d=few, e=few),
        )
    if kind == "block":  # The residual waits for two halos.
        text = """h[m,p] = sum(x[c,p] * a[m,c])
                  g[m,p] = sum(h[m,p+r-1] * b[m,r])
                  y[m,p] = sum(g[c,p+r-1] * e[m,c,r]) + h[m,p]"""
        layers = [layer("h m p", "x c p", "a m c"), layer("g m p", "h m p+r-1", "b m r")]
        layers.append(layer("y m p", "g c p+r-1", "e m c r", "h m p"))
        own = sizes(m=few, p=[8, 12, 13], r=[2, 3, 4])
        return text, layers, own | {"c": own["m"]}
    if kind == "pool":
        text = """h[m,p] = sum(x[c,p+r-1] * a[m,c,r])
                  z[m,q] = max(h[m,2*q+t])
                  y[n,q] = sum(z[m,q+s-1] * b[n,m,s])"""
        layers = [
            layer("h m p", "x c p+r-1", "a m c r"),
            layer("y n q", "h m 2*(q+s-1)+t", "b n m s", None, "t"),
        ]
        own = sizes(m=[2, 4], c=[1, 2], n=[2], q=[4, 6], r=few, s=[1, 3], t=[2])
        return text, layers, own | {"p": 2 * own["q"]}
    text = """h[m,p,q] = sum(x[p+r,q] * a[m,r])
              y[i,j] = sum(h[m,i+t,2*j+s] * b[m,t,s])"""
    layers = [layer("h m p q", "x p+r q", "a m r"), layer("y i j", "h m i+t 2*j+s", "b m t s")]
    own = sizes(m=[2, 4], i=[4, 6], j=[2, 3], r=[2], s=[2, 3], t=few)
    return text, layers, own | {"p": own["i"] + own["t"] - 1, "q": 2 * own["j"] + own["s"] - 2}


KINDS = ("pool", "block", "image", "norm", "products", "gate")


@pytest.fixture
def fused(monkeypatch):
    """Maps a program, and gives the result with the stages and the space behind it."""
    seen, groups = [], ScheduleReporter.groups
    monkeypatch.setattr(ScheduleReporter, "groups", lambda *x: seen.append(x) or groups(*x))

    def run(text, sizes, levels, **options):
        used = {x: n for x, n in sizes.items() if x != "l"}
        result = es.map(text, used, levels, fuse=True, **options)
        return result, seen[-1][1], seen[-1][0].root

    return run


def shapes_of(layers, sizes):
    shapes, last = {}, {x: n - 1 for x, n in sizes.items()}
    for own in layers:
        for name, subscripts in (*own.factors, *own.residuals, own.output):
            shapes.setdefault(name, tuple(eval(x, dict(last)) + 1 for x in subscripts))
    return shapes


def stages_in(schedule):
    for stage in schedule:
        yield stage
        yield from stages_in(stage.get("body", ()))


@seeds(4, 240)
def test_a_schedule_runs_and_moves_no_more_than_it_is_charged(fused, seed):
    rng = np.random.default_rng(seed)
    text, layers, sizes = random_network(rng, KINDS[seed % len(KINDS)])
    levels, objective = random_levels(rng, 48), pick(rng, ["energy", "energy", "edp"])
    result, stages, _ = fused(
        text, sizes, levels, objective=objective, remainders=rng.random() < 0.5
    )
    leaves = [x for stage in stages for x in stage.walk() if x.tiles]
    tiles = {x.output[0]: y.tiles[0][1][:2] for x, y in zip(layers, leaves, strict=True)}
    walk = FusedWalk(layers, sizes, shapes_of(layers, sizes), tiles, 1)
    schedule = [stage for group in result.groups for stage in group["schedule"]]
    walk.run(schedule, [layers[-1].output[0]])

    assert walk.peak <= max(x["footprint"] for x in result.groups) <= levels[1]["size"]
    charged = Counter()
    for x in (x for stage in stages_in(schedule) for x in stage["copies"]):
        charged[x["tensor"], {"Buffer": "fill", "DRAM": "drain", None: "residual"}[x["to"]]] += x[
            "values"
        ]
    assert not walk.copies - charged
    for at, counts in walk.counts.items():
        assert all(x <= y for x, y in zip(counts, result.counts[levels[at]["name"]], strict=True))
    moved = sum(n for (_, kind), n in walk.copies.items() if kind != "residual")
    assert sum(walk.counts[0]) + moved <= result.dram_values
    assert result.macs == sum(math.prod(sizes[x] for x in y.indices(sizes)) for y in layers)
    assert result.energy_pj == pytest.approx(sum(x.get("energy_pj", 0) for x in result.levels))
    assert result.energy_pj == pytest.approx(sum(x["energy_pj"] for x in result.groups))


def front_of(task):
    with MappingSearch(keeps_front=True) as search:
        try:
            search.add(task)
        except NoMapping:
            return []
        return [(x.cost.energy, x.cost.latency) for x in search.results()]


def pareto(points):
    kept = []
    for energy, cycles in sorted(points):
        kept += [(energy, cycles)] * (not kept or cycles < kept[-1][1])
    return kept


def sums(first, second):
    return pareto((a + c, b + d) for a, b in first for c, d in second)


@cache
def every_cost(problem):
    """Returns the Pareto front of all that a proof covers, with no use of any bound."""
    if isinstance(problem, TileProblem):
        prices, extents = problem.prices, problem.query.extents
        if any(x % y for x, y in zip(prices.sizes, extents, strict=True)):
            return []
        task, turns = prices.task(problem.query), problem.count * prices.turns(extents)
        task = replace(task, remainders=task.remainders and extents == prices.sizes)
        return [(turns * x, turns * y) for x, y in front_of(task)]
    reached = {0: [(0, 0)]}
    for step in problem.steps:
        points = sums(reached.get(step.source, []), [problem.buffer.price(step.copies)])
        for part in step.parts:
            points = points and sums(points, every_cost(part))
        reached[step.target] = pareto(reached.get(step.target, []) + points)
    return reached.get(-1, [])


@pytest.fixture
def check_proof(fused, monkeypatch):
    """Checks a result, and the bound of every subproblem behind it, by enumeration."""
    searches, run = [], NetworkSearch.run
    monkeypatch.setattr(NetworkSearch, "run", lambda *x: searches.append(x[0]) or run(*x))

    def check(problem, sizes, levels, objective, **options):
        name = objective.name.lower()
        result, _, root = fused(problem, sizes, levels, objective=name, **options)
        for search in (x for own in searches[:2] for x in own._searches):
            for part, node in search._nodes.items():
                least = min(
                    itertools.starmap(search.weights.of, every_cost(part)), default=math.inf
                )
                assert node.bound <= least * (1 + 1e-8)
        best = min(every_cost(root), key=lambda x: (round(objective.of(*x), 6), x[0] * x[1]))
        found = objective.of(result.energy_pj, result.latency_cycles)
        assert result.optimal
        assert result.lower_bound == pytest.approx(getattr(result, KEYS[name]))
        assert found <= objective.of(*best) * (1 + 1e-9)
        assert getattr(result, KEYS[name]) <= result.unfused[KEYS[name]] * (1 + 1e-9)
        if not result.space["remainders"]:
            reached = searches[1]._best[:2]  # This is before any loops around single layers.
            assert objective.of(*reached) == pytest.approx(objective.of(*best))
            assert math.prod(reached) == pytest.approx(
                math.prod(best), rel=0.02
            )  # Ties are broken.

    yield check
    every_cost.cache_clear()


@seeds(2, 120)
def test_no_bound_is_above_what_enumeration_finds(check_proof, seed):
    rng = np.random.default_rng(1000 + seed)
    text, _, sizes = random_network(rng, KINDS[seed % len(KINDS)])
    levels = random_levels(rng, 40)
    levels[0] |= pick(rng, [{}, {}, {"order": rng.permutation([*"MKNCP"]).tolist()}])
    levels[-2] |= pick(rng, [{}, {}, {"most": {"M": 2}}])
    options = pick(rng, [{}, {"remainders": False}, {"model": "factorflow"}])
    options |= pick(rng, [{}, {"free_drains": True}, {"bias": True}, {"bits": WIDTHS}])
    check_proof(text, sizes, levels, Objective(seed // len(KINDS) % 3), **options)


@pytest.mark.slow
@pytest.mark.parametrize("objective", Objective)
@pytest.mark.parametrize("keeps", [["in", "out"], ["in", "w", "out"]])
def test_no_bound_of_causal_attention_is_too_high(check_proof, tmp_path, objective, keeps):
    onnx = pytest.importorskip("onnx")
    from onnx_models import make_model

    node = onnx.helper.make_node("Attention", [*"qkv"], ["y"], is_causal=1)
    shapes = {"q": (1, 2, 8, 2)} | dict.fromkeys("kv", (1, 1, 8, 2))
    onnx.save(make_model([node], shapes, opset=25), path := tmp_path / "model.onnx")
    check_proof(path, {}, levels_of(40, 4, keeps=keeps), objective, remainders=False)


def least_energy_of_chain(sizes, size):
    """Tries every loop, tile and tensor to hold for CHAIN, with none of the product's own space."""
    architecture = read_design(levels_of(size, 4), {}).usual
    indices = {"q": "id", "k": "jd", "v": "je", "o": "ie", "s": "ij"}

    @cache
    def energy(m, k, n, resident, room, visits):
        dram, buffer, *inner = architecture.levels
        dram = replace(dram, keeps=tuple(x for x in dram.keeps if x not in resident))
        own = replace(
            architecture, levels=(dram, replace(buffer, size=room, resident=resident), *inner)
        )
        task = Task(own, nest_of("gemm", {"M": m, "K": k, "N": n}), visits=visits)
        return min(front_of(task), default=[math.inf])[0] if room >= 0 else math.inf

    i, j, d, e = (sizes[x] for x in "ijde")
    best = energy(i, d, j, (), size, 1) + energy(i, j, e, (), size, 1)
    for order in ("", "i", "j", "ij", "ji"):
        options = ([x for x in range(1, sizes[y]) if sizes[y] % x == 0] for y in order)
        for tiles in itertools.product(*options):
            scopes = [
                sizes | dict(zip(order[:at], tiles, strict=False)) for at in range(len(order) + 1)
            ]
            turns = [i * j // (x["i"] * x["j"]) for x in scopes]
            places = (
                [None, *(at for at, y in enumerate(order) if y not in indices[x])] for x in "qkvo"
            )
            for chosen in itertools.product(*places):
                held = {
                    x: at
                    for x, at in zip("qkvos", (*chosen, len(order)), strict=True)
                    if at is not None
                }
                values = {x: math.prod(scopes[at][y] for y in indices[x]) for x, at in held.items()}
                moved = sum(values[x] * turns[at] for x, at in held.items() if x != "s")
                moved += values["o"] * turns[held["o"]] - i * e if "o" in held else 0
                room, tile = size - sum(values.values()), scopes[-1]
                first, second = (
                    tuple(
                        role for role, x in zip(("in", "w", "out"), names, strict=True) if x in held
                    )
                    for names in ("kqs", "vso")
                )
                each = energy(tile["i"], d, tile["j"], first, room, 1)
                each += energy(tile["i"], tile["j"], e, second, room, j // tile["j"])
                best = min(best, turns[-1] * each + 66 * moved)
    return best


@seeds(1, 20)
def test_two_products_cost_what_trying_every_schedule_gives(monkeypatch, seed):
    monkeypatch.setattr(network, "QUICK_SEARCHES", 0)
    rng = np.random.default_rng(seed)
    sizes = {"i": pick(rng, [4, 6]), "j": pick(rng, [4, 8]), "d": pick(rng, [2, 3]), "e": 2}
    size = int(rng.integers(8, 40))
    result = es.map(
        CHAIN, sizes, levels_of(size, 4), objective="energy", fuse=True, remainders=False
    )
    assert result.energy_pj == pytest.approx(least_energy_of_chain(sizes, size))


ATTENTION = {"i": 1024, "j": 1024, "d": 64, "e": 64}


def shared_indices(result, layer):
    stages = (x for group in result.groups for x in stages_in(group["schedule"]))
    return [y["index"] for x in stages for y in x.get("cuts", ()) if y["layer"] == layer]


def test_two_products_fuse_as_accelforge_fuses_them():
    result = es.map(CHAIN, ATTENTION, levels_of(32768), objective="energy", fuse=True)
    assert (result.dram_values, result.unfused["dram_values"]) == (1_179_648, 2_752_512)
    assert result.energy_pj == pytest.approx(306.61e6, rel=1e-4)
    assert [x["layers"] for x in result.groups] == [["s", "o"]]
    plain = es.map(CHAIN, ATTENTION, levels_of(32768), objective="energy")
    assert result.unfused["energy_pj"] == pytest.approx(plain.energy_pj)


def test_a_lone_layer_holds_one_operand_as_accelforge_does():
    sizes = {"i": 2048, "j": 1024, "d": 96, "e": 96}
    result = es.map(CHAIN, sizes, levels_of(8192), objective="energy", fuse=True)
    assert (result.lower_bound, result.energy_pj) == pytest.approx((1400.196e6,) * 2)
    assert result.unfused["energy_pj"] > 1406e6


@pytest.mark.parametrize(
    ("between", "is_online"),
    [
        ("n[i] = logsumexp(s[i,j]); p[i,j] = exp(s[i,j] - n[i])", True),
        ("m[i] = max(s[i,j]); t[i,j] = exp((s[i,j] - m[i]) / 8); z[i] = sum(t[i,j]); "
         "p[i,j] = t[i,j] / z[i]", True),
        ("n[i] = logsumexp(s[i,j]); p[i,j] = relu(exp(s[i,j] - n[i]) - 0.1)", False),
        ("n[i] = max(s[i,j]); p[i,j] = tanh(s[i,j] - n[i])", False),
    ],
)  # fmt: skip
def test_keys_are_tiled_only_through_an_online_softmax(between, is_online):
    text = CHAIN.replace("\n", f"; {between}; ").replace("(s[i,j] * v", "(p[i,j] * v")
    sizes = {"i": 8, "j": 256, "d": 2, "e": 2}  # A row of scores does not fit.
    result = es.map(text.replace("; ", "\n"), sizes, levels_of(128), objective="energy", fuse=True)
    assert ("j" in shared_indices(result, "o")) == is_online
    assert len(result.groups) == 2 - is_online


@pytest.mark.parametrize(
    "last",
    [
        "o[i,e] = sum(tanh(s[i,j]) * gate[i,j] * v[j,e])",
        "norm[i] = sum(s[i,j] * s[i,j])\no[i,e] = sum(s[i,j] / sqrt(norm[i]) * v[j,e])",
    ],
)
def test_gates_and_norms_fuse_as_people_write_them(last):
    text, sizes = CHAIN.partition("\n")[0] + "\n" + last, {"i": 8, "j": 8, "d": 2, "e": 2}
    result = es.map(text, sizes, levels_of(1024), objective="energy", fuse=True)
    assert result.dram_values == 4 * 8 * 2 + 8 * 8 * ("gate" in last)


def test_a_sum_between_layers_is_listed_as_skipped():
    text = "s[i,j] = sum(q[i,d] * k[j,d])\nrows[i] = sum(s[i,j])"
    result = es.map(text, {"i": 4, "j": 4, "d": 2}, levels_of(1024), objective="energy", fuse=True)
    assert result.skipped == [{"name": "rows", "operator": "sum", "reason": ""}]
    assert "Skipped:\n  1 sum" in str(result)


def test_remainders_leave_out_no_tile_that_a_lowered_factor_allows():
    text = "h[m,p] = sum(x[c,p+r-1] * a[m,c,r])\ny[n,p] = sum(h[m,p+r-1] * b[n,m,r])"
    sizes, levels = {"m": 6, "p": 22, "c": 13, "n": 7, "r": 3}, levels_of(82, registers=8)
    levels.insert(2, {"name": "Rows", "type": "fanout", "mesh": 4, "fixed": {"M": 4}})
    wide, narrow = (
        es.map(text, sizes, levels, objective="energy", fuse=True, remainders=x)
        for x in (True, False)
    )
    assert wide.lower_bound <= narrow.energy_pj * (1 + 1e-9)


def test_the_command_reports_groups_and_both_totals(tmp_path):
    command = ("map", CHAIN, "i=64", "j=64", "d=8", "e=8", "--fuse")
    text = invoke(*command, "--csv", str(table := tmp_path / "groups.csv")).stdout
    facts = json.loads(invoke(*command, "--json").stdout)
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert (row["layers"], float(row["energy_pj"])) == ("s o", pytest.approx(facts["energy_pj"]))
    assert facts["edp"] == pytest.approx(facts["lower_bound"])
    assert facts["edp"] < facts["unfused"]["edp"]
    assert facts["space"]["fusion"]["buffer"] == "GlobalBuffer"
    for words in ("2 layer(s) in 1 group(s)", "holding s", "unfused", "fused in GlobalBuffer"):
        assert words in " ".join(text.split())
    (path := tmp_path / "fused.json").write_text(json.dumps(facts))
    with pytest.raises(ValueError, match="a fused schedule, which cannot be given back"):
        es.map("MB3", mapping=path)


def test_a_sweep_fuses_on_each_design_and_bits_set_what_fits():
    sizes, sweep = {"i": 16, "j": 16, "d": 2, "e": 2}, {"Buffer.size": ["40B", "2KiB"]}
    options = {"objective": "energy", "fuse": True, "bits": WIDTHS}
    small, large = (
        x.result for x in es.map(CHAIN, sizes, levels_of(8), sweep=sweep, **options).designs
    )
    assert large.dram_values == 4 * 16 * 2 < small.dram_values
    (group,) = small.groups
    held = [x for stage in stages_in(group["schedule"]) for x in stage["holds"]]
    assert 4 * max(x["values"] for x in held if x["tensor"] == "s") <= group["footprint"] <= 40


def test_with_no_time_it_gives_the_layers_apart_and_a_bound():
    result = es.map("bert", {"sequence": 64}, fuse=True, time_limit=0)
    assert len(result.groups) == 8
    assert 0 < result.lower_bound < result.edp == result.unfused["edp"]
    assert "Not proved" in str(result)


def test_a_search_that_fills_its_memory_stops_with_a_bound(monkeypatch):
    monkeypatch.setattr(solving, "MAX_SUBPROBLEMS", 20)
    result = es.map(CHAIN, ATTENTION, levels_of(32768), objective="energy", fuse=True)
    assert not result.optimal
    assert result.lower_bound < 306.6e6 < result.energy_pj
    assert "memory limit" in result.notes[-1]


def test_what_cannot_fuse_says_why():
    sizes = {"i": 4, "j": 4, "d": 2, "e": 2}
    spread = levels_of(64)
    spread.insert(1, {"name": "Array", "type": "fanout", "mesh": 2})
    result = es.map(CHAIN, sizes, spread, fuse=True)
    assert "outside all the fanouts" in result.notes[-1]
    assert (result.optimal, result.space["fusion"], len(result.groups)) == (True, None, 2)
    with pytest.raises(ValueError, match="fusion takes a plain search"):
        es.map(CHAIN, sizes, fuse=True, pad=True)
    with pytest.raises(ValueError, match="layer s: no mapping is legal"):
        es.map(CHAIN, sizes, levels_of(64, registers=2), fuse=True)
