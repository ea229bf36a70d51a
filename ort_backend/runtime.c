/* Runs the kernels of op_table.h as ONNX Runtime custom ops.
 *
 * This file is compiled for the baseline instruction set, so that it can refuse any CPU politely.
 */
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "../gpu_profiler/ort_api.h"
#include "cpu_features.h"
#include "op_table.h"

enum {
    /* Handing work to another thread costs about a tenth of this. */
    PART_CYCLES = 16000,
    MAX_PARTS = 64,
    /* After this many calls in which no other thread helped, only every such call is split. */
    LONELY_CALLS = 32,
};

#define TRY(call)                    \
    do {                             \
        OrtStatus *failure = (call); \
        if (failure) return failure; \
    } while (0)

static const OrtApi *ort;

typedef struct {
    OrtCustomOp callbacks;
    const FusedOp *op;
} Registration;

/* One node of one session. */
typedef struct {
    const FusedOp *op;
    atomic_uint lonely_calls;
} Instance;

typedef struct {
    const FusedOp *op;
    void *const *buffers;
    const int64_t *sizes;
    int64_t parts;
    pthread_t caller;
    atomic_int failed, helped;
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
static OrtStatus *check_input(const FusedOp *op, size_t input, const OrtTensorInfo *info, int64_t *sizes) {
    const Tensor *wanted = &op->tensors[input];
    int element_type;
    size_t rank;
    TRY(ort->GetTensorElementType(info, &element_type));
    TRY(ort->GetDimensionsCount(info, &rank));
    if (element_type != wanted->element_type || rank != wanted->rank)
        return error(ORT_INVALID_ARGUMENT,
                     "fusemine: input %zu has element type %d and rank %zu, but the kernel takes %d and %zu",
                     input, element_type, rank, wanted->element_type, wanted->rank);
    int64_t extents[rank + 1];
    TRY(ort->GetDimensions(info, extents, rank));
    for (size_t axis = 0; axis < rank; axis++) {
        int64_t extent = wanted->extents[axis];
        if (extent < 0) {
            int64_t *size = &sizes[SIZE(extent)]; /* SIZE is its own inverse */
            extent = *size = *size < 0 ? extents[axis] : *size;
        }
        if (extents[axis] != extent)
            return error(ORT_INVALID_ARGUMENT,
                         "fusemine: input %zu has extent %lld on axis %zu, but the kernel needs %lld there. "
                         "For such shapes, run the model without its kernel library.",
                         input, (long long)extents[axis], axis, (long long)extent);
    }
    return NULL;
}

static OrtStatus *read_inputs(const FusedOp *op, OrtKernelContext *context, void **buffers, int64_t *sizes) {
    for (size_t at = 0; at < op->sizes; at++) sizes[at] = -1;
    for (size_t input = 0; input < op->inputs; input++) {
        OrtValue *value;
        OrtTensorInfo *info;
        TRY(ort->KernelContext_GetInput(context, input, &value));
        TRY(ort->GetTensorTypeAndShape(value, &info));
        OrtStatus *mismatch = check_input(op, input, info, sizes);
        ort->ReleaseTensorTypeAndShapeInfo(info);
        TRY(mismatch);
        TRY(ort->GetTensorMutableData(value, &buffers[input]));
    }
    return NULL;
}

static OrtStatus *make_outputs(const FusedOp *op, OrtKernelContext *context, const int64_t *extents,
                               void **buffers, int *all_empty) {
    *all_empty = 1;
    for (size_t output = 0; output < op->outputs; output++) {
        size_t rank = op->tensors[op->inputs + output].rank;
        int empty = 0;
        for (size_t axis = 0; axis < rank; axis++) {
            if (extents[axis] < 0)
                return error(ORT_INVALID_ARGUMENT, "fusemine: the inputs are too small for output %zu", output);
            empty |= extents[axis] == 0;
        }
        OrtValue *value;
        TRY(ort->KernelContext_GetOutput(context, output, extents, rank, &value));
        TRY(ort->GetTensorMutableData(value, &buffers[output]));
        *all_empty &= empty;
        extents += rank;
    }
    return NULL;
}

static void run_part(void *shared, size_t part) {
    Job *job = shared;
    if (job->op->kernel(job->buffers, job->sizes, (int64_t)part, job->parts)) job->failed = 1;
    if (!job->helped && !pthread_equal(job->caller, pthread_self())) job->helped = 1;
}

/* The API does not tell the pool's size. A power of two shares out evenly among few threads. */
static int64_t part_count(int64_t cycles) {
    int64_t parts = 1;
    while (parts < MAX_PARTS && cycles >= 2 * parts * PART_CYCLES) parts *= 2;
    return parts;
}

static OrtStatus *run_job(Instance *instance, OrtKernelContext *context, Job *job) {
    if (job->parts > 1) {
        unsigned calls = instance->lonely_calls++;
        if (calls > LONELY_CALLS && calls % LONELY_CALLS) job->parts = 1;
    }
    if (job->parts == 1)
        run_part(job, 0);
    else
        TRY(ort->KernelContext_ParallelFor(context, run_part, (size_t)job->parts, 0, job));
    if (job->helped) instance->lonely_calls = 0;
    return job->failed ? error(ORT_FAIL, "fusemine: the kernel is out of memory") : NULL;
}

static OrtStatus *compute(void *kernel, OrtKernelContext *context) {
    Instance *instance = kernel;
    const FusedOp *op = instance->op;
    void *buffers[op->inputs + op->outputs];
    int64_t sizes[op->sizes + 1], extents[op->output_extents + 1];
    int all_empty;
    TRY(read_inputs(op, context, buffers, sizes));
    int64_t cycles = op->measure(sizes, extents);
    TRY(make_outputs(op, context, extents, buffers + op->inputs, &all_empty));
    Job job = {op, buffers, sizes, part_count(cycles), pthread_self(), 0, 0};
    return all_empty ? NULL : run_job(instance, context, &job);
}

static const FusedOp *op_of(const OrtCustomOp *callbacks) { return ((const Registration *)callbacks)->op; }

static OrtStatus *create(const OrtCustomOp *self, const OrtApi *api, const OrtKernelInfo *info, void **kernel) {
    Instance *instance = *kernel = calloc(1, sizeof *instance);
    if (!instance) return error(ORT_FAIL, "fusemine: out of memory");
    instance->op = op_of(self);
    if (getenv("FUSEMINE_TRACE")) fprintf(stderr, "fusemine: %s runs as a kernel\n", instance->op->name);
    return NULL;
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
    .KernelDestroy = free,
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

__attribute__((visibility("default"))) OrtStatus *RegisterCustomOps(OrtSessionOptions *options,
                                                                    const OrtApiBase *base) {
    const OrtApi *api = base->GetApi(ORT_API_VERSION);
    if (!api) return base->GetApi(1)->CreateStatus(ORT_FAIL, "fusemine: kernels need ONNX Runtime 1.18 or later");
    ort = api;
    const char *lacking = lacking_cpu_feature();
    if (lacking)
        return error(ORT_FAIL,
                     "fusemine: this kernel library needs %s, which this CPU lacks. Run `fusemine apply` on "
                     "this machine, or with --portable for any machine that has AVX2.",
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
