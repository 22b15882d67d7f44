"""What the GPU planner chooses, on problems far too large to emulate."""

import string
from functools import partial
from math import inf, prod

import numpy as np
import pytest
from plans import plan_for
from support import PAIR_ROLES, seeds

from einsmith.bench.suites import suite
from einsmith.export.gpu import gpu_driver
from einsmith.export.interface import make_interface
from einsmith.frontends.formula import make_formula
from einsmith.frontends.presets import in_variant, read_problem
from einsmith.frontends.problem import make_problem, parse_sizes
from einsmith.ir.dtypes import BFLOAT16
from einsmith.planning import tuned
from einsmith.planning.order import Strategy
from einsmith.planning.target import Policy
from einsmith.planning.view import make_view
from einsmith.reports.explanation.plans import explain
from einsmith.targets.gpu.build import sources_of
from einsmith.targets.gpu.devices import CAPABILITIES, MAX_BLOCKS, typical_device
from einsmith.targets.gpu.evidence import evidence_for
from einsmith.targets.gpu.schedule import divisor, flatten


def plan(text, sizes, dtype, target="cuda:sm_90", **policy):
    problem = make_problem(text, parse_sizes(sizes) if isinstance(sizes, str) else sizes)
    return plan_for(problem, dtype, target, Policy(**policy))


def first(*arguments, **options):
    return plan(*arguments, **options).steps[0].schedule


@pytest.mark.parametrize(
    ("dtype", "target", "instruction"),
    [
        ("float64", "cuda:sm_80", "MMA_FLOAT64"),
        ("complex128", "cuda:sm_90", "MMA_FLOAT64"),
        ("float64", "cuda:sm_86", "FMA"),
        ("float32", "cuda:sm_89", "FMA"),
        ("bfloat16", "cuda:sm_80", "MMA_16_BIT"),
        ("float16", "cuda:sm_90", "WGMMA"),
        ("float16", "cuda:sm_120", "MMA_16_BIT"),
        ("float16", "cuda:sm_75", "FMA"),
        ("int8", "cuda:sm_80", "MMA_8_BIT"),
        ("uint8", "cuda:sm_90", "WGMMA"),
        ("int8", "hip:gfx908", "MFMA"),
        ("int16", "cuda:sm_90", "FMA"),
    ],
)
def test_the_instruction_suits_the_type_and_the_card(dtype, target, instruction):
    schedule = first("mk,kn", "m=4096 n=4096 k=4096", dtype, target)
    assert schedule.constants["INSTRUCTION"].member == instruction
    assert all(schedule.tensor_maps)


def test_tf32_only_on_request():
    kinds = [first("mk,kn", "m=999 n=999 k=999", "float32", allows_tf32=x) for x in (False, True)]
    assert [x.constants["INSTRUCTION"].member == "MMA_TF32" for x in kinds] == [False, True]


@pytest.mark.parametrize(
    ("text", "dtype", "ending"),
    [
        ("mk,kn", "bfloat16", "though its matrix instruction has, in a prototype"),
        ("mk,kn", "float16", "though another form of its matrix instruction has, in a prototype"),
        ("km,kn", "bfloat16", "though another form of its matrix instruction has, in a prototype"),
        ("mk,kn", "int32", "has not run on a GPU"),
    ],
)
def test_evidence_claims_only_the_forms_that_ran(text, dtype, ending):
    assert evidence_for(first(text, "m=4096 n=4096 k=4096", dtype)).endswith(ending)


def test_large_products_overlap_their_stores_and_take_tf32_on_wgmma():
    assert first("mk,kn", "m=4096 n=4096 k=1024", "bfloat16").constants["STAGED_BOXES"] == 4
    for text, is_b_first in (("mk,nk", False), ("km,nk", False), ("mk,kn", True)):
        constants = first(text, "m=4096 n=4096 k=4096", "float32", allows_tf32=True).constants
        assert (constants["INSTRUCTION"].member, constants["GIVES_B_FIRST"]) == (
            "WGMMA",
            is_b_first,
        )


