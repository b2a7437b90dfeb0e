/* Runs a band of kernels tile by tile, on a pool of threads. See tiling.py.
 *
 * The caller works too, and takes every chunk that no one else has. So it never waits for a thread
 * that has not started, as when BLAS or another process has the other cores.
 */
#include <stdatomic.h>
#include <stdint.h>

enum { MAX_CHUNKS = 64, SPINS = 2000, YIELDS = 400, STACK_BYTES = 8 << 20 };

#ifdef _WIN32
#include <windows.h>
typedef HANDLE thread;
static SRWLOCK turn = SRWLOCK_INIT, bed = SRWLOCK_INIT;
static CONDITION_VARIABLE bell = CONDITION_VARIABLE_INIT;
#define try_lock(lock) TryAcquireSRWLockExclusive(lock)
#define lock(lock) AcquireSRWLockExclusive(lock)
#define unlock(lock) ReleaseSRWLockExclusive(lock)
#define await_bell() SleepConditionVariableSRW(&bell, &bed, INFINITE, 0)
#define ring_bell() WakeAllConditionVariable(&bell)
#define give_way() SwitchToThread()
#define THREAD_RESULT DWORD WINAPI
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
typedef pthread_t thread;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER, bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t bell = PTHREAD_COND_INITIALIZER;
#define try_lock(lock) (pthread_mutex_trylock(lock) == 0)
#define lock(lock) pthread_mutex_lock(lock)
#define unlock(lock) pthread_mutex_unlock(lock)
#define await_bell() pthread_cond_wait(&bell, &bed)
#define ring_bell() pthread_cond_broadcast(&bell)
#define give_way() sched_yield()
#define THREAD_RESULT void *
#endif

typedef void **(*tile_kernel)(void **, int64_t lo, int64_t hi, int64_t chunk, char *local);

/* Its entries of the table, as table.py writes them. */
typedef struct {
    int64_t entries, length, tile, chunks, threads, local_bytes;
    char *local;
    void *kernels[];
} band;

typedef struct {
    band *band;
    atomic_char taken[MAX_CHUNKS];
} job;

/* Whoever holds `turn` owns the pool. */
static thread workers[MAX_CHUNKS];
static int hired;
static _Atomic(job *) offered;
static atomic_uint calls;
static atomic_int working, asleep, dismissed;

static void run_chunk(band *b, int64_t chunk, int64_t seat) {
    int64_t tiles = (b->length + b->tile - 1) / b->tile;
    for (int64_t t = chunk * tiles / b->chunks; t < (chunk + 1) * tiles / b->chunks; t++) {
        int64_t lo = t * b->tile, hi = lo + b->tile < b->length ? lo + b->tile : b->length;
        for (void **next = b->kernels; next < b->kernels + b->entries;)
            next = ((tile_kernel)next[0])(next + 1, lo, hi, chunk, b->local + seat * b->local_bytes);
    }
}

/* Each starts with the same share at each call, which its cache may still hold. It then takes what
 * is left of the others', from the far end. */
static void work(job *j, int64_t seat) {
    int64_t chunks = j->band->chunks, threads = j->band->threads;
    int64_t start = seat * chunks / threads, share = (seat + 1) * chunks / threads - start;
    for (int64_t i = 0; i < chunks; i++) {
        int64_t chunk = (start + (i < share ? i : chunks - 1 - (i - share))) % chunks;
        if (!j->taken[chunk] && !atomic_exchange(&j->taken[chunk], 1))
            run_chunk(j->band, chunk, seat);
    }
}

static void pause_briefly(int times_so_far) {
    if (times_so_far >= SPINS) give_way();
#if defined(__x86_64__)
    else __builtin_ia32_pause();
#elif defined(__aarch64__)
    else __asm__ volatile("isb");
#endif
}

/* The next band often follows within microseconds, and waking a thread takes far longer. */
static void await_call(unsigned last) {
    for (int i = 0; i < SPINS + YIELDS && calls == last; i++) pause_briefly(i);
    if (calls != last) return;
    lock(&bed);
    asleep++;
    while (calls == last) await_bell();
    asleep--;
    unlock(&bed);
}

static THREAD_RESULT serve(void *seat) {
    for (;;) {
        unsigned last = calls;
        if (dismissed) return 0;
        working++;
        job *j = offered;
        if (j && (intptr_t)seat < j->band->threads) work(j, (intptr_t)seat);
        working--;
        await_call(last);
    }
}

static void call_workers(void) {
    calls++;
    if (asleep) {
        lock(&bed);
        ring_bell();
        unlock(&bed);
    }
}

#ifdef _WIN32
static int hire(intptr_t seat) {
    workers[seat - 1] = CreateThread(0, STACK_BYTES, serve, (void *)seat, STACK_SIZE_PARAM_IS_A_RESERVATION, 0);
    return workers[seat - 1] != 0;
}
#else
/* A child would have none of the threads, so they end before a fork. Both sides hire new ones. */
static void before_fork(void) {
    lock(&turn);
    dismissed = 1;
    call_workers();
    while (hired) pthread_join(workers[--hired], 0);
    dismissed = 0;
}

static void after_fork(void) { unlock(&turn); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
}

static int hire(intptr_t seat) {
    pthread_attr_t settings;
    sigset_t all, usual; /* signals are for Python's threads */
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    int failed = pthread_create(&workers[seat - 1], &settings, serve, (void *)seat);
    pthread_sigmask(SIG_SETMASK, &usual, 0);
    pthread_attr_destroy(&settings);
    return !failed;
}
#endif

/* A kernel like any other. While another of Python's threads has the pool, it runs alone. */
void **run_band(void **p) {
    band *b = (band *)p;
    if (b->threads > 1 && try_lock(&turn)) {
        job j = {b, {0}};
        while (hired < b->threads - 1 && hire(hired + 1)) hired++;
        offered = &j;
        call_workers();
        work(&j, 0);
        offered = 0;
        for (int i = 0; working; i += i < SPINS) pause_briefly(i);
        unlock(&turn);
    } else {
        for (int64_t chunk = 0; chunk < b->chunks; chunk++) run_chunk(b, chunk, 0);
    }
    return b->kernels + b->entries;
}
