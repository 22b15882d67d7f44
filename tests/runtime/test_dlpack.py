"""Arrays that offer DLPack go in without a copy, and come back as their own kind."""

import gc
import sys
import types
import weakref

import numpy as np
import pytest
from support import small_integers

import einsmith as es
from einsmith.runtime import arrays

rng = np.random.default_rng(0)


class Bare:
    """Offers DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Standard(Bare):
    """Belongs to a library that follows the array API."""

    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=lambda x: Standard(np.from_dlpack(x)))


class Old(Bare):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class OnMetal(Bare):
    def __dlpack_device__(self):
        return 8, 0


def address(array):
    return array.__array_interface__["data"][0]


@pytest.mark.parametrize("kind", [Bare, Standard, Old])
def test_any_strides_are_read_in_place(kind):
    a = small_integers(rng, (40, 30), "float32")[::-2, 1::3].T
    read = arrays.adopt(kind(a), "a").array
    assert (address(read), read.strides) == (address(a), a.strides)
    result = es.einsum("ij,kj", kind(a), a)
    assert type(result) is (Standard if kind is Standard else np.ndarray)
    assert np.array_equal(np.from_dlpack(result), a @ a.T)
    assert np.array_equal(np.from_dlpack(es.transpose(kind(a))), a.T)
    assert es.einsum_path("ij->i", kind(a))[0] == ["einsum_path", (0,)]


def test_a_library_is_found_by_its_module(monkeypatch):
    kind = type("Array", (Bare,), {"__module__": "library.core"})
    library = types.SimpleNamespace(from_dlpack=lambda x: kind(np.from_dlpack(x)))
    monkeypatch.setitem(sys.modules, "library", library)
    result = es.tensordot(np.ones(3), kind(np.ones(3)), 1)
    assert (type(result), result.array.shape, result.array) == (kind, (), 3)


def test_every_result_is_aligned():
    program = es.compile("y[i] = 2 * a[i]", {"i": 4}, dynamic=True)
    for size in range(1, 12):
        a = np.ones(size)
        for given in a, Standard(a):  # NumPy's plan is there first
            results = (
                es.einsum("i,j", given, a),
                program(a=given),
                es.conv(a[None], Standard(a[None, None])),
            )
        assert [address(x.array) % 64 for x in results] == [0, 0, 0]


def test_out_and_read_only_memory():
    a, out = np.ones((3, 3)), Standard(np.ones((3, 3)))
    a.flags.writeable = False
    assert es.contract("ij,jk", Standard(a), a, beta=1, out=out) is out
    assert es.compile("y[i,j] += a[i,j]", {"i": 3, "j": 3})(y=out, a=Bare(a)) is out
    assert (out.array == 5).all()
    with pytest.raises(ValueError, match="out is read-only"):
        es.einsum("ij->ji", out, out=Standard(a))


def test_an_operand_is_let_go():
    a = np.ones((30, 30))
    is_alive = weakref.ref(a)
    es.einsum("ij,jk", Standard(a), Standard(a))
    es.conv(Standard(a), Standard(a[..., None]))
    del a
    gc.collect()
    assert not is_alive()


def test_bfloat16_with_no_help_from_numpy():
    torch = pytest.importorskip("torch")

    class Wrapped(Bare):
        def __array_namespace__(self):
            return types.SimpleNamespace(from_dlpack=lambda x: Wrapped(torch.from_dlpack(x)))

    a = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    result = es.einsum("ij,kj", Wrapped(a), Wrapped(a)).array
    assert result.dtype == a.dtype
    assert torch.equal(result, a @ a.T)


def test_what_cannot_be_read_or_returned():
    a = np.ones(3)
    with pytest.raises(TypeError, match=r"operand 1 is on a device \(Metal\) that einsmith cannot"):
        es.einsum("i,i", a, OnMetal(a))
    with pytest.raises(TypeError, match="operand 0 cannot be read through DLPack"):
        es.einsum("i->", Bare(a.astype(">f8")))
    with pytest.raises(TypeError, match="DLPack cannot hold a result of dtype object"):
        es.einsum("i,i->i", Standard(a), a.astype(object))


@pytest.mark.parametrize("base", [OnMetal, Bare])
def test_asarray_serves_where_dlpack_fails(base):
    class Convertible(base):
        def __array__(self, dtype=None, copy=None):
            return self.array

    assert es.einsum("i->", Convertible(np.ones(3, ">f8"))) == 3


def test_what_only_numpy_reads(tmp_path):
    a = np.arange(4.0).reshape(2, 2)
    for given in a.tolist(), np.ma.array(a), a.view(np.recarray), memoryview(a):
        result = es.einsum("ij,jk", given, given)
        assert type(result) is np.ndarray
        assert np.array_equal(result, a @ a)
    assert type(es.einsum(",", np.float32(2), np.float32(3))) is np.float32
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file["a"] = a
        assert np.array_equal(es.einsum("ij,jk", file["a"], a), a @ a)
        assert np.array_equal(es.einsum("ij->ji", file["a"]), a.T)


def test_pandas():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    assert es.einsum("ij,i->j", frame, frame["a"]).tolist() == [5, 11]
