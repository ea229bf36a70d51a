/* Runs the kernels of op_table.h as ONNX Runtime custom ops.
 *
 * This file is compiled for the baseline instruction set, so that it can choose kernels for any CPU, or refuse it.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "../../gpu_profiler/backends/cpu/ort_values.h"
#include "cpu_features.h"
#include "op_table.h"
#include "workers.h"
#include "fallback.h"
#include "reloading.h"
#include "repacking.h"

enum {
    /* Handing work to another thread costs about a tenth of this. */
    PART_CYCLES = 16000,
    /* A node's first calls, and then one in so many, find out how many threads its session has. */
    FIRST_PROBES = 4,
    PROBE_INTERVAL = 32,
    /* A kernel returns this, or 1 if it is out of memory. */
    INDEX_OUT_OF_RANGE = 2,
};

static size_t best_isa; /* of those that this CPU runs */

typedef struct {
    OrtCustomOp callbacks;
    const FusedOp *op;
} Registration;

/* One node of one session. */
typedef struct {
    const FusedOp *op;
    const Variant *variant;
    atomic_uint shared_calls;
    atomic_long threads; /* the most that have worked on one call */
    Fallback fallback;
    Repacked repacked;
} Instance;

typedef struct {
    const Variant *variant;
    void *const *buffers;
    const int64_t *sizes;
    int64_t parts;
    pthread_t *workers; /* of each part */
    atomic_int status;
} Job;

static OrtStatus *error(int code, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return ort->CreateStatus(code, message);
}

/* Checks an input against the table, and notes the run-time sizes that it is the first to give. */
static OrtStatus *take_input(const FusedOp *op, const OrtKernelContext *context, size_t input, void **buffer,
                             int64_t *sizes, int *fits) {
    const Tensor *wanted = &op->tensors[input];
    int64_t room[wanted->rank + 1];
    Input given;
    TRY(read_input(context, input, room, wanted->rank, &given));
    *buffer = given.data;
    *fits = given.element_type == wanted->element_type && given.rank == wanted->rank;
    for (size_t axis = 0; *fits && axis < given.rank; axis++) {
        int64_t extent = wanted->extents[axis];
        if (extent < 0) {
            int64_t *size = &sizes[SIZE(extent)]; /* SIZE is its own inverse */
            extent = *size = *size < 0 ? given.extents[axis] : *size;
        }
        *fits = given.extents[axis] == extent;
    }
    return NULL;
}

static OrtStatus *make_outputs(const FusedOp *op, OrtKernelContext *context, const int64_t *extents,
                               void **buffers, int *all_empty) {
    *all_empty = 1;
    for (size_t output = 0; output < op->outputs; output++) {
        size_t rank = op->tensors[op->inputs + output].rank;
        int empty = 0;
        for (size_t axis = 0; axis < rank; axis++) empty |= extents[axis] == 0;
        TRY(make_output(context, output, extents, rank, &buffers[output]));
        *all_empty &= empty;
        extents += rank;
    }
    return NULL;
}

static void run_part(void *shared, size_t part) {
    Job *job = shared;
    int status = job->variant->kernel(job->buffers, job->sizes, (int64_t)part, job->parts);
    if (status) job->status = status;
    job->workers[part] = pthread_self();
}

/* Each part of a matmul reads a whole operand, so there should be one part for each thread. The API does
 * not tell their number. A probe offers a part for each core, and counts the threads that take one. */
static OrtStatus *run_job(Instance *instance, OrtKernelContext *context, Job *job, int64_t cycles) {
    int64_t worthwhile = cycles / PART_CYCLES;
    unsigned calls = worthwhile > 1 ? instance->shared_calls++ : 0;
    int is_probe = worthwhile > 1 && (calls < FIRST_PROBES || calls % PROBE_INTERVAL == 0);
    int64_t wanted = is_probe ? most_parts : instance->threads;
    job->parts = worthwhile < 2 ? 1 : worthwhile < wanted ? worthwhile : wanted;
    if (job->parts == 1)
        run_part(job, 0);
    else
        TRY(ort->KernelContext_ParallelFor(context, run_part, (size_t)job->parts, 0, job));
    int64_t threads = is_probe ? distinct_workers(job->workers, job->parts) : 1;
    if (threads > instance->threads) instance->threads = threads;
    if (job->status == INDEX_OUT_OF_RANGE)
        return error(ORT_INVALID_ARGUMENT,
                     "fusemine: indices element out of data bounds: an index of a Gather in this node is "
                     "outside the axis that it picks from");
    return job->status ? error(ORT_FAIL, "fusemine: the kernel is out of memory") : NULL;
}

static OrtStatus *compute(void *kernel, OrtKernelContext *context) {
    Instance *instance = kernel;
    const FusedOp *op = instance->op;
    void *buffers[op->inputs + op->outputs];
    int64_t sizes[op->sizes + 1], extents[op->output_extents + 1];
    int all_empty, fits = 1;
    for (size_t at = 0; at < op->sizes; at++) sizes[at] = -1;
    for (size_t at = 0; fits && at < op->inputs; at++) TRY(take_input(op, context, at, &buffers[at], sizes, &fits));
    int64_t cycles = fits ? op->measure(buffers, sizes, extents) : -1;
    if (cycles < 0) return run_fallback(&instance->fallback, op, context);
    TRY(make_outputs(op, context, extents, buffers + op->inputs, &all_empty));
    if (!take_repacked(&instance->repacked, op, instance->variant, buffers))
        return error(ORT_FAIL, "fusemine: out of memory");
    pthread_t workers[MAX_PARTS];
    Job job = {instance->variant, buffers, sizes, 1, workers, 0};
    return all_empty ? NULL : run_job(instance, context, &job, cycles);
}

