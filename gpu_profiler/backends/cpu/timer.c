/* Times a sequence of kernels, with a spinning pool of threads as a runtime would have. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>

#include "c_call.h"

/* Each side of the handshake has a cache line of its own. */
typedef struct {
    _Alignas(128) atomic_long posted;
    const Call *call; /* NULL tells the helpers to leave */
    _Alignas(128) atomic_long finished;
    atomic_int status;
} Pool;

typedef struct {
    Pool *pool;
    int64_t part;
    pthread_t thread;
} Helper;

enum { SPINS_BEFORE_YIELD = 1 << 14, STACK_STEP_BYTES = 1344, PAGE_BYTES = 4096 };

static void wait_for(atomic_long *counter, long value) {
    for (long spins = 0; atomic_load_explicit(counter, memory_order_acquire) < value; spins++) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        if (spins > SPINS_BEFORE_YIELD) sched_yield();
    }
}

static void run_part(Pool *pool, const Call *call, int64_t part) {
    int status = call->kernel(call->buffers, call->sizes, part, call->parts);
    if (status) pool->status = status;
}

static void *help(void *argument) {
    const Helper *helper = argument;
    Pool *pool = helper->pool;
    for (long turn = 1;; turn++) {
        atomic_fetch_add_explicit(&pool->finished, 1, memory_order_release);
        wait_for(&pool->posted, turn);
        if (!pool->call) return NULL;
        run_part(pool, pool->call, helper->part);
    }
}

static long post(Pool *pool, const Call *call) {
    pool->call = call;
    return atomic_fetch_add_explicit(&pool->posted, 1, memory_order_release) + 1;
}

static void run_calls(Pool *pool, const Call *calls, int64_t count, int64_t repeats) {
    for (int64_t repeat = 0; repeat < repeats; repeat++) {
        for (const Call *call = calls; call < calls + count; call++) {
            long turn = call->parts > 1 ? post(pool, call) : 0;
            run_part(pool, call, 0);
            if (turn) wait_for(&pool->finished, (turn + 1) * (call->parts - 1));
        }
    }
}

/* A new thread may start on its creator's core, and a round is too short for the scheduler to move it. */
static int start_helper(Helper *helper) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
#ifdef __linux__
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) > 1) {
        CPU_CLR(sched_getcpu(), &cores);
        pthread_attr_setaffinity_np(&attributes, sizeof cores, &cores);
    }
#endif
    int error = pthread_create(&helper->thread, &attributes, help, helper);
    pthread_attr_destroy(&attributes);
    return error;
}

/* The time of one pass over `calls`, or a kernel's status negated, or -1 if threads ran out. The helpers
   live only this long, so that they never spin beside the other side of a sample. */
double time_calls_us(const Call *calls, int64_t count, int64_t repeats, int64_t threads) {
    /* Where the stack lies in its page differs between processes, and can move a short kernel's time by
       a tenth through 4K aliasing. Each burst takes another place, and a round keeps its best. */
    static unsigned bursts;
    volatile char shift[1 + bursts++ * STACK_STEP_BYTES % PAGE_BYTES];
    shift[0] = 0;
    Pool pool = {0};
    Helper helpers[threads];
    int64_t started = 1;
    for (; started < threads; started++) {
        helpers[started] = (Helper){.pool = &pool, .part = started};
        if (start_helper(&helpers[started])) break;
    }
    double elapsed_us = -1;
    wait_for(&pool.finished, started - 1);
    if (started == threads) {
        /* A pass short enough to be repeated would feel the other side's use of the caches. */
        run_calls(&pool, calls, count, repeats > 1);
        double start_us = now_us();
        run_calls(&pool, calls, count, repeats);
        elapsed_us = (now_us() - start_us) / repeats;
    }
    post(&pool, NULL);
    while (--started) pthread_join(helpers[started].thread, NULL);
    return pool.status ? -pool.status : elapsed_us;
}
