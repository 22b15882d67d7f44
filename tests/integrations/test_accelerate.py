"""`accelerate` on NumPy and the libraries above it, with the host itself as the reference."""

import inspect
import os
import pickle
import platform
import subprocess
import sys
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from switching import taking_all

import einsmith as es
from einsmith.integrations.switch import ledger
from einsmith.runtime.cpu import native
from einsmith.toolchain.errors import BuildError

SUBSCRIPTS = [
    "ik,kj->ij", "ik,kj->ji", "ki, jk", "abc,cd->dba", "bik,bkj->jbi", "...k,k...", "iij,jk->ki",
    "ab,cd->cadb", "abc,abc->", "abc,cb->ab", "ab,bc,cd->da", "ai,bi,ci->abc",
]  # fmt: skip


def shuffled(random, shape, dtype=float):
    """Small integers, with the axes in any order in memory, and some strided or reversed."""
    order = random.permutation(len(shape))
    whole = random.integers(-3, 4, [2 * shape[axis] for axis in order]).astype(dtype)
    if whole.dtype.kind == "c":
        whole += 1j * random.integers(-3, 4, whole.shape)
    cuts = [[np.s_[:n], np.s_[:n], np.s_[::2], np.s_[::-2]][random.integers(4)] for n in shape]
    return whole.transpose(np.argsort(order))[(*cuts, ...)]


def operands_for(random, subscripts):
    sizes = {x: random.integers(1, 6) for x in subscripts}
    terms = subscripts.replace("...", ".").replace(" ", "").partition("->")[0].split(",")
    return [shuffled(random, [sizes[x] for x in term]) for term in terms]


def assert_alike(ours, theirs):
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    assert np.array_equal(ours, theirs)
    long = np.greater(ours.shape, 1)
    assert np.array_equal(np.compress(long, ours.strides), np.compress(long, theirs.strides))
    assert ours.flags.owndata >= theirs.flags.owndata


def check(function, *arguments, **options):
    theirs = function(*arguments, **options)
    with taking_all() as report:
        assert_alike(function(*arguments, **options), theirs)
    return report


@pytest.mark.parametrize("subscripts", SUBSCRIPTS)
def test_einsum_gives_what_numpy_gives(subscripts):
    random = np.random.default_rng(len(subscripts))
    for options in [{}, {"optimize": True}, {"order": "F"}, {"dtype": float, "order": "C"}] * 3:
        report = check(np.einsum, subscripts, *operands_for(random, subscripts), **options)
        assert report.taken == {"numpy.einsum": 1}


@pytest.mark.parametrize("axes", [0, 1, 3, (1, 0), ([0, 2], [-1, 1]), [(2,), (0,)]])
def test_tensordot_gives_what_numpy_gives(axes):
    random = np.random.default_rng(0)
    a, b = shuffled(random, (4, 4, 4)), shuffled(random, (4, 4, 4))
    assert check(np.tensordot, a, b, axes=axes).taken == {"numpy.tensordot": 1}


def test_sublists_and_an_out_that_is_an_operand():
    a = np.arange(36.0).reshape(6, 6)
    assert check(np.einsum, a, [0, 1], a, [2, 1], [2, 0]).taken
    expected = a @ a
    with taking_all() as report:
        assert np.einsum("ij,jk", a, a, out=a) is a
    assert report.taken
    assert np.array_equal(a, expected)


class Subclass(np.ndarray):
    pass


ONES = np.ones((3, 3))


@pytest.mark.parametrize(
    "arguments",
    [
        ("ij,jk", ONES.view(Subclass), ONES),
        ("ij,jk", ONES.tolist(), ONES),
        ("ij,jk", ONES > 0, ONES > 0),
        ("ij,jk", ONES.astype(">f8"), ONES),
        ("ij,jk", ONES.astype(object), ONES),
        ("ij,jk", ONES[:0], ONES),
        ("ii->i", ONES),
    ],
)
def test_what_we_cannot_match_stays(arguments):
    assert not check(np.einsum, *arguments).taken


def test_an_out_does_not_hide_the_type_of_the_sums():
    x = np.array([1e8, 1, -1e8], "f4")
    with taking_all():
        out = np.zeros((), "f4")
        assert np.einsum("i,i", x, np.ones_like(x), dtype="f8", casting="same_kind", out=out) == 1
        out = np.zeros((3, 3))
        np.einsum("ij,jk", 1.5 * ONES, ONES, dtype="i8", casting="unsafe", out=out)
    assert np.array_equal(out, 3 * ONES)


