/* Runs kernels on a pool of threads, for a Python caller.
 *
 * The caller always works too, and helpers join a job only while it is open. A helper that wakes
 * late, because another library's threads hold its core, therefore delays nothing.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "kernels/call.h"

enum { MAX_THREADS = 256, MASK_BYTES = 1024, MAX_L3S = 64 };
typedef enum { DONE, RAISED, OUT_OF_MEMORY } outcome; /* RAISED leaves a Python exception set. */

#define HUGE_PAGE ((int64_t)2 << 20)
#define SPIN_NANOSECONDS 200000     /* covers the gap between calls in a Python loop */
#define SIGNAL_NANOSECONDS 50000000 /* how often Python's signal handlers get a turn */

/* An OpenMP runtime whose threads serve in place of the helpers; all NULL if there is none. */
typedef struct {
    void (*run)(void (*function)(void *), void *argument, unsigned threads, unsigned flags);
    int (*seat)(void);
    int (*size)(void);
} team;

/* Which cores share an L3. */
typedef struct {
    uint16_t cores_each;
    uint16_t of_core[MASK_BYTES * 8];
} l3_map;

/* Python's entry points, given by address so that no Python headers are needed. */
typedef struct {
    void *(*release_lock)(void);
    void (*take_lock)(void *thread_state);
    int (*check_signals)(void);
    void *(*malloc)(size_t bytes);
    void *(*calloc)(size_t count, size_t bytes);
    void (*free)(void *block);
    void *(*call)(void *function, const char *format, ...);
    void *(*build)(const char *format, ...);
    void (*release)(void *object);
    void (*raise)(void *type, const char *message);
    void *(*as_address)(const void *integer);
    int (*ensure_lock)(void); /* Any thread may call these two. */
    void (*restore_lock)(int state);
    void (*fetch_error)(void **type, void **value, void **traceback);
    void (*restore_error)(void *type, void *value, void *traceback);
    void (*print_error)(void *context);
    void *int_type, *memory_error;
    int64_t data_offset;   /* of the data pointer in a NumPy array object */
    pthread_t main_thread; /* the only one that runs signal handlers */
    const team *openmp;
    const void *helpers_mask; /* the cores for new helpers; empty if they inherit their creator's */
    const l3_map *l3s;
} python_api;

static python_api python;

static int64_t now_in_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* ---- Scratch memory ----
 *
 * Each thread maps its own and is the first to touch it, so its pages lie near that thread's core.
 * It keeps that memory between calls.
 */

typedef struct {
    void *mapping;
    int64_t mapped_bytes, usable_bytes;
} scratch;

enum { SCRATCH_HEADER = 4096 };

static pthread_key_t scratch_key;

static void free_scratch(void *kept) {
    scratch *s = kept;
    if (s) munmap(s->mapping, s->mapped_bytes);
}

/* Returns `s` if it is large enough, and else a new one in its place, or NULL. */
static scratch *at_least(scratch *s, int64_t bytes) {
    if (s && s->usable_bytes >= bytes) return s;
    free_scratch(s);

    int64_t rounded = (bytes + SCRATCH_HEADER + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    void *mapping =
        mmap(NULL, rounded + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapping == MAP_FAILED) return NULL;
    s = (scratch *)(((uintptr_t)mapping + HUGE_PAGE - 1) & ~(uintptr_t)(HUGE_PAGE - 1));
#ifdef MADV_HUGEPAGE
    /* On small pages a packed block would collide with itself in the physically indexed L2. */
    madvise(s, rounded, MADV_HUGEPAGE);
#endif
    *s = (scratch){mapping, rounded + HUGE_PAGE, rounded - SCRATCH_HEADER};
    return s;
}

/* The thread gives up its claim meanwhile, since a signal handler may start another kernel. */
static scratch *borrow_scratch(int64_t bytes) {
    scratch *s = pthread_getspecific(scratch_key);
    pthread_setspecific(scratch_key, NULL);
    return at_least(s, bytes);
}

static void return_scratch(scratch *s) {
    free_scratch(pthread_getspecific(scratch_key));
    pthread_setspecific(scratch_key, s);
}

/* ---- Jobs ---- */

typedef struct {
    void (*work)(const void *tables, const arrays *data, worker *self);
    const needs *tables;
    int64_t threads;
} launch;

/* The thread that Python called on, which has released Python's lock. */
typedef struct {
    void *thread_state; /* It is NULL for a caller from outside Python. */
    int64_t next_signal_check;
} caller;

/* Gives Python's signal handlers a turn now and then. */
static bool has_raised(caller *c) {
    if (!pthread_equal(pthread_self(), python.main_thread)) return false;
    const int64_t now = now_in_nanoseconds(), due = c->next_signal_check;
    if (now < due) return false;
    c->next_signal_check = now + SIGNAL_NANOSECONDS;
    if (!due) return false;
    python.take_lock(c->thread_state);
    const bool raised = python.check_signals() < 0;
    python.release_lock();
    return raised;
}

/* Each thread starts on its own range of tasks, which keeps it on its own pages and caches. */
typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t end;
    _Atomic bool is_taken; /* This counts only where threads choose their seats. */
} share;