static const FusedOp *op_of(const OrtCustomOp *callbacks) { return ((const Registration *)callbacks)->op; }

/* The cap is read for each session, so that one process can try several. */
static OrtStatus *choose_isa(size_t *isa) {
    const char *cap = getenv("FUSEMINE_MAX_ISA");
    *isa = best_isa;
    if (!cap || !*cap || fusemine_isa_count == 1) return NULL;
    for (size_t at = 0; at < fusemine_isa_count; at++) {
        if (strcasecmp(cap, fusemine_isas[at].name)) continue;
        if (at < best_isa) *isa = at;
        return NULL;
    }
    return error(ORT_INVALID_ARGUMENT, "fusemine: FUSEMINE_MAX_ISA is '%s'. Set it to sse2, avx2 or avx512.", cap);
}

static OrtStatus *create(const OrtCustomOp *self, const OrtApi *api, const OrtKernelInfo *info, void **kernel) {
    size_t isa;
    TRY(choose_isa(&isa));
    Instance *instance = *kernel = calloc(1, sizeof *instance);
    if (!instance) return error(ORT_FAIL, "fusemine: out of memory");
    instance->op = op_of(self);
    instance->variant = &instance->op->variants[isa];
    instance->threads = 1;
    pthread_mutex_init(&instance->repacked.lock, NULL);
    pthread_mutex_init(&instance->fallback.lock, NULL);
    const char *trace =
        fusemine_isa_count > 1 ? "fusemine: %s runs as a kernel for %s\n" : "fusemine: %s runs as a kernel\n";
    if (getenv("FUSEMINE_TRACE")) fprintf(stderr, trace, instance->op->name, fusemine_isas[isa].name);
    return NULL;
}

static void destroy(void *kernel) {
    Instance *instance = kernel;
    close_fallback(&instance->fallback);
    close_repacked(&instance->repacked, instance->op);
    free(instance);
}

static const char *name(const OrtCustomOp *self) { return op_of(self)->name; }
static const char *provider(const OrtCustomOp *self) { return "CPUExecutionProvider"; }
static size_t input_count(const OrtCustomOp *self) { return op_of(self)->inputs; }
static size_t output_count(const OrtCustomOp *self) { return op_of(self)->outputs; }
static int input_type(const OrtCustomOp *self, size_t at) { return op_of(self)->tensors[at].element_type; }
static int output_type(const OrtCustomOp *self, size_t at) { return input_type(self, input_count(self) + at); }
static int the_default(const OrtCustomOp *self, size_t at) { return 0; }

static const OrtCustomOp CALLBACKS = {
    .version = ORT_API_VERSION,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = input_type,
    .GetInputTypeCount = input_count,
    .GetOutputType = output_type,
    .GetOutputTypeCount = output_count,
    .KernelDestroy = destroy,
    .GetInputCharacteristic = the_default,
    .GetOutputCharacteristic = the_default,
    .GetInputMemoryType = the_default,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
};

/* ONNX Runtime keeps pointers to these, and frees none: they live as long as the library is loaded. */
static Registration *registrations;
static OrtCustomOpDomain *domain;
static pthread_mutex_t domain_lock = PTHREAD_MUTEX_INITIALIZER;

static OrtStatus *make_domain(void) {
    OrtCustomOpDomain *made;
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
    most_parts = cores < 2 ? 2 : cores < MAX_PARTS ? cores : MAX_PARTS;
    while (best_isa + 1 < fusemine_isa_count && !lacking_cpu_feature(fusemine_isas[best_isa + 1].macros)) best_isa++;
    registrations = calloc(fusemine_op_count, sizeof *registrations);
    if (!registrations) return error(ORT_FAIL, "fusemine: out of memory");
    TRY(ort->CreateCustomOpDomain(fusemine_domain, &made));
    for (size_t at = 0; at < fusemine_op_count; at++) {
        registrations[at] = (Registration){CALLBACKS, &fusemine_ops[at]};
        TRY(ort->CustomOpDomain_Add(made, &registrations[at].callbacks));
    }
    domain = made;
    return NULL;
}

static OrtStatus *register_ops(OrtSessionOptions *options) {
    const char *lacking = lacking_cpu_feature(fusemine_isas[0].macros);
    if (lacking)
        return error(ORT_FAIL,
                     "fusemine: this kernel library needs %s, which this CPU lacks. Run `fusemine apply` on "
                     "this machine, or with --portable for any x86-64 machine.",
                     lacking);
    /* Models with equal kernels have one domain, which may be added only once. The entry also lets
     * a user see which library is loaded. */
    int registered;
    TRY(ort->HasSessionConfigEntry(options, fusemine_domain, &registered));
    if (registered) return NULL;
    pthread_mutex_lock(&domain_lock);
    OrtStatus *unmade = domain ? NULL : make_domain();
    pthread_mutex_unlock(&domain_lock);
    TRY(unmade);
    TRY(ort->AddCustomOpDomain(options, domain));
    return ort->AddSessionConfigEntry(options, fusemine_domain, "loaded");
}

__attribute__((visibility("default"))) OrtStatus *RegisterCustomOps(OrtSessionOptions *options,
                                                                    const OrtApiBase *base) {
    TRY(open_api(base));
    int is_replaced;
    TRY(register_successors(options, base, &is_replaced));
    return is_replaced ? NULL : register_ops(options);
}
