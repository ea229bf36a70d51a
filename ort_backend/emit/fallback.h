/* Runs the ops that a kernel replaces, in a session of their own, for shapes that it was not made for.
 *
 * ONNX Runtime does not hold a model to the shapes that it declares: two inputs may share a dimension's
 * name and still broadcast. Such a call gets the runtime's own answer, or its own error.
 */
typedef struct OrtEnv OrtEnv;
typedef struct OrtSession OrtSession;

typedef union {
    ORT_SLOT(3, OrtStatus *, CreateEnv, int severity, const char *name, OrtEnv **);
    ORT_SLOT(8, OrtStatus *, CreateSessionFromArray, const OrtEnv *, const void *, size_t,
             const OrtSessionOptions *, OrtSession **);
    ORT_SLOT(9, OrtStatus *, Run, OrtSession *, const void *options, const char *const *input_names,
             OrtValue *const *inputs, size_t, const char *const *output_names, size_t, OrtValue **outputs);
    ORT_SLOT(10, OrtStatus *, CreateSessionOptions, OrtSessionOptions **);
    ORT_SLOT(19, OrtStatus *, DisableCpuMemArena, OrtSessionOptions *);
    ORT_SLOT(22, OrtStatus *, SetSessionLogSeverityLevel, OrtSessionOptions *, int);
    ORT_SLOT(23, OrtStatus *, SetSessionGraphOptimizationLevel, OrtSessionOptions *, int);
    ORT_SLOT(24, OrtStatus *, SetIntraOpNumThreads, OrtSessionOptions *, int);
    ORT_SLOT(92, void, ReleaseEnv, OrtEnv *);
    ORT_SLOT(95, void, ReleaseSession, OrtSession *);
    ORT_SLOT(96, void, ReleaseValue, OrtValue *);
    ORT_SLOT(100, void, ReleaseSessionOptions, OrtSessionOptions *);
} OrtSessionApi;

#define SESSIONS ((const OrtSessionApi *)ort)

enum {
    ORT_ONLY_FATAL_MESSAGES = 4,
    ORT_BASIC_OPTIMISATIONS = 1,
    ONNX_INT32 = 6,
    ONNX_INT64 = 7,
    MOST_AXES = 64,
    /* Inputs that are smaller in all make too little work to wake threads for. A weight is read many times. */
    SHARED_BYTES = 1 << 18,
    WEIGHT_REUSE = 4,
    /* A session's threads wake up within this. */
    WAKING_US = 1000,
};

typedef struct {
    size_t rank;
    int64_t extents[MOST_AXES];
} Shape;

/* All of it is made by the first call that needs it. */
typedef struct {
    pthread_mutex_t lock;
    int64_t threads;         /* of the node's own session */
    OrtSession *sessions[2]; /* with one thread, and with as many as that */
    uint64_t last_inputs;    /* a hash of their shapes */
    Shape *last_outputs;
} Fallback;

typedef struct {
    pthread_mutex_t lock;
    int is_done;
    OrtSession *session;
    size_t parts;
    const FusedOp *op;
    OrtValue **inputs, **results;
    OrtStatus *failure;
} FallbackRun;

static OrtStatus *out_of_memory(void) { return ort->CreateStatus(ORT_FAIL, "fusemine: out of memory"); }

static OrtStatus *shape_of(const OrtValue *value, Shape *shape) {
    OrtTensorInfo *info;
    TRY(ort->GetTensorTypeAndShape(value, &info));
    OrtStatus *failure = ort->GetDimensionsCount(info, &shape->rank);
    if (!failure && shape->rank > MOST_AXES) failure = ort->CreateStatus(ORT_FAIL, "fusemine: a tensor has too many axes");
    if (!failure) failure = ort->GetDimensions(info, shape->extents, shape->rank);
    ort->ReleaseTensorTypeAndShapeInfo(info);
    return failure;
}

static size_t bytes_of(const Tensor *tensor, const int64_t *extents, size_t rank) {
    size_t bytes = tensor->element_bytes;
    for (size_t axis = 0; axis < rank; axis++) bytes *= (size_t)extents[axis];
    return bytes;
}