@pytest.mark.parametrize(
    ("text", "sizes", "copies"),
    [
        ("bfae,cedf->dcba", dict.fromkeys("abcdef", 72), 1),
        ("bfea,ecdf->dcba", dict.fromkeys("abcdef", 72), 0),
        ("bfae,cedf->dcba", dict.fromkeys("abcdef", 16), 0),
        ("mk,kn", dict.fromkeys("mnk", 7001), 2),
        ("ikb,kjb->ijb", dict.fromkeys("ijkb", 192), 3),
    ],
)
def test_an_operand_is_copied_only_where_that_pays(text, sizes, copies):
    assert len(plan(text, sizes, "bfloat16").launches) == 1 + copies
    if copies:
        limited = Strategy(memory_limit=10**6)
        assert len(plan(text, sizes, "bfloat16", strategy=limited).launches) == 1


def test_a_step_that_was_tuned_as_it_lies_is_not_copied(tmp_path, monkeypatch):
    case = "bfae,cedf->dcba", dict.fromkeys("abcdef", 72), "bfloat16"
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path))
    with tuned.watching() as watch:
        plan(*case, strategy=Strategy(memory_limit=10**6))
    ((_, choice),) = watch.choices.values()
    tuned.save(choice, choice.neighbours({})[1], 1.1)
    assert len(plan(*case).launches) == 1


@pytest.mark.parametrize("which", ["input-grad", "filter-grad"])
def test_gradients_with_channels_first_copy_whole_vectors(which):
    layer = read_problem("conv", parse_sizes("n=64 c=128 m=128 h=56 w=56 r=3 s=3 pad=1"))
    planned = plan_for(in_variant(layer, which, "channels-first"), "bfloat16", "cuda:sm_90")
    (constants,) = (x.schedule.constants for x in planned.launches if x.route == "hopper")
    assert [constants[f"Operand{x}"]["VECTOR"] for x in "AB"] == [8, 8]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("text", ["ij,jk,kl->il", "ij,j,jk->ik", "ijx,jk->ik"])
def test_a_16_bit_chain_stays_on_the_16_bit_instructions(text, dtype):
    sizes = {x: 4 if x == "x" else 4096 for x in filter(str.isalpha, text)}
    assert {x.route for x in plan(text, sizes, dtype).launches} == {"hopper", "stream"}


def test_halves_have_no_padding_where_a_window_would_read_it():
    text = "t[n,m,w] = relu(sum(x[n,c,w] * f[m,c]))\ny[n,k,w] = sum(t[n,m,w+s-1] * g[k,m,s])"
    task = make_formula(text, {"n": 512, "c": 64, "m": 128, "k": 128, "w": 60, "s": 3})
    layouts = plan_for(task, "bfloat16", "cuda:sm_90").layouts
    assert layouts["t'halves"].shape == (512, 128, 60, 2)


@seeds(2, 60)
def test_candidates_that_are_not_priced_would_not_have_won(seed):
    rng = np.random.default_rng(seed)
    text = rng.choice(["ik,kj->ij", "bki,jbk->bji", "aki,jbk->abij", "kai,bkj->jaib"])
    sizes = {
        x: int(2 ** rng.uniform(1, 4 if x in "ab" else 12)) for x in sorted({*text} - {*",->"})
    }
    dtype = rng.choice(["bfloat16", "int8", "float32", "complex64"])
    card = rng.choice(["cuda:sm_80", "cuda:sm_90", "hip:gfx942"])
    planned = plan(str(text), sizes, str(dtype), str(card), allows_tf32=True)
    for step in planned.launches:
        view = make_view(step.statement, planned.sizes, planned.layouts)
        rank = partial(planned.target.rank, step.statement, view, planned.layouts, True)
        assert rank(inf)[0][0].estimate == rank()[0][0].estimate


def test_a_wide_result_gets_no_halves():
    assert len(plan("ij,j,jk->ik", "i=4096 j=4096 k=4096", "float32").launches) == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_attention_and_small_chains_hold_no_intermediate(dtype):
    cases = dict(suite("attention", 0))
    chain = make_problem("bij,bjk,bkl->bil", {"b": 20_000} | dict.fromkeys("ijkl", 32))
    for problem in (cases["long"], cases["causal"], chain):
        planned = plan_for(problem, dtype, "cuda:sm_90")
        held = {x.tensor for y in planned.launches for x in y.statement.outputs} - {"out"}
        assert planned.launches[-1].route == "cascade"
        assert sum(planned.layouts[name].bytes for name in held) < 10_000
    assert "our cascade kernel" in str(explain(planned))