@pytest.mark.parametrize(
    "call",
    [
        lambda: np.einsum("ij,jk", ONES, np.ones((4, 3))),
        lambda: np.einsum("αβ,βγ", ONES, ONES),
        lambda: np.einsum(ONES, [0, 60], ONES, [60, 1]),
        lambda: np.einsum("ij,jk", ONES, ONES, dtype="f4"),
        lambda: np.einsum("ij,jk", ONES, ONES, alpha=2),
        lambda: np.einsum("ij,jk", ONES, ONES, out=np.ones((3, 4))),
        lambda: np.einsum("ij,jk", ONES, ONES, out=np.broadcast_to(ONES, (3, 3))),
        lambda: np.einsum("ij,jk", ONES, ONES, optimize=3),
        lambda: np.einsum(),
        lambda: (np.tensordot(ONES, ONES, 1), np.tensordot(ONES, ONES, 1.0)),
        lambda: np.tensordot(ONES, ONES[:1], 1),
        lambda: np.tensordot(ONES, ONES, (2, 0)),
        np.errstate(over="raise")(lambda: np.einsum("ij,jk", *[ONES * 1e300] * 2, optimize=True)),
    ],
)
def test_errors_are_numpys(call):
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        call()
    with taking_all(), pytest.raises(theirs.type) as ours:
        call()
    assert str(ours.value) == str(theirs.value)


def test_a_call_is_taken_once_it_repays_its_plan(monkeypatch):
    monkeypatch.setattr(ledger, "_kinds", {})
    monkeypatch.setattr(ledger, "rests", defaultdict(dict))
    small, medium, large = (np.ones((n, n)) for n in (3, 80, 500))
    with es.accelerate() as report, es.profile() as profile:
        np.einsum("ij,jk", small, small)
        np.einsum("ij,jk", large, large)
        assert report.taken == {"numpy.einsum": 1}
        for _ in range(60):
            np.einsum("ij,jk", medium, medium)
        np.tensordot(np.ones((2500, 2500)), np.ones(2500), 1)
    assert 10 < report.taken["numpy.einsum"] < 51
    assert report.left["numpy.tensordot"] == {"as fast where it is": 1}
    assert "ij,jk->ik" in str(profile)
    assert "too small" in str(report)


def test_a_step_that_we_give_to_numpy_stays_there():
    with taking_all() as report:
        exec("np.einsum('ij,jk', a, a)", {"__name__": "einsmith.runtime", "np": np, "a": ONES})
    assert report.left == {"numpy.einsum": {"as fast where it is": 1}}


def test_with_no_compiler_everything_stays(monkeypatch):
    def refuse(keys):
        raise BuildError("there is none")

    monkeypatch.setattr(native, "load_kernels", refuse)
    assert check(np.einsum, "ij,jk", ONES, ONES).left == {"numpy.einsum": {"no C compiler": 1}}


def test_blocks_nest_serve_all_threads_and_restore():
    inner = np.einsum._implementation
    before = inner.__code__, inner.__kwdefaults__, dict(vars(inner)), list(sys.meta_path)
    signature = inspect.signature(np.einsum)
    with pytest.raises(KeyError), taking_all() as outer:  # noqa: PT012
        with es.accelerate() as nested:
            assert inspect.signature(np.einsum) == signature
            assert pickle.loads(pickle.dumps(np.einsum)) is np.einsum
        thread = threading.Thread(target=np.einsum, args=("ij,jk", ONES, ONES))
        thread.start()
        thread.join()
        raise KeyError
    np.einsum("ij,jk", ONES, ONES)
    assert (outer.taken, nested.taken) == ({"numpy.einsum": 1}, {})
    assert before == (inner.__code__, inner.__kwdefaults__, vars(inner), sys.meta_path)


def test_the_limit_of_blas_holds(monkeypatch):
    before = es.get_num_threads()
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with taking_all():
        np.tensordot(ONES, ONES)
        assert es.get_num_threads() == 1
    assert es.get_num_threads() == before


@pytest.mark.parametrize("library", ["opt_einsum", "cotengra"])
@pytest.mark.parametrize("subscripts", ["abc,cd,be->eda", "ab,ac,ad->cadb"])
def test_tensor_network_libraries(library, subscripts):
    module = pytest.importorskip(library)
    operands = operands_for(np.random.default_rng(5), subscripts)
    assert check(
        getattr(module, "contract" if library == "opt_einsum" else "einsum"), subscripts, *operands
    ).taken