static size_t weight_bytes(const Tensor *tensor) { return bytes_of(tensor, tensor->extents, tensor->rank); }

/* Whether the session holds the input as a constant, and so unpacks and packs it once. A model has under 2 GB. */
static int is_held(const FusedOp *op, size_t input) {
    return op->tensors[input].is_constant && weight_bytes(&op->tensors[input]) < (3u << 29) / op->inputs;
}

/* Protobuf, written from its end, so that each length is known when it is needed. These give the new start. */
enum { MODEL_IR_VERSION = 1, MODEL_GRAPH = 7, GRAPH_INITIALIZER = 5 };
enum { TENSOR_DIMS = 1, TENSOR_DATA_TYPE = 2, TENSOR_NAME = 8, TENSOR_RAW_DATA = 9 };
enum { WIRE_NUMBER = 0, WIRE_LENGTH = 2, MOST_FIELD_BYTES = 16, LAST_IR_WITHOUT_DEFAULTS = 3 };

static char *put_bytes(char *end, const void *bytes, size_t count) { return memcpy(end - count, bytes, count); }

static char *put_field(char *end, int field, int wire, uint64_t number) {
    unsigned char bytes[MOST_FIELD_BYTES] = {(unsigned char)(field << 3 | wire)};
    size_t count = 1;
    for (; number >= 0x80; number >>= 7) bytes[count++] = (unsigned char)(number | 0x80);
    bytes[count++] = (unsigned char)number;
    return put_bytes(end, bytes, count);
}

static char *put_initializer(char *end, const Tensor *tensor, const char *name, const void *data) {
    char *start = put_bytes(end, data, weight_bytes(tensor));
    start = put_field(start, TENSOR_RAW_DATA, WIRE_LENGTH, weight_bytes(tensor));
    start = put_field(put_bytes(start, name, strlen(name)), TENSOR_NAME, WIRE_LENGTH, strlen(name));
    start = put_field(start, TENSOR_DATA_TYPE, WIRE_NUMBER, (uint64_t)tensor->element_type);
    for (size_t axis = tensor->rank; axis--;)
        start = put_field(start, TENSOR_DIMS, WIRE_NUMBER, (uint64_t)tensor->extents[axis]);
    start = put_field(start, GRAPH_INITIALIZER, WIRE_LENGTH, (uint64_t)(end - start));
    start = put_field(start, MODEL_GRAPH, WIRE_LENGTH, (uint64_t)(end - start));
    /* In that version an input with an initializer is a constant. */
    return put_field(start, MODEL_IR_VERSION, WIRE_NUMBER, LAST_IR_WITHOUT_DEFAULTS);
}

/* Fields that follow a message are merged into it, so the weights can go after the fallback's model. */
static OrtStatus *load_fallback(const FusedOp *op, OrtValue **inputs, OrtSessionOptions *options, OrtSession **session) {
    void *data[op->inputs + 1];
    size_t room = op->fallback_bytes;
    for (size_t at = 0; at < op->inputs; at++) {
        if (!is_held(op, at)) continue;
        Shape shape;
        TRY(shape_of(inputs[at], &shape));
        if (bytes_of(&op->tensors[at], shape.extents, shape.rank) != weight_bytes(&op->tensors[at]))
            return ort->CreateStatus(ORT_INVALID_ARGUMENT, "fusemine: a weight of this node has changed its size");
        TRY(ort->GetTensorMutableData(inputs[at], &data[at]));
        room += weight_bytes(&op->tensors[at]) + (op->tensors[at].rank + 8) * MOST_FIELD_BYTES;
    }
    char *model = malloc(room);
    if (!model) return out_of_memory();
    char *start = model + room;
    for (size_t at = 0; at < op->inputs; at++)
        if (is_held(op, at)) start = put_initializer(start, &op->tensors[at], op->names[at], data[at]);
    start = put_bytes(start, op->fallback, op->fallback_bytes);
    /* A process has one environment, which whoever runs this node keeps alive. */
    OrtEnv *environment;
    OrtStatus *failure = SESSIONS->CreateEnv(ORT_ONLY_FATAL_MESSAGES, "fusemine", &environment);
    if (!failure) {
        failure = SESSIONS->CreateSessionFromArray(environment, start, (size_t)(model + room - start), options, session);
        SESSIONS->ReleaseEnv(environment);
    }
    free(model);
    return failure;
}

