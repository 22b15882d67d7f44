/* Several launches as one, where none reads or writes what another writes. No thread then waits
 * between them, and launches that are too small to divide are shared out whole. */
#include "kernels/call.h"

enum { PLACES = 9 }; /* A, B, C and the epilogue's tensors */

typedef struct {
    void (*work)(const void *tables, const arrays *data, worker *self);
    const needs *tables;
    int64_t threads;
} launch;

typedef struct {
    const launch *kernel;
    const char *alpha_beta;
    struct {
        int64_t tensor, origin;
    } places[PLACES];
} piece;

typedef struct {
    const piece *piece;
    int64_t task;
} piece_task;

typedef struct {
    needs needs;
    piece_task tasks[];
} piece_tables;

/* What a piece takes for its worker. */
typedef struct {
    worker base, *outer;
    const piece_tables *tables;
    const piece *piece;
    const piece_task *waiting; /* claimed, and not yet begun */
} deputy;

static bool has_task(deputy *d) {
    int64_t task;
    if (!d->waiting && d->outer->claim(d->outer, &task)) d->waiting = &d->tables->tasks[task];
    return d->waiting;
}

static bool claim_in_piece(worker *self, int64_t *task) {
    deputy *d = (deputy *)self;
    if (!has_task(d) || d->waiting->piece != d->piece) return false;
    *task = d->waiting->task;
    d->waiting = NULL;
    return true;
}

static bool deputy_interrupted(worker *self) {
    worker *outer = ((deputy *)self)->outer;
    return outer->interrupted(outer);
}

/* `data->a` lists the addresses of the tensors. */
EXPORT void work_on_pieces(const piece_tables *tables, const arrays *data, worker *self) {
    char *const *tensors = (char *const *)data->a;
    deputy d = {{self->scratch, claim_in_piece, deputy_interrupted, 0}, self, tables, NULL, NULL};
    while (has_task(&d)) {
        const piece *p = d.piece = d.waiting->piece;
        char *at[PLACES];
        for (int i = 0; i < PLACES; i++) at[i] = tensors[p->places[i].tensor] + p->places[i].origin;
        arrays own = {at[0], at[1], at[2], p->alpha_beta, {0}, 0};
        for (int i = 3; i < PLACES; i++) own.extras[i - 3] = at[i];
        p->kernel->work(p->kernel->tables, &own, &d.base);
    }
}