@pytest.mark.parametrize("mode", range(3))
def test_tensorly(mode):
    algebra, random = pytest.importorskip("tensorly.tenalg"), np.random.default_rng(mode)
    tensor = shuffled(random, (3, 4, 5), complex)
    factors, weights = [shuffled(random, (n, 6), complex) for n in tensor.shape], np.arange(6) + 1j
    assert check(algebra.mode_dot, tensor, factors[mode], mode, transpose=True).taken
    assert check(algebra.mode_dot, tensor, factors[mode].T, mode).taken
    assert check(algebra.mode_dot, tensor, factors[mode][:, 0], mode, True).taken
    for each in (None, weights):
        assert check(algebra.unfolding_dot_khatri_rao, tensor, (each, factors), mode).taken


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], text=True, capture_output=True, **options)


def test_a_host_that_loads_inside_the_block():
    done = python(
        "-c",
        "import sys, einsmith\n"
        "with einsmith.accelerate() as report:\n"
        "    assert not {'numpy', 'torch', 'pyscf'} & sys.modules.keys()\n"
        "    from numpy import einsum\n"
        "    einsum('i,i', [1], [2])\n"
        "einsum('i,i', [1], [2])\n"
        "assert 'numpy' in einsum._implementation.__code__.co_filename\n"
        "print(report.left)",
    )
    assert done.stdout == "{'numpy.einsum': {'other types or devices': 1}}\n", done.stderr


@pytest.mark.parametrize(
    ("ending", "way"),
    [
        ("", ["job.py"]),
        ("sys.exit(7)", ["-m", "job"]),
        ("sys.exit('no luck')", ["--", "job.py"]),
        ("1 / 0", ["job.py"]),
        ("(", ["job.py"]),
    ],
)
def test_the_command_runs_a_script_as_python_does(tmp_path, ending, way):
    (tmp_path / "job.py").write_text(
        "import atexit, sys\n"
        "print(__name__, __file__, sys.argv, sys.path[0], 'numpy' in sys.modules, input())\n"
        "atexit.register(lambda: print('at exit'))\n"
        "assert sys.modules['__main__'].atexit\n" + ending
    )
    arguments, options = [*way, "--help", "--", "-x", "a b"], {"cwd": tmp_path, "input": "typed"}
    theirs = python(*arguments, **options)
    ours = python("-m", "einsmith", "accelerate", *arguments, **options)
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert ours.stderr == theirs.stderr + "\neinsmith saw no call that it could take.\n"


@pytest.mark.parametrize(("given", "seen"), [(None, "21"), ("28", "28")])
def test_the_command_shortens_the_spin_of_openblas(monkeypatch, tmp_path, given, seen):
    monkeypatch.setenv("OPENBLAS_THREAD_TIMEOUT", given or "")
    if not given:
        monkeypatch.delenv("OPENBLAS_THREAD_TIMEOUT")
    (tmp_path / "job.py").write_text("import os; print(os.environ['OPENBLAS_THREAD_TIMEOUT'])")
    assert python("-m", "einsmith", "accelerate", "job.py", cwd=tmp_path).stdout.strip() == seen


def test_shapes_that_come_a_few_times_are_only_counted(monkeypatch):
    monkeypatch.setattr(ledger, "_kinds", {})
    monkeypatch.setattr(ledger, "rests", defaultdict(dict))
    with es.accelerate() as report:
        for n in [*range(40, 50)] * 5:
            np.tensordot(np.ones((n, n, n)), np.ones((n, n)), (1, 0))
    assert report.left == {"numpy.tensordot": {"not yet worth a plan": 50}}
    assert not ledger._kinds


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the thresholds are glibc's")
def test_freed_arrays_are_used_again_without_faults(tmp_path):
    (tmp_path / "job.py").write_text(
        "import numpy, resource\n"
        "for _ in range(3):\n"
        "    before = resource.getrusage(0).ru_minflt\n"
        "    len([numpy.ones(1 << 18) for _ in range(8)])\n"
        "print(resource.getrusage(0).ru_minflt - before)"
    )
    assert int(python("-m", "einsmith", "accelerate", "job.py", cwd=tmp_path).stdout) < 500


def test_the_command_names_a_missing_script():
    done = python("-m", "einsmith", "accelerate", "absent.py")
    assert (done.returncode, done.stderr) == (2, "einsmith: there is no script 'absent.py'\n")


@pytest.mark.slow
def test_numpys_own_tests(tmp_path):
    pytest.importorskip("hypothesis")
    tests = Path(np.__file__).parent / "_core" / "tests"
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    files = [tests / "test_einsum.py", f"{tests / 'test_numeric.py'}::TestTensordot"]
    options = ["-q", "-p", "switching", "-p", "no:cacheprovider"]
    done = python(
        "-m", "pytest", *options, *files, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}
    )
    assert done.returncode == 0, done.stdout
    assert "numpy.einsum" in done.stdout
