"""What the system allows a process: OpenMP's binding, control groups and threadpoolctl."""

import ctypes.util
import importlib.util
import os

import numpy as np
import pytest
from support import run_python
from threadpoolctl import threadpool_info, threadpool_limits

import einsmith as es
from einsmith.planning.plan import Plan
from einsmith.runtime import cgroups, plan_cache

CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
DEFAULTS = dict.fromkeys(["EINSMITH_NUM_THREADS", "OMP_NUM_THREADS"]) | {"OPENBLAS_NUM_THREADS": 1}
GNU = "ctypes.CDLL('libgomp.so.1')"
LLVM = "ctypes.CDLL('libomp.so.5').omp_get_num_places()"
BIND = {"OMP_PROC_BIND": "true"}
several_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs Linux and two cores")
slow = pytest.mark.slow


def threads_after(setup, variables, operand="np.ones((600, 600))"):
    """The count, the main thread's cores, and those of each thread that a call started."""
    for library, name in [(GNU, "gomp"), (LLVM, "omp")]:
        if library in setup and not ctypes.util.find_library(name):
            pytest.skip(f"lib{name} is not installed")
    for package in ("torch", "pyscf"):
        if package in setup and not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    code = f"""
        import ctypes, os, numpy as np, einsmith as es
        os.sched_setaffinity(0, {CORES[:2]})
        {setup}
        a, before = {operand}, set(os.listdir("/proc/self/task"))
        assert np.asarray(es.einsum("ij,jk", a, a)).min() == 600
        started = set(os.listdir("/proc/self/task")) - before
        print(es.get_num_threads())
        for thread in [0, *started]:
            print(*sorted(os.sched_getaffinity(int(thread))))
    """
    count, *lines = run_python(code, **DEFAULTS | variables).stdout.splitlines()
    return int(count), *[list(map(int, line.split())) for line in lines]


@several_cores
@pytest.mark.parametrize(
    ("setup", "variables"),
    [
        (GNU, BIND),
        pytest.param(GNU, {"OMP_PLACES": "threads"}, marks=slow),
        (GNU, {"GOMP_CPU_AFFINITY": " ".join(map(str, CORES))}),
        pytest.param(LLVM, BIND | {"OMP_PLACES": "threads"}, marks=slow),
        pytest.param(LLVM, {"KMP_AFFINITY": "granularity=fine,compact"}, marks=slow),
        pytest.param("import pyscf.lib", BIND, marks=slow),
        pytest.param("import pyscf.lib, torch", BIND, marks=slow),
    ],
)
def test_openmps_binding_leaves_us_every_core(setup, variables):
    assert threads_after(setup, variables) == (2, CORES[:1], CORES[:2])


@several_cores
@pytest.mark.parametrize(
    ("setup", "core"),
    [
        ("os.sched_setaffinity(0, [{0}]); " + GNU, 0),
        (GNU + "; os.sched_setaffinity(0, [{1}])", 1),
        pytest.param("os.sched_setaffinity(0, [{1}]); " + GNU, 1, marks=slow),
    ],
)
def test_any_other_pinning_stands(setup, core):
    assert threads_after(setup.format(*CORES), BIND) == (1, [CORES[core]])


@slow
@several_cores
@pytest.mark.parametrize(
    ("setup", "binding", "is_borrowed"),
    [
        ("import torch", "true", True),
        ("import torch", "master", False),
        ("import pyscf.lib, torch", "true", False),
    ],
)
def test_pytorchs_threads_are_borrowed_only_if_they_are_spread(setup, binding, is_borrowed):
    variables = {"OMP_PROC_BIND": binding, "OMP_NUM_THREADS": 2}
    found = threads_after(setup, variables, "torch.from_numpy(np.ones((600, 600)))")
    assert found[:2] == (2, CORES[:1])
    assert (CORES[1:2] if is_borrowed else CORES[:2]) in found[2:]


