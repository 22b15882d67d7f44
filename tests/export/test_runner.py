"""What a CPU export has around its kernels: joined launches, and the tables that it keeps."""

from exports import STRICT, Export, run

from einsmith.frontends.problem import make_problem

# It joins nothing, and then calls of the export's one step on several arrays.
JOINED = r"""
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include "f.c"

enum { COUNT = 7, N = 9000 };
static float x[COUNT][N], y[COUNT][N];
static int regions;

void __real_GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
void __wrap_GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
    regions++, printf("%u ", threads);
    __real_GOMP_parallel(body, data, threads, flags);
}

static void run_joined(es_state *state) {
    state->threads = 3;
    for (int round = 0; round < 2; round++) {
        es_join(state);
        for (int i = 0; i < COUNT * round; i++) es_run(x[i], x[i], y[i], state);
        if (y[0][1]) exit(3);
        es_wait(state);
    }
}

int main(void) {
    for (int i = 0; i < COUNT * N; i++) x[i / N][i % N] = i % 1000;
    es_state state = es_start(ES_SOMEWHERE, true, NULL);
    run_joined(&state);
    void *workspace = malloc(es_workspace_bytes(&state));
    state = es_start(workspace, false, NULL);
    run_joined(&state);
    free(workspace);
    for (int i = 0; i < COUNT * N; i++) {
        if (y[i / N][i % N] != i % 1000 * (i % 1000)) return 4;
    }
    return f(x[0], x[0], y[0]) || regions != 2;
}
"""


def test_joined_launches_share_one_parallel_region_and_leak_nothing(
    tmp_path, monkeypatch, library_kernels
):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=1")
    Export(tmp_path, make_problem("i,i->i", {"i": 9000}), "float32")
    source = (tmp_path / "f.c").read_text()
    cycles = source.split(".cycles = ")[1].split(",")[0]
    (tmp_path / "f.c").write_text(source.replace(f".cycles = {cycles}", ".cycles = 20000"))
    (tmp_path / "main.c").write_text(JOINED)
    flags = ["-O1", "-fopenmp", "-fsanitize=address", "-Wl,--wrap=GOMP_parallel"]
    run(tmp_path, "gcc", *STRICT, *flags, "main.c", "-o", "main", "-lm")
    assert run(tmp_path, "./main").split() == ["3", "1"]  # One launch alone repays one thread.


def test_an_export_has_next_to_no_static_memory(tmp_path):
    Export(tmp_path, make_problem("ij,j->i", {"i": 90, "j": 30}))
    run(tmp_path, "gcc", *STRICT, "-O1", "-c", "f.c")
    _, data, bss = run(tmp_path, "size", "f.o").splitlines()[1].split()[:3]
    assert int(data) + int(bss) < 4096
