/* The part of ONNX Runtime's C API, version 18, that kernel libraries and the timer use.
 *
 * The Python wheel has no header. OrtApi is a table of function pointers that only grows at its
 * end, so a function is known by its slot, and this works with ONNX Runtime 1.18 and later.
 */
#include <stddef.h>
#include <stdint.h>

enum { ORT_API_VERSION = 18, ORT_SHAPE_REFERENCE_VERSION = 25, ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };

typedef struct OrtStatus OrtStatus;
typedef struct OrtValue OrtValue;
typedef struct OrtTensorInfo OrtTensorInfo;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtCustomOp OrtCustomOp;

#define ORT_SLOT(slot, result, name, ...)  \
    struct {                               \
        void *before_##name[slot];         \
        result (*name)(__VA_ARGS__);       \
    }

typedef union {
    OrtStatus *(*CreateStatus)(int code, const char *message);
    ORT_SLOT(26, OrtStatus *, CreateCustomOpDomain, const char *, OrtCustomOpDomain **);
    ORT_SLOT(27, OrtStatus *, CustomOpDomain_Add, OrtCustomOpDomain *, const OrtCustomOp *);
    ORT_SLOT(28, OrtStatus *, AddCustomOpDomain, OrtSessionOptions *, OrtCustomOpDomain *);
    ORT_SLOT(51, OrtStatus *, GetTensorMutableData, OrtValue *, void **);
    ORT_SLOT(60, OrtStatus *, GetTensorElementType, const OrtTensorInfo *, int *);
    ORT_SLOT(61, OrtStatus *, GetDimensionsCount, const OrtTensorInfo *, size_t *);
    ORT_SLOT(62, OrtStatus *, GetDimensions, const OrtTensorInfo *, int64_t *, size_t);
    ORT_SLOT(65, OrtStatus *, GetTensorTypeAndShape, const OrtValue *, OrtTensorInfo **);
    ORT_SLOT(90, OrtStatus *, KernelContext_GetInput, const OrtKernelContext *, size_t, OrtValue **);
    ORT_SLOT(91, OrtStatus *, KernelContext_GetOutput, OrtKernelContext *, size_t, const int64_t *, size_t,
             OrtValue **);
    ORT_SLOT(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorInfo *);
    ORT_SLOT(130, OrtStatus *, AddSessionConfigEntry, OrtSessionOptions *, const char *, const char *);
    ORT_SLOT(237, OrtStatus *, HasSessionConfigEntry, const OrtSessionOptions *, const char *, int *);
    ORT_SLOT(274, OrtStatus *, KernelContext_ParallelFor, const OrtKernelContext *, void (*)(void *, size_t),
             size_t total, size_t batches, void *);
    /* Only from ORT_SHAPE_REFERENCE_VERSION on. Unlike GetTensorTypeAndShape, it allocates nothing. */
    ORT_SLOT(414, OrtStatus *, GetTensorElementTypeAndShapeDataReference, const OrtValue *, int *,
             const int64_t **, size_t *);
} OrtApi;

typedef struct {
    const OrtApi *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} OrtApiBase;

struct OrtCustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const OrtCustomOp *);
    const char *(*GetExecutionProviderType)(const OrtCustomOp *);
    int (*GetInputType)(const OrtCustomOp *, size_t);
    size_t (*GetInputTypeCount)(const OrtCustomOp *);
    int (*GetOutputType)(const OrtCustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const OrtCustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const OrtCustomOp *, size_t);
    int (*GetOutputCharacteristic)(const OrtCustomOp *, size_t);
    int (*GetInputMemoryType)(const OrtCustomOp *, size_t);
    int (*GetVariadicInputMinArity)(const OrtCustomOp *);
    int (*GetVariadicInputHomogeneity)(const OrtCustomOp *);
    int (*GetVariadicOutputMinArity)(const OrtCustomOp *);
    int (*GetVariadicOutputHomogeneity)(const OrtCustomOp *);
    OrtStatus *(*CreateKernelV2)(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, void **kernel);
    OrtStatus *(*KernelComputeV2)(void *kernel, OrtKernelContext *);
    void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
    void *GetMayInplace, *ReleaseMayInplace, *GetAliasMap, *ReleaseAliasMap;
};