typedef struct {
    const launch *kernel;
    arrays data;
    int threads;
    _Atomic bool cancelled;
    _Atomic char l3_states[MAX_L3S];
    share shares[MAX_THREADS];
} job;

typedef struct {
    worker base;
    job *job;
    int seat, emptied;
    caller *caller; /* It is NULL for a helper. */
} member;

static bool claim(worker *self, int64_t *task) {
    member *m = (member *)self;
    job *j = m->job;
    for (; m->emptied < j->threads && !j->cancelled; m->emptied++) {
        share *from = &j->shares[(m->seat + m->emptied) % j->threads];
        if (from->next < from->end && (*task = from->next++) < from->end) return true;
    }
    return false;
}

static bool interrupted(worker *self) {
    member *m = (member *)self;
    if (m->caller && !m->job->cancelled && has_raised(m->caller)) m->job->cancelled = true;
    return m->job->cancelled;
}

enum { UNSEEN, CLEARING, CLEARED };

static scratch *_Atomic l3_scratch[MAX_L3S]; /* These belong to whoever has the pool. */

/* Neighbouring tasks share most, so the threads of one L3 take neighbouring seats. */
static void sit_with_l3(member *m, int l3) {
    job *j = m->job;
    m->seat = l3 * python.l3s->cores_each % j->threads;
    while (atomic_exchange(&j->shares[m->seat].is_taken, true))
        m->seat = (m->seat + 1) % j->threads;
}

/* Returns the memory of this thread's L3, or NULL. The first thread to ask for it clears it. */
static char *share_memory(member *m) {
    job *j = m->job;
    int l3 = 0;
#ifdef __linux__
    l3 = python.l3s->of_core[(unsigned)sched_getcpu() % (MASK_BYTES * 8)] % MAX_L3S;
#endif
    if (j->threads > python.l3s->cores_each) sit_with_l3(m, l3);
    if (atomic_compare_exchange_strong(&j->l3_states[l3], &(char){UNSEEN}, CLEARING)) {
        scratch *s = at_least(atomic_exchange(&l3_scratch[l3], NULL), j->data.shared_bytes);
        if (s) memset((char *)s + SCRATCH_HEADER, 0, flag_bytes(j->data.shared_bytes));
        l3_scratch[l3] = s;
        j->l3_states[l3] = CLEARED;
    }
    while (j->l3_states[l3] != CLEARED) sched_yield();
    return l3_scratch[l3] ? (char *)l3_scratch[l3] + SCRATCH_HEADER : NULL;
}

static bool take_part(member *m) {
    const launch *kernel = m->job->kernel;
    scratch *s = borrow_scratch(kernel->tables->scratch_bytes);
    if (!s) return false;
    m->base = (worker){(char *)s + SCRATCH_HEADER, claim, interrupted, 0};
    arrays data = m->job->data;
    if (data.shared_bytes && !data.shared && m->job->threads > 1) data.shared = share_memory(m);
    kernel->work(kernel->tables, &data, &m->base);
    return_scratch(s);
    return true;
}

/* ---- Helpers ---- */

typedef enum { IDLE, INVITED, WORKING } helper_state;

typedef struct {
    _Alignas(64) _Atomic int state;
    _Atomic bool asleep;
    job *job;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} helper;

static helper helpers[MAX_THREADS]; /* by seat; seat 0 is the caller's */
static int seats = 1;
static atomic_flag pool_in_use = ATOMIC_FLAG_INIT;

static void wait_for_invitation(helper *h) {
    int64_t deadline = now_in_nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int spin = 0; spin < 64; spin++) {
            if (h->state == INVITED) return;
            relax();
        }
        sched_yield(); /* in case the caller was put on this core */
    } while (now_in_nanoseconds() < deadline);

    pthread_mutex_lock(&h->lock);
    h->asleep = true;
    if (h->state != INVITED) pthread_cond_wait(&h->wake, &h->lock);
    h->asleep = false;
    pthread_mutex_unlock(&h->lock);
}

/* Waking a thread takes microseconds, so each seat wakes only a few, which wake the next. */
static void wake_after(int seat, int threads) {
    enum { FEW = 8 };
    for (int next = seat * FEW + 1; next <= (seat + 1) * FEW && next < threads; next++) {
        helper *h = &helpers[next];
        if (!h->asleep) continue;
        pthread_mutex_lock(&h->lock);
        pthread_mutex_unlock(&h->lock);
        pthread_cond_signal(&h->wake);
    }
}

