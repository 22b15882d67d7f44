"""Where `torch.einsum` and `numpy.einsum` differ, tensors follow PyTorch and arrays NumPy."""

import random
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tensors import assert_same, integers, torch

import einsmith as es
from einsmith.runtime.torch_state import OLDEST, torch_state

ROOT = Path(__file__).parents[2]
SMALL = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32]


def test_bytes_and_bools_are_counted():
    images, mask = torch.full((2, 3, 4), 255, dtype=torch.uint8), torch.ones(2, 300, dtype=bool)
    for _ in range(2):  # the second call takes a shortcut
        assert_same(es.einsum("nhw->n", images), torch.tensor([3060] * 2))
        assert_same(es.einsum("bt->b", mask), torch.tensor([300] * 2))
    assert_same(es.contract("bt->b", mask, alpha=2, order="F"), torch.tensor([600] * 2))
    mask = mask[:, :5]
    assert_same(es.einsum("bt,bt->b", mask, mask), torch.tensor([5] * 2))
    assert_same(es.tensordot(mask, mask, 2), torch.tensor(10))
    assert_same(es.einsum("bt,b->b", mask, np.ones(2, bool)), torch.tensor([5] * 2))
    assert_same(torch.vmap(partial(es.einsum, "hw->"))(images), torch.tensor([3060] * 2))
    assert es.einsum("nhw->n", images.to("meta")).dtype == torch.int64


@pytest.mark.slow
@pytest.mark.parametrize("dtype", SMALL)
def test_large_sums(dtype):
    x = torch.randint(0, 2**31, (3, 70, 70), generator=torch.Generator().manual_seed(0)).to(dtype)
    assert_same(es.einsum("nhw->n", x), torch.einsum("nhw->n", x))
    assert_same(es.einsum("nhw,mh->nm", x, x[0]), torch.einsum("nhw,mh->nm", x.long(), x[0].long()))


def test_a_chosen_type_and_numpy_arrays_keep_their_meaning():
    mask = torch.ones(2, 3, dtype=bool)
    assert_same(es.einsum("bt->b", mask, dtype=torch.bool), mask[:, 0])
    assert_same(
        es.einsum("bt->b", mask, out=torch.empty(2, dtype=torch.int16)), mask.sum(1).short()
    )
    for array in np.ones((2, 3), bool), np.full((2, 3), 200, np.uint8):
        np.testing.assert_array_equal(
            es.einsum("bt->b", array), np.einsum("bt->b", array), strict=True
        )


def test_a_saved_operator_keeps_its_type():
    import einsmith.pytorch.operators  # noqa: F401

    x = torch.full((2, 3), 200, dtype=torch.uint8)
    result = torch.ops.einsmith.product(x, x[:, 0], "ab,a->a", torch.uint8, False)
    assert_same(result, (x.sum(1) * 200).to(torch.uint8))


def test_64_bits_of_either_sign_stay_exact():
    large = torch.tensor([2**62 + 1, 2], dtype=torch.uint64)
    assert es.einsum("i->", large).item() == 2**62 + 3
    assert_same(es.einsum("i,j->", large, torch.tensor([-1])), torch.tensor(-(2**62) - 3))


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_integers_are_right_wherever_torch_einsum_is(count):
    rng, generator = random.Random(count), torch.Generator().manual_seed(count)
    compared = 0
    for _ in range(count):
        sizes = {x: rng.choice([0, 1, 2, 2, 3, 3]) for x in "ijk"}
        inputs = [
            "".join(rng.choices("ijk", k=rng.randint(0, 3))) for _ in range(rng.randint(1, 3))
        ]
        labels = sorted(set("".join(inputs)))
        text = f"{','.join(inputs)}->{''.join(rng.sample(labels, rng.randint(0, len(labels))))}"
        dtypes, operands = rng.choices([*SMALL, torch.int64], k=rng.randint(1, 2)), []
        for own in inputs:
            extents = sizes | {x: 1 for x in own if rng.random() < 0.15}
            values = torch.randint(-99, 200, [extents[x] for x in own], generator=generator)
            operands.append(values.to(rng.choice(dtypes)))
        try:
            theirs = torch.einsum(text, *operands)
        except RuntimeError:
            continue
        exact = torch.einsum(text, *[x.long() for x in operands])
        ours = es.einsum(text, *operands)
        assert_same(torch.vmap(partial(es.einsum, text))(*[x[None] for x in operands])[0], ours)
        assert_same(ours, exact.to(ours.dtype))
        if torch.equal(theirs.long(), exact):
            assert_same(ours.long(), exact)
        if all(1 not in x.shape and x.numel() and x.ndim for x in operands):
            assert ours.dtype == theirs.dtype, text
            compared += 1
    assert compared > count / 30


