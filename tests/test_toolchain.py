"""Finding compilers, and the disk cache."""

import importlib.util
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

from einsmith.toolchain import compilers
from einsmith.toolchain.cache import Cache
from einsmith.toolchain.libraries import load_library

SOURCE = '__attribute__((visibility("default"))) int answer(void) { return ANSWER; }'
MULTIPLY = """
    import numpy as np, einsmith as es
    a = np.arange(3000.0).reshape(30, 100)
    assert np.array_equal(es.einsum("ik,jk", a, a), a @ a.T)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path / "cache"))
    return Cache(tmp_path / "cache")


@pytest.fixture
def builds(monkeypatch):
    """Grows by one with each compilation."""
    seen, build = [], compilers.Compiler.build
    monkeypatch.setattr(compilers.Compiler, "build", lambda *x: (seen.append(x), build(*x)))
    return seen


def answer(value=42, source=SOURCE, cpu="some cpu"):
    return load_library(source, [f"-DANSWER={value}"], cpu).answer()


def test_the_key_covers_source_flags_compiler_and_cpu(cache, builds, monkeypatch):
    assert (answer(), answer(), len(builds)) == (42, 42, 1)
    assert (answer(7), answer(source=SOURCE + "\n"), answer(cpu="other")) == (7, 42, 42)
    monkeypatch.setattr(compilers.Compiler, "identity", "a newer compiler")
    assert (answer(), len(builds), len(cache.entries())) == (42, 5, 5)


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:999] + b"?!" + x[1001:]],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_entry_is_rebuilt(cache, builds, damage):
    answer()
    ((path, _),) = cache.entries()
    damaged = damage(path.read_bytes())
    path.unlink()  # this process has the file mapped
    path.write_bytes(damaged)
    assert (answer(), answer(), len(builds)) == (42, 42, 2)


def test_an_entry_under_another_name_is_not_used(cache):
    cache.store("one", b"code").rename(cache.store("two", b"other code"))
    assert cache.find("two") is None


def test_the_cache_is_private(cache, builds):
    answer()
    ((path, _),) = cache.entries()
    assert [stat.S_IMODE(x.stat().st_mode) for x in (cache.folder, path)] == [0o700, 0o600]
    cache.folder.chmod(0o777)
    assert (answer(), len(builds)) == (42, 2)


def test_a_folder_that_vanishes_or_cannot_be_made(cache):
    answer()
    shutil.rmtree(cache.root)
    assert (answer(1), len(cache.entries())) == (1, 1)
    shutil.rmtree(cache.root)
    cache.root.write_text("in the way")
    assert answer(2) == 2


def test_the_least_recently_used_entries_make_room(tmp_path):
    cache = Cache(tmp_path, max_bytes=3500)
    for age, key in enumerate("abc"):
        os.utime(cache.store(key, bytes(1000)), (age, age))
    cache.find("a")
    cache.store("d", bytes(1000))
    assert [key for key in "abcd" if cache.find(key)] == ["a", "c", "d"]


def test_processes_that_race_to_fill_one_cache(cache):
    code = f"""
        from einsmith.toolchain.libraries import load_library
        for value in range(5):
            assert load_library({SOURCE!r}, [f"-DANSWER={{value}}"], "").answer() == value
    """
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_python, [code] * 4))
    assert len(list(cache.folder.iterdir())) == 5


def test_a_new_shape_compiles_nothing(builds):
    import numpy as np

    import einsmith as es

    def contract(size):
        a = np.ones((size, size + 1, size + 2))
        return es.einsum("abc,abd->dc", a, a).max() + es.einsum("abc,abc->ca", a, a).max()

    contract(30)
    builds.clear()
    assert [contract(n) for n in range(7, 60, 4)] == [(n + 1) ** 2 for n in range(7, 60, 4)]
    assert not builds


@pytest.mark.parametrize("compiler", [None, "false", "no-such-compiler", '"gcc'])
def test_without_a_compiler_numpy_answers_after_one_warning(compiler, tmp_path):
    code = """
        import sys, warnings, numpy as np, einsmith as es
        sys.modules["ziglang"] = None
        warnings.simplefilter("always")
        es.set_num_threads(2)
        for shape in [(30, 100), (4, 300_000)]:
            a = np.arange(np.prod(shape)).reshape(shape) % 3 + 1j
            out = np.ones((len(a),) * 2, complex)
            es.contract("ik,jk", a, a, alpha=2, beta=3, conj=(True, False), out=out)
            assert np.array_equal(out, 2 * a.conj() @ a.T + 3)
            assert np.array_equal(es.einsum("ik,jk,jl", a, a, a[:, :2]), a @ a.T @ a[:, :2])
        assert "NumPy runs" in es.compile("i,i", {"i": 3}).explain()
        half = np.ones((2, 5000), np.float16)
        assert es.einsum("ik,jk", half, half).tolist() == [[5000] * 2] * 2
    """
    path = os.environ["PATH"] if compiler else tmp_path
    warned = run_python(code, PATH=path, EINSMITH_CC=compiler).stderr
    assert warned.count("RuntimeWarning: einsmith answers through NumPy") == 1
    assert "pip install ziglang" in warned


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="ziglang is not installed")
def test_ziglang_stands_in_for_a_missing_compiler(tmp_path):
    assert not run_python(MULTIPLY, PATH=tmp_path, EINSMITH_CC=None).stderr


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_clang():
    assert not run_python(MULTIPLY, EINSMITH_CC="clang").stderr
