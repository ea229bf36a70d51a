/* A clock inside an ONNX Runtime session: a custom op that stands between the runtime's own nodes.
 *
 * Each of its nodes is a stop, which may start the clock, run kernels on the session's threads, and
 * read the clock. So the cost of entering the session is in no time that it gives.
 */
#include <stdatomic.h>
#include <stdlib.h>
#ifdef __FMA__
#include <immintrin.h>
#endif

#include "c_call.h"
#include "ort_values.h"

enum { LINE_BYTES = 64, WAKE_TIMEOUT_US = 5000, RAMP_US = 1000, FLOAT = 1, VARIADIC = 2 };

typedef struct {
    const Call *calls;
    int64_t count;
    int64_t starts_clock, reads_clock; /* before and after its calls */
    int64_t inputs, outputs;           /* of its node, to fetch as an applied model's node would */
} Stop;

typedef struct {
    const volatile char *start;
    int64_t bytes;
} Span;

typedef struct {
    const Stop *stops;
    int64_t threads;
    /* Before a pass, each thread reads all of `sweep`, which evicts the weights, and then its share of
       each `warm` span. */
    Span sweep;
    const Span *warm;
    int64_t warm_count;
    int64_t reached, status;
    double elapsed_us, started_us;
} Pass;

/* The pass in hand. Only one session runs at a time. */
Pass fusemine_pass;

static void touch(Span span, int64_t part, int64_t parts) {
    for (int64_t at = span.bytes * part / parts; at < span.bytes * (part + 1) / parts; at += LINE_BYTES)
        (void)span.start[at];
}

/* After a long spell without arithmetic a core multiplies at half speed for a while, and in a model
   there are no such spells. */
static void multiply_for(double us) {
#ifdef __FMA__
    enum { CHAINS = 10 };
    __m256 sums[CHAINS], half = _mm256_set1_ps(0.5f);
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = half;
    for (double end_us = now_us() + us; now_us() < end_us;)
        for (int turn = 0; turn < 200; turn++)
#pragma GCC unroll 10
            for (int chain = 0; chain < CHAINS; chain++) {
                sums[chain] = _mm256_fmadd_ps(sums[chain], half, half);
                __asm__ volatile("" : "+x"(sums[chain]));
            }
#endif
}

/* The threads wait for each other, so that each takes one share, and all are awake as in a model. */
static void get_ready(void *counter, size_t part) {
    const Pass *pass = &fusemine_pass;
    atomic_long *arrived = counter;
    double deadline_us = now_us() + WAKE_TIMEOUT_US;
    for (++*arrived; *arrived < pass->threads && now_us() < deadline_us;) {}
    double swept_from_us = now_us();
    touch(pass->sweep, 0, 1);
    if (now_us() - swept_from_us > RAMP_US) multiply_for(RAMP_US);
    for (int64_t at = 0; at < pass->warm_count; at++) touch(pass->warm[at], (int64_t)part, pass->threads);
}

static void run_part(void *shared, size_t part) {
    const Call *call = shared;
    int status = call->kernel(call->buffers, call->sizes, (int64_t)part, call->parts);
    if (status) __atomic_store_n(&fusemine_pass.status, status, __ATOMIC_RELAXED);
}

static OrtStatus *share(OrtKernelContext *context, void (*work)(void *, size_t), int64_t parts, void *data) {
    if (parts > 1) return ort->KernelContext_ParallelFor(context, work, (size_t)parts, 0, data);
    work(data, 0);
    return NULL;
}

static OrtStatus *fetch_tensors(const Stop *stop, OrtKernelContext *context) {
    int64_t extent = 1;
    Input input;
    for (int64_t at = 0; at < stop->inputs; at++) TRY(read_input(context, (size_t)at, &extent, 1, &input));
    for (int64_t at = 0; at < stop->outputs; at++) TRY(make_output(context, (size_t)at, &extent, 1, &input.data));
    return NULL;
}

static OrtStatus *compute(void *kernel, OrtKernelContext *context) {
    Pass *pass = &fusemine_pass;
    const Stop *stop = &pass->stops[pass->reached];
    atomic_long arrived = 0;
    if (!pass->reached++) TRY(share(context, get_ready, pass->threads, &arrived));
    if (stop->starts_clock) pass->started_us = now_us();
    TRY(fetch_tensors(stop, context));
    for (const Call *call = stop->calls; call < stop->calls + stop->count; call++)
        TRY(share(context, run_part, call->parts, (void *)call));
    if (stop->reads_clock) pass->elapsed_us += now_us() - pass->started_us;
    return NULL;
}

static OrtStatus *create(const OrtCustomOp *self, const OrtApi *api, const OrtKernelInfo *info, void **kernel) {
    *kernel = NULL;
    return NULL;
}

static const char *name(const OrtCustomOp *self) { return "Stop"; }
static const char *provider(const OrtCustomOp *self) { return "CPUExecutionProvider"; }
static size_t one(const OrtCustomOp *self) { return 1; }
static int float_type(const OrtCustomOp *self, size_t at) { return FLOAT; }
static int variadic(const OrtCustomOp *self, size_t at) { return VARIADIC; }
static int zero(const OrtCustomOp *self) { return 0; }
static int yes(const OrtCustomOp *self) { return 1; }
static int the_default(const OrtCustomOp *self, size_t at) { return 0; }

/* Its tensors are dummies of one element: the kernels work on the arena. */
static const OrtCustomOp STOP = {
    .version = ORT_API_VERSION,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = float_type,
    .GetInputTypeCount = one,
    .GetOutputType = float_type,
    .GetOutputTypeCount = one,
    .KernelDestroy = free,
    .GetInputCharacteristic = variadic,
    .GetOutputCharacteristic = variadic,
    .GetInputMemoryType = the_default,
    .GetVariadicInputMinArity = zero,
    .GetVariadicInputHomogeneity = yes,
    .GetVariadicOutputMinArity = zero,
    .GetVariadicOutputHomogeneity = yes,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
};

OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static OrtCustomOpDomain *domain;
    TRY(open_api(base));
    if (!domain) {
        TRY(ort->CreateCustomOpDomain("fusemine.timer", &domain));
        TRY(ort->CustomOpDomain_Add(domain, &STOP));
    }
    return ort->AddCustomOpDomain(options, domain);
}