def test_operands_in_one_list():
    a, b = integers((2, 3), (3, 4))
    assert_same(es.einsum("ij,jk", [a, b]), a @ b)
    assert_same(es.contract("ij,jk", (a, b), alpha=2), 2 * a @ b)
    assert_same(es.einsum("ij->j", [a]), a.sum(0))
    assert_same(es.einsum("...j->...", [a]), a.sum(1))
    assert es.einsum_path("ij,jk", [a, b])[0] == ["einsum_path", (0, 1)]
    es.einsum("ij,jk->", [a.requires_grad_(), b]).backward()
    assert_same(a.grad, b.sum(1).expand(2, 3))
    with pytest.raises(ValueError, match="name 3 operands, but the call has 2"):
        es.einsum("ij,jk,kl", [a, b])


def test_a_list_is_still_one_array_to_numpy():
    for x in np.arange(3.0), torch.arange(3.0):
        assert es.einsum("ij->j", [x, x]).tolist() == [0, 2, 4]
        assert es.einsum("ij->j", [x]).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="name 2 operands, but the call has 1"):
        es.einsum("i,i", [np.ones(3), np.ones(3)])


@pytest.mark.parametrize("dims", [0, 1, 2, ([0], [1]), torch.tensor([1]), torch.tensor([[0], [1]])])
def test_tensordot_takes_dims(dims):
    a, b = integers((3, 3), (3, 3))
    assert_same(es.tensordot(a, b, dims=dims), torch.tensordot(a, b, dims=dims))


def test_axes_and_dims_together_are_refused():
    with pytest.raises(TypeError, match="give only one"):
        es.tensordot(np.ones(3), np.ones(3), 1, dims=0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(backend):
    def layer(library, x, mask):
        product = library.tensordot(library.einsum("ij,kj", [x, x]), x, dims=1)
        return product, library.einsum("bt->b", [mask])

    compiled = torch.compile(partial(layer, es), fullgraph=True, backend=backend)
    for n in 3, 5, 8:
        (x,) = integers((n, 300))
        assert_same(compiled(x, x != 0), layer(torch, x, x != 0))


def test_an_older_pytorch_is_refused_but_arrays_still_work(monkeypatch):
    x = torch.ones(1, 1, 3)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1+cpu"))
    torch_state.cache_clear()
    for function in partial(es.einsum, "nci,mci"), es.conv, es.tensordot:
        with pytest.raises(RuntimeError, match=rf"needs PyTorch {OLDEST} .* this is 2\.5\.1"):
            function(x, x)
    assert es.contract("i,i", np.ones(3), np.ones(3), alpha=2) == 6
    assert f"PyTorch {OLDEST} or later" in (ROOT / "docs/frameworks.md").read_text()


def test_private_names_of_pytorch_are_in_one_file():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._(?!_|check\b)")  # `_check` is documented
    files = [
        *(ROOT / "src/einsmith").glob("pytorch/*.py"),
        *ROOT.glob("src/einsmith/runtime/**/*.py"),
    ]
    users = {x.name for x in files if private.search(re.sub('".*"', "", x.read_text()))}
    assert users == {"torch_state.py"}
