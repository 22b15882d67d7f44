"""Finding compilers, and the disk cache."""

import importlib.util
import os
import platform
import re
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python

import einsmith as es
from einsmith.targets.cpu.machine import this_machine
from einsmith.targets.cpu.source import KernelKey, kernel_source
from einsmith.toolchain import compilers
from einsmith.toolchain.cache import Cache
from einsmith.toolchain.errors import BuildError
from einsmith.toolchain.libraries import load_library

IS_X86 = platform.machine() == "x86_64"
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


@pytest.fixture
def choose_compiler(monkeypatch):
    def choose(command):
        monkeypatch.setenv("EINSMITH_CC", command)
        compilers.find_compilers.cache_clear()

    yield choose
    compilers.find_compilers.cache_clear()


def answer(value=42, source=SOURCE, cpu="some cpu"):
    return load_library(source, [f"-DANSWER={value}"], cpu).answer()


def test_the_key_covers_source_flags_compiler_and_cpu(cache, builds, monkeypatch):
    assert (answer(), answer(), len(builds)) == (42, 42, 1)
    assert (answer(7), answer(source=SOURCE + "\n"), answer(cpu="other")) == (7, 42, 42)
    monkeypatch.setattr(compilers.Compiler, "identity", "a newer compiler")
    count = 4 if IS_X86 else 5  # there the flags say which processors run it
    assert (answer(), len(builds), len(cache.entries())) == (42, count, count)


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
    def contract(size):
        a = np.ones((size, size + 1, size + 2))
        return es.einsum("abc,abd->dc", a, a).max() + es.einsum("abc,abc->ca", a, a).max()

    contract(30)
    builds.clear()
    assert [contract(n) for n in range(7, 60, 4)] == [(n + 1) ** 2 for n in range(7, 60, 4)]
    assert not builds


@pytest.mark.parametrize(
    ("compiler", "remedy"),
    [
        (None, "install gcc"),
        ("false", "set EINSMITH_CC"),
        ("no-such-compiler", "correct or unset it"),
        ('"gcc', "correct or unset it"),
    ],
)
def test_without_a_compiler_numpy_answers_after_one_warning(compiler, remedy, cache, tmp_path):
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
    assert remedy in warned
    assert ("install" in warned) == (compiler is None)


@pytest.mark.parametrize("compiler", ["", "false", "no-such-compiler"])
def test_a_warm_cache_serves_a_node_with_no_compiler(compiler, cache, choose_compiler, monkeypatch):
    answer(cpu="the login node")
    choose_compiler(compiler)
    if not compiler:
        monkeypatch.setenv("PATH", "")
        monkeypatch.setitem(sys.modules, "ziglang", None)
    assert answer(cpu="a compute node" if IS_X86 else "the login node") == 42
    with pytest.raises(BuildError):
        answer(7, cpu="the login node")


def test_an_entry_built_with_the_users_flags_serves_only_with_them(cache, choose_compiler):
    choose_compiler("cc -DMINE")
    answer()
    choose_compiler("no-such-compiler")
    with pytest.raises(BuildError):
        answer()


def script(folder, text):
    """A compiler that first runs `text`."""
    path = folder / "wrapped-cc"
    path.write_text(f'#!/bin/sh\n{text}\nexec cc "$@"\n')
    path.chmod(0o700)
    return str(path)


@pytest.mark.parametrize("handler", ["signal.default_int_handler", "lambda *_: None"])
def test_ctrl_c_during_the_first_compile(handler, cache, tmp_path):
    """As a terminal does, the signal goes to the whole group, once both compilers have started."""
    (started := tmp_path / "started").mkdir()
    code = f"""
        import contextlib, os, signal, sys, threading, time, numpy as np, einsmith as es
        from einsmith.runtime.cpu import native
        os.setpgrp()
        signal.signal(signal.SIGINT, {handler})

        def press_ctrl_c():
            while len(os.listdir("{started}")) < 2:
                time.sleep(0.01)
            open("{tmp_path}/pressed", "w").close()
            os.killpg(0, signal.SIGINT)

        # What the kernel does is no matter here, and a real one takes seconds to build.
        stub = "#pragma GCC visibility push(default)\\nvoid table_bytes() {{}} void prepare() {{}}"
        native.kernel_source = lambda key: stub
        key = native.KernelKey("gemm", (np.dtype(float),) * 3, native.this_machine().isa)
        threading.Thread(target=press_ctrl_c).start()
        with contextlib.suppress(KeyboardInterrupt):
            native.load_kernels([key])
        for thread in threading.enumerate()[1:]:
            thread.join()
        native.load_kernels([key])
    """
    wait = f"[ -e {tmp_path}/pressed ] || {{ : > {started}/$$; exec sleep 60; }}"
    run_python(code, EINSMITH_CC=script(tmp_path, wait))
    assert len(cache.entries()) == 2


@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        ("ld: final link failed: No space left on device", "free some disk space"),
        ("Fatal error: can't close kernel.o: Disk quota exceeded", "free some disk space"),
        ("cc: fatal error: Killed signal terminated program cc1", "more memory"),
        ("fatal error: stdint.h: No such file or directory", "set EINSMITH_CC"),
    ],
)
def test_a_failure_names_its_own_cause(message, remedy, cache, choose_compiler, tmp_path):
    choose_compiler(script(tmp_path, f'echo "{message}" >&2; echo "error: gave up" >&2; exit 1'))
    with pytest.raises(BuildError, match=remedy) as caught:
        answer()
    assert "install" not in str(caught.value)
    assert message in str(caught.value) or remedy == "set EINSMITH_CC"


def test_a_full_folder_is_passed_over(cache, choose_compiler, tmp_path):
    full = 'echo "No space left on device" >&2; exit 1'
    choose_compiler(script(tmp_path, f'case "$TMPDIR" in {cache.folder}/*) ;; *) {full};; esac'))
    assert answer() == 42
    assert len(list(cache.folder.iterdir())) == 1


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="ziglang is not installed")
def test_ziglang_stands_in_for_a_missing_compiler(tmp_path):
    variables = {"PATH": tmp_path, "EINSMITH_CC": None, "EINSMITH_CACHE_DIR": tmp_path}
    assert not run_python(MULTIPLY, **variables).stderr


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_clang(cache):
    assert not run_python(MULTIPLY, EINSMITH_CC="clang").stderr


@pytest.mark.parametrize("family", ["gemm", "stream", "direct"])
def test_the_kernels_ask_gcc_8_for_no_later_built_in_function(family):
    """Where `gcc-8` is installed, the slow tests also run every candidate as it builds them."""
    key = KernelKey(family, (np.dtype("float16"),) * 3, this_machine().isa)
    command = ["cc", "-E", "-w", "-U__clang__", "-D__GNUC__=8", *key.isa.flags, "-xc", "-"]
    seen = subprocess.check_output(command, input=kernel_source(key), text=True)
    assert not re.findall(r"__builtin_(?:convertvector|shufflevector|assoc_barrier)|_Float16", seen)
