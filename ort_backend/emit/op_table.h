/* What a library's generated table tells the fixed runtime about its kernels. */
#include <stddef.h>
#include <stdint.h>

/* Two libraries in one process must never bind to each other's tables or kernels. */
#pragma GCC visibility push(hidden)

/* An input extent that is the run-time size number `index`, rather than a fixed number. */
#define SIZE(index) (-1 - (index))

typedef struct {
    int element_type; /* as ONNX numbers them */
    size_t element_bytes, rank;
    const int64_t *extents; /* inputs only */
    int is_constant;
} Tensor;

typedef struct {
    int64_t extent, from, to; /* the strides are in elements */
} Axis;

/* One step in repacking an input. It fills a new buffer, in which all else is zero. */
typedef struct {
    size_t input, elements, rank;
    const Axis *axes;
} Copy;

/* A kernel for one instruction set. The copies pack its weights, where it wants other panels than the model's. */
typedef struct {
    int (*kernel)(void *const *buffers, const int64_t *sizes, int64_t part, int64_t parts);
    size_t copy_count;
    const Copy *copies;
} Variant;

typedef struct {
    const char *name, *macros;
} Isa;

typedef struct {
    const char *name;
    const Variant *variants; /* one for each of fusemine_isas */
    /* Completes `sizes`, writes the extents of all outputs, end to end, and returns a rough count of
     * cycles. That is negative at sizes that the kernel leaves to the fallback. */
    int64_t (*measure)(void *const *inputs, int64_t *sizes, int64_t *extents);
    size_t inputs, outputs, sizes, output_extents;
    const Tensor *tensors; /* the inputs, then the outputs */
    const char *const *names; /* of those tensors in the fallback */
    const unsigned char *fallback; /* an ONNX model of the ops that the kernel replaces */
    size_t fallback_bytes;
} FusedOp;

extern const char fusemine_domain[];
extern const Isa fusemine_isas[]; /* the least first */
extern const size_t fusemine_isa_count;
extern const FusedOp fusemine_ops[];
extern const size_t fusemine_op_count;

#pragma GCC visibility pop
