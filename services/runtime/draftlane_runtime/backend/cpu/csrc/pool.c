/* Each thread starts on a contiguous share of the items, which keeps its reads sequential, then takes from the
 * others' shares. A loop ends when its items are done, not when every thread has arrived, so a thread that is asleep
 * or descheduled holds nobody up. Idle threads spin only briefly: the other service may be on the same cores. */
#include "pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SPIN_NANOSECONDS = 300000, SPINS_PER_YIELD = 256, CACHE_LINE = 64 };

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t share; /* end << 32 | next */
    Pool *pool;
    pthread_t handle;
} Member;

struct Pool {
    int threads;
    Task task;
    const void *job;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    atomic_int sleepers;
    atomic_bool stopping;
    _Alignas(CACHE_LINE) atomic_uint loops;
    _Alignas(CACHE_LINE) atomic_int unfinished;
    Member members[];
};

static void relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int claim(Member *member) {
    uint64_t share = atomic_load(&member->share);
    while ((uint32_t)share < share >> 32)
        if (atomic_compare_exchange_weak(&member->share, &share, share + 1)) return (int)(uint32_t)share;
    return -1;
}

/* The task is read only after a claim, and cannot change until that claim is counted as finished. */
static void drain(Pool *pool, int thread) {
    int finished = 0;
    for (int offset = 0; offset < pool->threads; offset++) {
        Member *member = &pool->members[(thread + offset) % pool->threads];
        for (int item; (item = claim(member)) >= 0; finished++) pool->task(pool->job, item, thread);
    }
    if (finished) atomic_fetch_sub(&pool->unfinished, finished);
}

static void await_loop(Pool *pool, unsigned seen) {
    int64_t give_up = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; spins % SPINS_PER_YIELD || nanoseconds() < give_up; spins++) {
        if (atomic_load(&pool->loops) != seen) return;
        relax(spins);
    }
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while (atomic_load(&pool->loops) == seen) pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

static void announce(Pool *pool) {
    atomic_fetch_add(&pool->loops, 1);
    if (atomic_load(&pool->sleepers)) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void *work(void *argument) {
    Member *member = argument;
    Pool *pool = member->pool;
    fesetenv(FE_DFL_ENV); /* a new thread inherits its parent's rounding and flush-to-zero modes */
    for (;;) {
        unsigned seen = atomic_load(&pool->loops);
        if (atomic_load(&pool->stopping)) return NULL;
        drain(pool, (int)(member - pool->members));
        await_loop(pool, seen);
    }
}

Pool *pool_create(int threads) {
    size_t bytes = sizeof(Pool) + (size_t)threads * sizeof(Member);
    Pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->threads = threads;
    for (int thread = 1; thread < threads; thread++) {
        Member *member = &pool->members[thread];
        member->pool = pool;
        if (pthread_create(&member->handle, NULL, work, member)) {
            member->pool = NULL;
            pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_destroy(Pool *pool) {
    atomic_store(&pool->stopping, true);
    announce(pool);
    for (int thread = 1; thread < pool->threads; thread++)
        if (pool->members[thread].pool) pthread_join(pool->members[thread].handle, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

int pool_threads(const Pool *pool) { return pool->threads; }

void pool_for(Pool *pool, int items, Task task, const void *job) {
    if (items <= 1 || pool->threads == 1) {
        for (int item = 0; item < items; item++) task(job, item, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    atomic_store(&pool->unfinished, items);
    for (uint64_t thread = 0, threads = (uint64_t)pool->threads; thread < threads; thread++)
        atomic_store(&pool->members[thread].share, items * (thread + 1) / threads << 32 | items * thread / threads);
    announce(pool);
    drain(pool, 0);
    for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++) relax(spins);
}