static OrtStatus *configure_fallback(OrtSessionOptions *options, int64_t threads) {
    TRY(SESSIONS->SetIntraOpNumThreads(options, (int)threads));
    TRY(ort->AddSessionConfigEntry(options, "session.force_spinning_stop", "1"));
    /* An arena for each node would keep the memory that the model's own arena hands from one node to the next. */
    TRY(SESSIONS->DisableCpuMemArena(options));
    TRY(SESSIONS->SetSessionLogSeverityLevel(options, ORT_ONLY_FATAL_MESSAGES));
    return SESSIONS->SetSessionGraphOptimizationLevel(options, ORT_BASIC_OPTIMISATIONS);
}

static OrtStatus *open_fallback(const FusedOp *op, OrtValue **inputs, int64_t threads, OrtSession **session) {
    if (getenv("FUSEMINE_TRACE"))
        fprintf(stderr, "fusemine: %s got shapes that it leaves to ONNX Runtime's ops, on %d thread%s\n", op->name,
                (int)threads, threads > 1 ? "s" : "");
    OrtSessionOptions *options;
    TRY(SESSIONS->CreateSessionOptions(&options));
    OrtStatus *failure = configure_fallback(options, threads);
    if (!failure) failure = load_fallback(op, inputs, options, session);
    SESSIONS->ReleaseSessionOptions(options);
    return failure;
}

static void close_fallback(Fallback *fallback) {
    for (size_t at = 0; at < 2; at++)
        if (fallback->sessions[at]) SESSIONS->ReleaseSession(fallback->sessions[at]);
    free(fallback->last_outputs);
    pthread_mutex_destroy(&fallback->lock);
}

static void report_for_work(void *workers, size_t part) {
    ((pthread_t *)workers)[part] = pthread_self();
    usleep(WAKING_US);
}

/* Under the lock. After inputs of the same shapes the results' are known, and they need not be copied. */
static OrtStatus *prepare_fallback(Fallback *fallback, OrtKernelContext *context, uint64_t shapes, size_t bytes,
                                   FallbackRun *run) {
    if (bytes >= SHARED_BYTES && !fallback->threads) {
        pthread_t workers[MAX_PARTS];
        TRY(ort->KernelContext_ParallelFor(context, report_for_work, (size_t)most_parts, 0, workers));
        fallback->threads = distinct_workers(workers, most_parts);
    }
    const int is_shared = bytes >= SHARED_BYTES && fallback->threads > 1;
    OrtSession **session = &fallback->sessions[is_shared];
    if (!*session) TRY(open_fallback(run->op, run->inputs, is_shared ? fallback->threads : 1, session));
    run->session = *session;
    run->parts = is_shared ? (size_t)fallback->threads : 1;
    const Shape *known = shapes == fallback->last_inputs ? fallback->last_outputs : NULL;
    for (size_t at = 0; known && at < run->op->outputs; at++)
        TRY(ort->KernelContext_GetOutput(context, at, known[at].extents, known[at].rank, &run->results[at]));
    return NULL;
}

/* One thread of the node's session runs it. The others sleep here, since their spinning would take its cores. */
static void run_once(void *shared, size_t part) {
    FallbackRun *run = shared;
    const FusedOp *op = run->op;
    pthread_mutex_lock(&run->lock);
    if (!run->is_done) {
        const char *names[op->inputs + 1];
        OrtValue *fed[op->inputs + 1];
        size_t count = 0;
        for (size_t at = 0; at < op->inputs; at++)
            if (!is_held(op, at)) names[count] = op->names[at], fed[count++] = run->inputs[at];
        run->failure =
            SESSIONS->Run(run->session, NULL, names, fed, count, op->names + op->inputs, op->outputs, run->results);
        run->is_done = 1;
    }
    pthread_mutex_unlock(&run->lock);
}

