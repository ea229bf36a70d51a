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

enum { ORT_ONLY_FATAL_MESSAGES = 4, ORT_NO_OPTIMISATIONS = 0, MOST_AXES = 64 };

/* Its session is opened by the first call that needs it. */
typedef struct {
    pthread_mutex_t lock;
    OrtSession *session;
} Fallback;

static OrtStatus *open_with(OrtSessionOptions *options, const FusedOp *op, OrtSession **session) {
    TRY(SESSIONS->SetIntraOpNumThreads(options, 1));
    TRY(SESSIONS->DisableCpuMemArena(options));
    TRY(SESSIONS->SetSessionLogSeverityLevel(options, ORT_ONLY_FATAL_MESSAGES));
    TRY(SESSIONS->SetSessionGraphOptimizationLevel(options, ORT_NO_OPTIMISATIONS));
    /* A process has one environment, which whoever runs this node keeps alive. */
    OrtEnv *environment;
    TRY(SESSIONS->CreateEnv(ORT_ONLY_FATAL_MESSAGES, "fusemine", &environment));
    OrtStatus *failure =
        SESSIONS->CreateSessionFromArray(environment, op->fallback, op->fallback_bytes, options, session);
    SESSIONS->ReleaseEnv(environment);
    return failure;
}

static OrtStatus *open_fallback(const FusedOp *op, OrtSession **session) {
    if (getenv("FUSEMINE_TRACE"))
        fprintf(stderr, "fusemine: %s got shapes that it leaves to ONNX Runtime's ops\n", op->name);
    OrtSessionOptions *options;
    TRY(SESSIONS->CreateSessionOptions(&options));
    OrtStatus *failure = open_with(options, op, session);
    SESSIONS->ReleaseSessionOptions(options);
    return failure;
}

static void close_fallback(Fallback *fallback) {
    if (fallback->session) SESSIONS->ReleaseSession(fallback->session);
    pthread_mutex_destroy(&fallback->lock);
}

static OrtStatus *copy_output(OrtValue *result, size_t element_bytes, OrtKernelContext *context, size_t at) {
    OrtTensorInfo *info;
    int64_t extents[MOST_AXES];
    size_t rank = 0, bytes = element_bytes;
    TRY(ort->GetTensorTypeAndShape(result, &info));
    OrtStatus *failure = ort->GetDimensionsCount(info, &rank);
    if (!failure && rank > MOST_AXES) failure = ort->CreateStatus(ORT_FAIL, "fusemine: a result has too many axes");
    if (!failure) failure = ort->GetDimensions(info, extents, rank);
    ort->ReleaseTensorTypeAndShapeInfo(info);
    TRY(failure);
    for (size_t axis = 0; axis < rank; axis++) bytes *= (size_t)extents[axis];
    void *from, *to;
    TRY(ort->GetTensorMutableData(result, &from));
    TRY(make_output(context, at, extents, rank, &to));
    if (bytes) memcpy(to, from, bytes);
    return NULL;
}

static OrtStatus *run_fallback(Fallback *fallback, const FusedOp *op, OrtKernelContext *context) {
    pthread_mutex_lock(&fallback->lock);
    OrtStatus *failure = fallback->session ? NULL : open_fallback(op, &fallback->session);
    pthread_mutex_unlock(&fallback->lock);
    TRY(failure);
    OrtValue *inputs[op->inputs + 1], *results[op->outputs];
    for (size_t at = 0; at < op->inputs; at++) TRY(ort->KernelContext_GetInput(context, at, &inputs[at]));
    memset(results, 0, sizeof results);
    TRY(SESSIONS->Run(fallback->session, NULL, op->names, inputs, op->inputs, op->names + op->inputs, op->outputs,
                      results));
    for (size_t at = 0; at < op->outputs; at++) {
        if (!failure) failure = copy_output(results[at], op->tensors[op->inputs + at].element_bytes, context, at);
        SESSIONS->ReleaseValue(results[at]);
    }
    return failure;
}
