"""The thread pool: counts, repeatability, fork, the interpreter's lock and Ctrl-C."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import run_python, small_integers

import einsmith as es

linux_only = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")


@linux_only
@pytest.mark.parametrize(
    ("variables", "pinned", "expected"),
    [
        ({"EINSMITH_NUM_THREADS": 3, "OMP_NUM_THREADS": 1}, False, 3),
        ({"OMP_NUM_THREADS": "1,4"}, False, 1),
        ({"OMP_NUM_THREADS": 8}, True, 1),
        ({}, True, 1),
    ],
)
def test_the_number_of_threads(variables, pinned, expected):
    code = f"""
        import os, numpy as np, einsmith as es
        if {pinned}:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        a = np.ones((600, 600))
        before = len(os.listdir("/proc/self/task"))
        assert es.einsum("ij,jk", a, a).min() == 600
        print(es.get_num_threads(), len(os.listdir("/proc/self/task")) - before + 1)
    """
    unset = {"EINSMITH_NUM_THREADS": None, "OMP_NUM_THREADS": None}
    assert run_python(code, **unset | variables).stdout.split() == [str(expected)] * 2


def test_a_bad_thread_count_is_named(monkeypatch):
    monkeypatch.setenv("EINSMITH_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="EINSMITH_NUM_THREADS must be a positive integer"):
        es.get_num_threads()


@pytest.mark.parametrize("threads", [2, 7, 64])
@pytest.mark.parametrize(
    ("text", "shape"),
    [("ik,jk->ij", (300, 700)), ("ki,kj->ij", (200_000, 5)), ("ij,ij->", (900, 1100))],
)
def test_results_repeat_bit_for_bit(text, shape, threads, set_threads):
    set_threads(threads)
    a = np.random.default_rng(0).random(shape)
    first = es.einsum(text, a, a)
    np.testing.assert_allclose(first, np.einsum(text, a, a), rtol=1e-11)
    for _ in range(10):
        assert_array_equal(es.einsum(text, a, a), first)


def test_calls_from_many_python_threads(set_threads):
    set_threads(3)

    def check(seed):
        a = small_integers(np.random.default_rng(seed), (150 + seed % 3, 200), "float64")
        return np.array_equal(es.einsum("ik,jk", a, a), np.inner(a, a))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(check, range(200)))


def test_fork_after_use_and_during_it():
    run_python("""
        import os, threading, numpy as np, einsmith as es
        es.set_num_threads(2)
        a = np.ones((512, 512))
        works = lambda: bool((es.einsum("ij,jk->ik", a, a) == 512).all())
        assert works()
        busy = threading.Thread(target=lambda: [works() for _ in range(100)])
        for attempt in range(6):
            if attempt == 1:
                busy.start()
            if (child := os.fork()) == 0:
                os._exit(0 if works() else 1)
            assert os.waitpid(child, 0)[1] == 0
        assert works()
    """)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("text", ["ik,jk->ij", "ik,ik->"])
def test_ctrl_c_stops_a_call_that_would_take_hours(text, threads):
    """The timer's thread runs at all only because the call has released the interpreter's lock."""
    run_python(f"""
        import os, signal, threading, numpy as np, einsmith as es
        signal.signal(signal.SIGINT, signal.default_int_handler)
        es.set_num_threads({threads})
        small = np.ones((60, 60))
        expected = es.einsum("{text}", small, small)
        shape = (64, 10**5, 10**5, 10**5)
        endless = np.lib.stride_tricks.as_strided(np.ones(10**6), shape, (8,) * 4)
        text = "{text}".replace("k", "klm")
        es.einsum(text, endless[:, :9, :9, :9], endless[:, :9, :9, :9])
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            es.einsum(text, endless, endless)
        except KeyboardInterrupt:
            assert np.array_equal(es.einsum("{text}", small, small), expected)
        else:
            raise SystemExit("the call returned")
    """)


def test_a_signal_handler_may_call_einsum_during_a_call(set_threads):
    set_threads(2)
    a, small = np.ones((2500, 2500)), np.ones((300, 300))
    es.einsum("ij,jk", small, small)
    inner = []
    previous = signal.signal(
        signal.SIGUSR1, lambda *_: inner.append(es.einsum("ij,jk", small, 2 * small))
    )
    timer = threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGUSR1])
    timer.start()
    try:
        assert_array_equal(es.einsum("ij,jk", a, a), 2500)
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)
    assert_array_equal(inner[0], 600)


@linux_only
def test_tensors_run_on_pytorchs_threads_but_not_after_a_fork():
    pytest.importorskip("torch")
    code = """
        import os, signal, threading, torch
        torch.set_num_threads(3)
        a = torch.ones(600, 600)
        (a + a).sum()

        def new_threads():
            import einsmith as es
            es.set_num_threads(2)
            before = len(os.listdir("/proc/self/task"))
            assert (es.einsum("ij,jk", a, a).numpy() == 600).all()
            return len(os.listdir("/proc/self/task")) - before

        def in_child():
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(new_threads())
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        print(in_child(), new_threads(), in_child())

        import einsmith as es
        endless = a[0, 0].expand(10**13)
        es.einsum("i,i", endless[:10**6], endless[:10**6])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        try:
            es.einsum("i,i", endless, endless)
        except KeyboardInterrupt:
            print("stopped")
    """
    assert run_python(code, OPENBLAS_NUM_THREADS=1).stdout.split() == ["1", "0", "1", "stopped"]