static OrtStatus *copy_outputs(const FallbackRun *run, OrtKernelContext *context, Shape *shapes) {
    for (size_t at = 0; at < run->op->outputs; at++) {
        void *from, *to;
        TRY(shape_of(run->results[at], &shapes[at]));
        TRY(ort->GetTensorMutableData(run->results[at], &from));
        TRY(make_output(context, at, shapes[at].extents, shapes[at].rank, &to));
        const size_t bytes = bytes_of(&run->op->tensors[run->op->inputs + at], shapes[at].extents, shapes[at].rank);
        if (bytes) memcpy(to, from, bytes);
    }
    return NULL;
}

static OrtStatus *hand_over(Fallback *fallback, const FallbackRun *run, OrtKernelContext *context, uint64_t inputs) {
    Shape *shapes = malloc(run->op->outputs * sizeof *shapes);
    OrtStatus *failure = shapes ? copy_outputs(run, context, shapes) : out_of_memory();
    for (size_t at = 0; at < run->op->outputs; at++) SESSIONS->ReleaseValue(run->results[at]);
    pthread_mutex_lock(&fallback->lock);
    free(failure ? shapes : fallback->last_outputs);
    if (!failure) fallback->last_inputs = inputs, fallback->last_outputs = shapes;
    pthread_mutex_unlock(&fallback->lock);
    return failure;
}

static uint64_t hashed(uint64_t hash, uint64_t number) {
    hash = ((hash ^ number) + 1) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 29;
}

/* Of an input that a result's shape may follow from, such as a Reshape's, the elements count too. */
static OrtStatus *hash_input(OrtValue *input, const Tensor *tensor, const Shape *shape, uint64_t *hash) {
    *hash = hashed(*hash, shape->rank);
    for (size_t axis = 0; axis < shape->rank; axis++) *hash = hashed(*hash, (uint64_t)shape->extents[axis]);
    const size_t bytes = bytes_of(tensor, shape->extents, shape->rank);
    const int is_integer = tensor->element_type == ONNX_INT32 || tensor->element_type == ONNX_INT64;
    if (!is_integer || shape->rank > 1 || bytes > sizeof shape->extents) return NULL;
    void *data;
    TRY(ort->GetTensorMutableData(input, &data));
    for (size_t at = 0; at < bytes; at++) *hash = hashed(*hash, ((const unsigned char *)data)[at]);
    return NULL;
}

static OrtStatus *run_fallback(Fallback *fallback, const FusedOp *op, OrtKernelContext *context) {
    OrtValue *inputs[op->inputs + 1], *results[op->outputs];
    memset(results, 0, sizeof results);
    uint64_t shapes = 1;
    size_t bytes = 0;
    for (size_t at = 0; at < op->inputs; at++) {
        Shape shape;
        TRY(ort->KernelContext_GetInput(context, at, &inputs[at]));
        if (is_held(op, at)) {
            bytes += WEIGHT_REUSE * weight_bytes(&op->tensors[at]);
            continue;
        }
        TRY(shape_of(inputs[at], &shape));
        bytes += bytes_of(&op->tensors[at], shape.extents, shape.rank);
        TRY(hash_input(inputs[at], &op->tensors[at], &shape, &shapes));
    }
    FallbackRun run = {.lock = PTHREAD_MUTEX_INITIALIZER, .op = op, .inputs = inputs, .results = results};
    pthread_mutex_lock(&fallback->lock);
    OrtStatus *unprepared = prepare_fallback(fallback, context, shapes, bytes, &run);
    pthread_mutex_unlock(&fallback->lock);
    TRY(unprepared);
    const int is_in_place = results[0] != NULL;
    if (run.parts == 1)
        run_once(&run, 0);
    else
        TRY(ort->KernelContext_ParallelFor(context, run_once, run.parts, 0, &run));
    return run.failure || is_in_place ? run.failure : hand_over(fallback, &run, context, shapes);
}
