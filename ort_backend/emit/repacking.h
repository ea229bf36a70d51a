/* Packs a node's weights anew, for a kernel whose panels are not those that the model holds. */

/* Packed inputs are constants, so the first call repacks them for all. */
typedef struct {
    pthread_mutex_t lock;
    void **_Atomic inputs; /* NULL for one that is taken as it is */
} Repacked;

enum { CACHE_LINE_BYTES = 64 };

static void copy_axes(const Axis *axes, size_t rank, int64_t bytes, const char *from, char *to) {
    const int64_t extent = axes->extent, from_step = axes->from * bytes, to_step = axes->to * bytes;
    if (rank > 1)
        for (int64_t at = 0; at < extent; at++)
            copy_axes(axes + 1, rank - 1, bytes, from + at * from_step, to + at * to_step);
    else if (from_step == bytes && to_step == bytes)
        memcpy(to, from, (size_t)(extent * bytes));
    else if (bytes == sizeof(float)) /* A constant size makes it a move, and not a call. */
        for (int64_t at = 0; at < extent; at++) memcpy(to + at * to_step, from + at * from_step, sizeof(float));
    else
        for (int64_t at = 0; at < extent; at++) memcpy(to + at * to_step, from + at * from_step, (size_t)bytes);
}

static void free_inputs(void **inputs, const FusedOp *op) {
    for (size_t at = 0; inputs && at < op->inputs; at++) free(inputs[at]);
    free(inputs);
}

/* NULL if memory ran out. */
static void **repack(const FusedOp *op, const Variant *variant, void *const *given) {
    void **inputs = calloc(op->inputs, sizeof *inputs);
    for (const Copy *copy = variant->copies; inputs && copy < variant->copies + variant->copy_count; copy++) {
        const size_t bytes = op->tensors[copy->input].element_bytes;
        void *earlier = inputs[copy->input], *next;
        if (posix_memalign(&next, CACHE_LINE_BYTES, copy->elements * bytes)) {
            free_inputs(inputs, op);
            return NULL;
        }
        memset(next, 0, copy->elements * bytes);
        copy_axes(copy->axes, copy->rank, (int64_t)bytes, earlier ? earlier : given[copy->input], next);
        free(earlier);
        inputs[copy->input] = next;
    }
    return inputs;
}

/* Puts the repacked weights in place of those in `buffers`. False if memory ran out. */
static int take_repacked(Repacked *repacked, const FusedOp *op, const Variant *variant, void **buffers) {
    if (!variant->copy_count) return 1;
    if (!repacked->inputs) {
        pthread_mutex_lock(&repacked->lock);
        if (!repacked->inputs) repacked->inputs = repack(op, variant, buffers);
        pthread_mutex_unlock(&repacked->lock);
    }
    void **inputs = repacked->inputs;
    for (size_t at = 0; inputs && at < op->inputs; at++)
        if (inputs[at]) buffers[at] = inputs[at];
    return inputs != NULL;
}

static void close_repacked(Repacked *repacked, const FusedOp *op) {
    free_inputs(repacked->inputs, op);
    pthread_mutex_destroy(&repacked->lock);
}
