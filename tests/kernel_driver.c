/* Appended to a kernel's source, runs it without Python: under a sanitizer, or an emulator.
 *
 * Each case on standard input is a plan, alpha and beta, and the memory of each tensor,
 * followed by the offset of its first element. Every buffer has exactly its own size, so that a
 * sanitizer sees any access outside it. C's memory is written to standard output.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef THREADS
#define THREADS 1
#endif

enum { SHARED_BYTES = 64 << 10 }; /* It holds some blocks of B, and a thread packs the rest. */

static int64_t next_task, task_count;

static bool claim_next(worker *self, int64_t *task) {
    (void)self;
    return (*task = __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED)) < task_count;
}

static bool never(worker *self) { return !self; }

/* Filled with NaNs, which show up in the result if the kernel trusts what it did not write. */
static char *allocate(int64_t bytes) {
    void *memory;
    if (posix_memalign(&memory, 64, bytes)) exit(2);
    return memset(memory, 0xff, bytes);
}

static int64_t read_number(void) {
    int64_t number;
    if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
    return number;
}

static char *read_bytes(int64_t *count) {
    char *bytes = allocate(*count = read_number());
    if (fread(bytes, 1, *count, stdin) != (size_t)*count) exit(2);
    return bytes;
}

typedef struct {
    const tables *tables;
    const arrays *data;
} call;

static void *take_part(void *given) {
    const call *one = given;
    worker self = {allocate(((const needs *)one->tables)->scratch_bytes), claim_next, never, 0};
    work(one->tables, one->data, &self);
    free(self.scratch);
    return NULL;
}

int main(void) {
    for (;;) {
        int64_t count, sizes[TENSORS + EXTRAS];
        char *encoded = read_bytes(&count), *alpha_beta = read_bytes(&count);
        char *memory[TENSORS + EXTRAS], *first[TENSORS + EXTRAS];
        for (int tensor = 0; tensor < TENSORS + EXTRAS; tensor++) {
            memory[tensor] = read_bytes(&sizes[tensor]);
            first[tensor] = memory[tensor] + read_number();
        }

        char *prepared = allocate(table_bytes((const plan *)encoded));
        prepare((const plan *)encoded, prepared);
        const needs *wanted = (const needs *)prepared;
        next_task = 0, task_count = wanted->tasks;
        arrays data = {.a = first[A], .b = first[B], .c = first[C], .alpha_beta = alpha_beta};
        data.shared =
            memset(allocate(data.shared_bytes = SHARED_BYTES), 0, flag_bytes(SHARED_BYTES));
        for (int e = 0; e < EXTRAS; e++) data.extras[e] = first[TENSORS + e];
        call one = {(const tables *)prepared, &data};
        pthread_t helpers[THREADS];
        for (int i = 1; i < THREADS; i++) pthread_create(&helpers[i], NULL, take_part, &one);
        take_part(&one);
        for (int i = 1; i < THREADS; i++) pthread_join(helpers[i], NULL);

        fwrite(memory[C], 1, sizes[C], stdout);
        for (int tensor = 0; tensor < TENSORS + EXTRAS; tensor++) free(memory[tensor]);
        free(encoded), free(alpha_beta), free(prepared), free(data.shared);
    }
}
