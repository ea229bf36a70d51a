/* Opens ONNX Runtime's API, and reads a node's inputs through it by the quickest way that it has. */
#include <stdlib.h>
#include <string.h>

#include "ort_api.h"

#define TRY(call)                    \
    do {                             \
        OrtStatus *failure = (call); \
        if (failure) return failure; \
    } while (0)

static const OrtApi *ort;
static int has_shape_reference;

static OrtStatus *open_api(const OrtApiBase *base) {
    /* Asking for an API that it lacks would make it print an error. Version 1.N has API N. */
    const char *version = base->GetVersionString();
    has_shape_reference = !strncmp(version, "1.", 2) && atoi(version + 2) >= ORT_SHAPE_REFERENCE_VERSION;
    ort = base->GetApi(has_shape_reference ? ORT_SHAPE_REFERENCE_VERSION : ORT_API_VERSION);
    return ort ? NULL : base->GetApi(1)->CreateStatus(ORT_FAIL, "fusemine: kernels need ONNX Runtime 1.18 or later");
}

typedef struct {
    void *data;
    int element_type;
    size_t rank;
    const int64_t *extents;
} Input;

/* `room` is for the extents, where they must be copied. They are left out if there are over `room_rank`. */
static OrtStatus *read_input(const OrtKernelContext *context, size_t at, int64_t *room, size_t room_rank,
                             Input *input) {
    OrtValue *value;
    TRY(ort->KernelContext_GetInput(context, at, &value));
    TRY(ort->GetTensorMutableData(value, &input->data));
    if (has_shape_reference)
        return ort->GetTensorElementTypeAndShapeDataReference(value, &input->element_type, &input->extents,
                                                              &input->rank);
    OrtTensorInfo *info;
    TRY(ort->GetTensorTypeAndShape(value, &info));
    OrtStatus *failure = ort->GetTensorElementType(info, &input->element_type);
    if (!failure) failure = ort->GetDimensionsCount(info, &input->rank);
    if (!failure && input->rank <= room_rank) failure = ort->GetDimensions(info, room, input->rank);
    ort->ReleaseTensorTypeAndShapeInfo(info);
    input->extents = room;
    return failure;
}

static OrtStatus *make_output(OrtKernelContext *context, size_t at, const int64_t *extents, size_t rank,
                              void **data) {
    OrtValue *value;
    TRY(ort->KernelContext_GetOutput(context, at, extents, rank, &value));
    return ort->GetTensorMutableData(value, data);
}
