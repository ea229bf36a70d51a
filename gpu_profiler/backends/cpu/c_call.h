/* One call of a generated kernel, as both timers take it. */
#include <stdint.h>
#include <time.h>

typedef int (*Kernel)(void *const *buffers, const int64_t *sizes, int64_t part, int64_t parts);

typedef struct {
    Kernel kernel;
    void *const *buffers;
    const int64_t *sizes;
    int64_t parts; /* 1, or the number of threads */
} Call;

static double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec * 1e-3;
}