def test_an_export_with_run_time_extents_has_the_kernel_of_a_call():
    problem, device = make_problem("mk,kn", dict.fromkeys("mnk", 4096)), typical_device(90)
    driver = gpu_driver(make_interface(problem, BFLOAT16, device, "f", True), Policy())
    typical, general = (x.step.schedule for x in driver.launches)
    assert typical.constants == first("mk,kn", problem.sizes, "bfloat16").constants
    assert (general.family, general.is_wide, general.conditions) == ("hopper", True, ())


def test_tensors_that_disagree_each_get_a_run():
    schedule = first("dabfe,fc->edcba", "a=48 b=32 c=24 d=32 e=48 f=32", "bfloat16")
    assert [digit[0] for digit in schedule.facts["columns"].split()[:2]] == ["e", "a"]
    assert (schedule.constants["OperandB"]["VECTOR"], schedule.constants["RESULT_VECTOR"]) == (8, 8)


def test_thin_problems_stream_and_long_sums_split():
    assert first("ij,j", "i=9000 j=9000", "float32").family == "stream"
    assert first("ij,ij->ji", "i=9000 j=9000", "float32").family == "stream"
    assert first("ik,jk", "i=64 j=64 k=999999", "float64").k_splits > 32


def test_small_shapes_share_a_few_kernels():
    rng = np.random.default_rng(0)
    sizes = [dict(zip("abcde", map(int, rng.integers(2, 12, 5)), strict=True)) for _ in range(60)]
    texts = ["abc,cde->abde", "acb,dbe->cade", "abcd,ebd->aec"] * 20
    sources = {
        x for case in zip(texts, sizes, strict=True) for x in sources_of(plan(*case, "float32"))
    }
    assert len(sources) <= 8


def test_offsets_are_wide_only_where_they_must_be():
    assert not first("mk,kn", "m=30000 n=30000 k=64", "bfloat16").is_wide
    assert first("mk,kn", "m=50000 n=50000 k=64", "bfloat16").is_wide
    assert first("i,i->i", "i=5000000000", "float16").is_wide


def test_division_by_multiplying_is_exact():
    rng = np.random.default_rng(0)
    for value in [1, 2, 3, 7, 2**30, 2**31 - 1, *map(int, 2 ** rng.uniform(0, 31, 300))]:
        _, multiplier, shift = divisor(value).values()
        for number in (0, value - 1, value, 2**31 - 1, (2**31 - 1) // value * value - 1):
            assert ((number * (multiplier % 2**32) >> 32) + number) >> shift == number // value


def check_launchable(planned):
    for step in planned.steps:
        schedule = step.schedule
        assert 0 < schedule.blocks <= MAX_BLOCKS
        assert schedule.shared_bytes <= schedule.device.block_shared_bytes
        assert max(map(abs, flatten(schedule.shape))) <= 2 ** (63 if schedule.is_wide else 31)
    assert explain(planned).data["predicted_seconds"] > 0


@seeds(1, 12)
def test_any_problem_gets_a_plan_that_can_be_launched(seed):
    rng = np.random.default_rng(seed)
    types = ["float64", "float32", "bfloat16", "complex64", "complex128", "int8"]
    for _ in range(60):
        labels = string.ascii_lowercase[: rng.integers(1, 14)]
        sizes = {x: round(2 ** rng.uniform(0, min(22, 60 / len(labels)))) for x in labels}
        roles = [PAIR_ROLES[rng.integers(len(PAIR_ROLES))] for _ in labels]
        tensors = [
            [x for x, role in zip(labels, roles, strict=True) if t in role] for t in range(3)
        ]
        if max(prod(sizes[x] for x in tensor) for tensor in tensors) < 2**36:
            text = "{},{}->{}".format(*("".join(rng.permutation(x)) for x in tensors))
            check_launchable(
                plan(text, sizes, rng.choice(types), f"cuda:sm_{rng.choice(CAPABILITIES)}")
            )


def test_networks_of_many_short_indices_get_plans():
    for _, problem in suite("irregular", 0)[-12:]:
        check_launchable(plan(str(problem.subscripts), problem.sizes, "float32"))