@pytest.fixture
def enter_group(tmp_path, monkeypatch):
    """Returns a function that makes up the kernel's files. A mount is its root, folder and type."""

    def enter(memberships, mounts, files):
        lines = ["21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
        for root, folder, kind in mounts:
            escaped = str(tmp_path / folder).replace(" ", r"\040")
            lines.append(f"30 21 0:26 {root} {escaped} rw,nosuid shared:4 - {kind}")
        for name, text in {"cgroup": memberships, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
        cgroups.limits.cache_clear()
        plan_cache.clear()

    yield enter
    cgroups.limits.cache_clear()
    plan_cache.clear()


V2 = "cgroup2 cgroup2 rw,nsdelegate"
V1_CPU, V1_MEMORY = "cgroup cgroup rw,cpu,cpuacct", "cgroup cgroup rw,memory"
GROUPS = {
    "version 2, a container": (
        "0::/",
        [("/", "all groups", V2)],
        {"all groups/cpu.max": "150000 100000", "all groups/memory.max": "4096"},
        (2, 4096),
    ),
    "version 2, the tightest of nested groups": (
        "0::/slurm/job:7/step",
        [("/", "fs", V2)],
        {
            "fs/slurm/cpu.max": "300000 100000",
            "fs/slurm/memory.max": "9000",
            "fs/slurm/job:7/cpu.max": "200000 50000",
            "fs/slurm/job:7/memory.max": "5000",
            "fs/slurm/job:7/step/cpu.max": "max 100000",
            "fs/slurm/job:7/step/memory.max": "max",
            "fs/slurm/other/memory.max": "1",
        },
        (3, 5000),
    ),
    "version 1, a container that sees only its own group": (
        "5:memory:/docker/ab\n4:cpu,cpuacct:/docker/ab\n3:cpuset:/docker/ab",
        [("/docker/ab", "cpu", V1_CPU), ("/docker/ab", "memory", V1_MEMORY)],
        {
            "cpu/cpu.cfs_quota_us": "20000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/memory.stat": "cache 1\nhierarchical_memory_limit 7000\ntotal_rss 2",
        },
        (1, 7000),
    ),
    "version 1 nested, beside version 2": (
        "4:cpu,cpuacct:/pods/one\n0::/elsewhere",
        [("/", "cpu", V1_CPU), ("/", "unified", V2)],
        {
            "cpu/pods/cpu.cfs_quota_us": "400000",
            "cpu/pods/cpu.cfs_period_us": "100000",
            "cpu/pods/one/cpu.cfs_quota_us": "-1",
            "cpu/pods/one/cpu.cfs_period_us": "100000",
            "unified/elsewhere/memory.max": "6000",
        },
        (4, 6000),
    ),
    "another group's mount": ("0::/a", [("/b", "fs", V2)], {"fs/memory.max": "1"}, (None, None)),
    "outside the namespace": ("0::/../a", [("/", "fs", V2)], {"fs/memory.max": "1"}, (None, None)),
    "no groups": ("", [], {}, (None, None)),
}


@pytest.mark.parametrize("case", GROUPS)
def test_the_limits_of_control_groups(case, enter_group):
    *system, expected = GROUPS[case]
    enter_group(*system)
    assert cgroups.limits() == expected


def test_a_containers_limits_are_kept(enter_group, monkeypatch):
    files = {"fs/cpu.max": "100000 100000", "fs/memory.max": str(256 << 20)}
    enter_group("0::/", [("/", "fs", V2)], files)
    monkeypatch.delenv("EINSMITH_NUM_THREADS", raising=False)
    assert es.get_num_threads() == 1
    with pytest.raises(MemoryError, match="needs 512 MiB; this container or job has 256 MiB"):
        es.einsum("i,j", np.ones(8192), np.ones(8192))
    monkeypatch.setenv("EINSMITH_NUM_THREADS", "3")
    assert es.get_num_threads() == 3


@pytest.mark.skipif(not CORES, reason="needs Linux")
@pytest.mark.parametrize("imports", ["einsmith, threadpoolctl", "threadpoolctl, einsmith"])
def test_threadpool_limits_holds_from_the_first_call(imports):
    code = f"""
        import os, {imports}, numpy as np
        a = np.ones((600, 600))

        def threads_started():
            before = set(os.listdir("/proc/self/task"))
            assert einsmith.einsum("ij,jk", a, a).min() == 600
            return len(set(os.listdir("/proc/self/task")) - before)

        with threadpoolctl.threadpool_limits(1):
            print(threads_started())
        print(threads_started())
    """
    assert run_python(code, EINSMITH_NUM_THREADS=3).stdout.split() == ["0", "2"]


def test_threadpool_limits_nest_and_keep_the_plans(set_threads):
    set_threads(4)
    a = np.ones((600, 600))

    def plan():
        es.einsum("ij,jk", a, a)
        (own,) = (x for x in plan_cache.entries.values() if isinstance(x, Plan))
        return own

    def threads():
        return es.get_num_threads(), plan().steps[0].schedule.threads

    unlimited = plan()
    with threadpool_limits(1):
        assert threads() == (1, 1)
    assert plan() is unlimited
    with threadpool_limits(2, "einsmith"):
        with threadpool_limits(1):
            assert [x["num_threads"] for x in threadpool_info() if x["user_api"] == "einsmith"] == [
                1
            ]
        assert threads() == (2, 2)
    with threadpool_limits(1, "blas"), threadpool_limits(9, "einsmith"):
        assert threads() == (4, 4)


def test_tiny_calls_do_not_import_the_planner():
    run_python("""
        import sys, numpy as np, einsmith as es
        a = np.ones((3, 3))
        assert es.einsum("ij,jk->ik", a, a)[0, 0] == 3
        assert not {"einsmith.planning.planner", "einsmith.targets.cpu.choose"} & set(sys.modules)
    """)


def test_importing_einsmith_imports_no_other_package():
    run_python("import sys, einsmith; assert not {'numpy', 'threadpoolctl'} & set(sys.modules)")
