"""symmray's abelian arrays as operands, beside symmray's own results."""

import numpy as np
import pytest
from support import seeds

import einsmith as es

sr = pytest.importorskip("symmray")


def drawn(rng, symmetry, indices, dtype="float64"):
    """It has a random charge, and lacks some of the blocks that it could have."""
    kind = sr.utils.get_array_cls(symmetry)
    signed = [
        kind.static_symmetry.sign(rng.permutation(list(x.charges)).tolist()[0], x.dual)
        for x in indices
    ]
    array = kind.random(indices, kind.static_symmetry.combine(*signed), seed=rng, dtype=dtype)
    for sector in array.sectors[1:]:
        if rng.random() < 0.3:
            array.del_block(sector)
    return array.sync_charges()


def index(rng, symmetry):
    charges = {"Z2": [0, 1], "U1": [-1, 0, 1, 2]}[symmetry]
    return sr.BlockIndex({x: int(rng.integers(1, 6)) for x in charges}, rng.random() < 0.5)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    ours.check()
    assert (ours.charge, ours.duals, ours.label) == (theirs.charge, theirs.duals, theirs.label)
    assert [x.chargemap for x in ours.indices] == [x.chargemap for x in theirs.indices]
    assert set(ours.sectors) == set(theirs.sectors)
    ours.test_allclose(theirs)


@seeds(2, 100)
@pytest.mark.parametrize("symmetry", ["Z2", "U1"])
def test_products_are_symmrays(seed, symmetry):
    rng = np.random.default_rng(seed)
    i, j, k, m, n = (index(rng, symmetry) for _ in range(5))
    a, b = drawn(rng, symmetry, [i, j, k]), drawn(rng, symmetry, [k.conj(), m, j.conj(), n])
    axes = (1, 2), (2, 0)
    for _ in "twice":
        assert_same(es.tensordot(a, b, axes), sr.tensordot(a, b, axes, mode="blockwise"))
    assert_same(es.einsum("ijk->kij", a), sr.einsum("ijk->kij", a))
    es.einsum("ijk,kmjn,ipq->qnmp", a, b, a.conj()).test_allclose(
        sr.tensordot(sr.tensordot(a, b, axes), a.conj(), ((0,), (0,))).transpose((3, 1, 0, 2))
    )
    z = drawn(rng, symmetry, [i, j, k], "complex64")
    assert es.contract("ijk,ijk", z, z, conj=(True, False)) == pytest.approx(z.norm() ** 2, 1e-5)


@pytest.mark.slow
def test_fused_indices_singular_values_and_other_storage():
    rng = np.random.default_rng(0)
    a = sr.U1Array.random([index(rng, "U1") for _ in range(4)], seed=rng)
    matrix = a.fuse((0, 1), (2, 3))
    gram = es.tensordot(matrix, matrix.conj(), ((1,), (1,)))
    gram.unfuse_all().test_allclose(sr.tensordot(a, a.conj(), ((2, 3), (2, 3))))
    u, s, v = sr.linalg.svd(matrix)
    es.einsum("ij,j,jk->ik", u, s, v).test_allclose(matrix)
    es.einsum("j,j->j", s, s).test_allclose(s * s)
    flat = sr.Z2Array.random([sr.BlockIndex({0: 3, 1: 3})] * 3, seed=rng).to_flat()
    for x in (a.to_packed(), flat):
        ours, theirs = (f(x, x.conj(), ((0,), (0,))) for f in (es.tensordot, sr.tensordot))
        assert_same(ours.to_blocksparse(), theirs.to_blocksparse())
        assert type(ours) is type(x)
    assert "products" in es.explain("ij,kj->ik", matrix, matrix, conj=(False, True))


def test_what_is_refused():
    out, back = (sr.BlockIndex({0: 2, 1: 2}, dual) for dual in (False, True))
    a = sr.U1Array.random([out, back])
    with pytest.raises(TypeError, match="operand 0 is fermionic"):
        es.einsum("ij,jk", *[sr.U1FermionicArray.random([out, back])] * 2)
    with pytest.raises(ValueError, match="exactly one of them must be dual"):
        es.einsum("ij,kj", a, a)
    with pytest.raises(ValueError, match="does not conserve the charge"):
        es.einsum("ij,ij->ij", a, a)
    with pytest.raises(ValueError, match="charge 1 has size 3 on axis 0 of operand 1, but 2"):
        es.tensordot(a, sr.U1Array.random([sr.BlockIndex({0: 2, 1: 3}), back]), 1)
    with pytest.raises(TypeError, match="operand 1 has no charges"):
        es.einsum("ij,j", a, np.ones(4))
    x, y = (sr.U1Array.random([out, back, out, back]) for _ in "xy")
    x.del_block((0, 0, 0, 0)), x.del_block((0, 0, 1, 1))
    y.del_block((1, 1, 0, 0)), y.del_block((1, 1, 1, 1))
    with pytest.raises(ValueError, match="fused from different blocks"):
        es.einsum("fij,fkl", x.fuse((0, 1)), y.fuse((0, 1)).conj())