static void *help(void *argument) {
    helper *h = argument;
    for (;;) {
        wait_for_invitation(h);
        if (!atomic_compare_exchange_strong(&h->state, &(int){INVITED}, WORKING)) continue;
        wake_after((int)(h - helpers), h->job->threads);
        /* If it gets no scratch memory, the others take its tasks. */
        take_part(&(member){.job = h->job, .seat = (int)(h - helpers)});
        h->state = IDLE;
    }
    return NULL;
}

/* Starts helpers until there are `wanted` seats, or the system refuses; returns how many serve. */
static int add_seats(int wanted) {
    if (seats >= wanted) return wanted;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); /* signals belong to Python's threads */
    for (; seats < wanted; seats++) {
        helper *h = &helpers[seats];
        h->state = IDLE;
        h->asleep = false;
        pthread_mutex_init(&h->lock, NULL);
        pthread_cond_init(&h->wake, NULL);
        pthread_t thread;
        if (pthread_create(&thread, NULL, help, h) != 0) break;
#ifdef __linux__
        /* An empty mask is refused, which leaves the inherited one. */
        pthread_setaffinity_np(thread, MASK_BYTES, python.helpers_mask);
#endif
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return seats;
}

static void wait_a_little(member *first, int spin) {
    relax();
    if (spin % 64) return;
    interrupted(&first->base);
    sched_yield();
}

static void dismiss(helper *h, member *first) {
    if (atomic_compare_exchange_strong(&h->state, &(int){INVITED}, IDLE)) return;
    for (int spin = 1; h->state != IDLE; spin++) wait_a_little(first, spin);
}

static bool run_with_helpers(member *first) {
    job *j = first->job;
    /* The last seats come first, so that a helper is invited before another can wake it. */
    for (int seat = j->threads - 1; seat > 0; seat--) {
        helpers[seat].job = j;
        helpers[seat].state = INVITED;
    }
    wake_after(0, j->threads);
    const bool had_memory = take_part(first);
    if (!had_memory) j->cancelled = true;
    for (int seat = 1; seat < j->threads; seat++) dismiss(&helpers[seat], first);
    return had_memory;
}

/* ---- An OpenMP team ---- */

typedef struct {
    member *first;
    bool had_memory;
    _Atomic int working;
} team_job;

static void work_in_team(void *argument) {
    team_job *shared = argument;
    job *j = shared->first->job;
    const int seat = python.openmp->seat();
    if (seat == 0) {
        if (!(shared->had_memory = take_part(shared->first))) j->cancelled = true;
        /* The team's own barrier would be deaf to Ctrl-C. */
        for (int spin = 1; shared->working; spin++) wait_a_little(shared->first, spin);
    } else if (seat < j->threads) {
        shared->working++;
        take_part(&(member){.job = j, .seat = seat});
        shared->working--;
    }
}

/* Any other thread would start a team of its own. */
static bool has_team_of(int threads) {
    return python.openmp->size && pthread_equal(pthread_self(), python.main_thread)
        && python.openmp->size() >= threads;
}

/* The whole team is called, since a smaller one would make the rest exit. */
static bool run_with_team(member *first) {
    team_job shared = {.first = first};
    python.openmp->run(work_in_team, &shared, 0, 0);
    return shared.had_memory;
}

/* The caller takes the first seat. Another caller meanwhile runs alone: the cores are taken. */
static outcome run_job(const launch *kernel, const arrays *data, caller *c) {
    job j;
    j.kernel = kernel;
    j.data = *data;
    atomic_init(&j.cancelled, false);
    memset((void *)j.l3_states, UNSEEN, sizeof j.l3_states);
    member first = {.job = &j, .caller = c};

    bool has_pool = kernel->threads > 1 && !atomic_flag_test_and_set(&pool_in_use);
    const int wanted = kernel->threads < MAX_THREADS ? (int)kernel->threads : MAX_THREADS;
    const bool has_team = has_pool && has_team_of(wanted);
    j.threads = has_team ? wanted : has_pool ? add_seats(wanted) : 1;
    for (int seat = 0; seat < j.threads; seat++) {
        atomic_init(&j.shares[seat].next, kernel->tables->tasks * seat / j.threads);
        j.shares[seat].end = kernel->tables->tasks * (seat + 1) / j.threads;
        atomic_init(&j.shares[seat].is_taken, false);
    }
    const bool had_memory = has_team ? run_with_team(&first) : run_with_helpers(&first);
    if (has_pool) atomic_flag_clear(&pool_in_use);
    return !had_memory ? OUT_OF_MEMORY : j.cancelled ? RAISED : DONE;
}
