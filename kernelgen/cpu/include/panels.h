// Products of a block of rows with one panel of columns, tile by tile.
//
// The left operand is read one element at a time, so it may lie anywhere: a row's elements come in runs of
// equal length, and run i of row r starts at rows[r] + offsets[i]. That covers a matrix, its transpose, and
// the windows of a convolution. The right operand is a panel: a few vectors for each step of the depth.

#define FM_LINE_BYTES 64
// One core reads main memory half as fast again in four places at once as in one.
#define FM_STREAMS 4

typedef struct {
    const int64_t *offsets, *offsets_end;
    const void *right;
    int adds;  // to the sums of an earlier block of the depth
    // Weights come from main memory. The tiles share out the fetching of the next panel, to hide all of it.
    uintptr_t ahead;
    int64_t ahead_step, stream_bytes;
} fm_panel;

typedef void fm_tile(fm_panel *panel, const float *const *rows, float *sums);

// The next piece of a scratch. `bytes` includes a cache line to spare, so that the piece can start at one.
FM_INLINE void *fm_carve(char **unused, int64_t bytes) {
    char *const piece = *unused + -(uintptr_t)*unused % FM_LINE_BYTES;
    *unused += bytes;
    return piece;
}

// The size of the fewest equal blocks, of whole `unit`s, that cover `extent` and fit `room`.
// That then becomes the room for the next loop out.
FM_INLINE int64_t fm_cut(int64_t *room, int64_t extent, int64_t unit) {
    const int64_t most = *room < unit ? unit : *room / unit * unit;
    *room = extent <= most ? *room / extent : 1;
    return extent <= most ? extent : fm_ceil_div(fm_ceil_div(extent, fm_ceil_div(extent, most)), unit) * unit;
}

// In each `period` of the `size` floats, zeros those before `first`, and those from `stop` to `end`.
FM_INLINE void fm_clear_margins(float *line, int64_t size, int64_t period, int64_t first, int64_t stop, int64_t end) {
    for (const float *const last = line + size; (first || stop < end) && line < last; line += period) {
        if (first) memset(line, 0, first * sizeof *line);
        if (stop < end) memset(line + stop, 0, (end - stop) * sizeof *line);
    }
}

// The last two shares are evened out, because a tile of one or two rows runs at a fraction of the speed.
FM_INLINE int64_t fm_share(int64_t remaining, int64_t most) {
    return remaining >= 2 * most ? most : remaining > most ? (remaining + 1) / 2 : remaining;
}

// Where the panel after `at` starts, in steps from the matrix's start. The panels from `start` to `stop`
// come in groups, each of which takes the depth block by block. After the last comes the first again.
FM_INLINE int64_t fm_next_panel(
    int64_t at, int64_t group, int64_t group_stop, int64_t start, int64_t stop,
    int64_t k, int64_t k_stop, int64_t depth
) {
    if (at + 1 < group_stop) return (at + 1) * depth + k;
    return k_stop < depth ? group * depth + k_stop : (group_stop < stop ? group_stop : start) * depth;
}

// A run fetches from each stream this many times, so that two tiles are enough for a whole panel.
#define FM_STREAMS_OF(run) ((run) < FM_STREAMS ? 1 : FM_STREAMS)
#define FM_FETCHES(run, step_bytes) (((run) * (step_bytes) - 1) / (2 * FM_LINE_BYTES * FM_STREAMS_OF(run)) + 1)

// Spreads the fetching of `depth` steps of a panel over `tiles` tiles of that depth.
FM_INLINE void fm_plan_fetches(fm_panel *panel, int64_t tiles, int64_t depth, int run, int64_t step_bytes) {
    const int64_t fetches = tiles * FM_FETCHES(run, step_bytes) * FM_STREAMS_OF(run);
    panel->ahead_step = fm_least(fm_ceil_div(run * step_bytes, fetches), FM_LINE_BYTES);
    panel->stream_bytes = depth * step_bytes / FM_STREAMS_OF(run);
}

// Hides how a value came about. GCC would else keep a register for each multiple of a step, and run out.
#define FM_OPAQUE(x) __asm__("" : "+r"(x))

// Leaves in `sums` a tile of `height` rows and `vectors`, from a panel of `width` elements of type T.
#define FM_TILE_SUMS(sums, panel, rows, height, vectors, width, run, T, fetches_ahead) {     \
    const fm_##T##_element *right = (panel)->right;                                          \
    const int64_t *offset = (panel)->offsets, *const end = (panel)->offsets_end;             \
    const int64_t ahead_step = (panel)->ahead_step, stream_bytes = (panel)->stream_bytes;    \
    uintptr_t ahead = (panel)->ahead;                                                        \
    const float *starts[height];                                                             \
    FM_EACH(r, height) starts[r] = (rows)[r];                                                \
    fm_sums_clear(height, vectors, sums);                                                    \
    for (; offset < end; offset++, right += run * width) {                                   \
        const int64_t first = *offset;                                                       \
        FM_EACH(step, run) {                                                                 \
            if (fetches_ahead) FM_EACH(fetch, FM_FETCHES(run, width * (int)sizeof *right)) { \
                if (2 * fetch % run != step) continue;                                       \
                uintptr_t line = ahead;                                                      \
                FM_EACH(stream, FM_STREAMS_OF(run)) {                                        \
                    __builtin_prefetch((const void *)line, 0, 2);                            \
                    line += stream_bytes;                                                    \
                }                                                                            \
                ahead += ahead_step;                                                         \
                FM_OPAQUE(ahead);                                                            \
            }                                                                                \
            FM_SUMS_STEP(height, vectors, sums, (starts[r] + first)[step],                   \
                         fm_load_##T(right + step * width + v * FM_LANES))                   \
        }                                                                                    \
    }                                                                                        \
    (panel)->ahead = ahead;                                                                  \
}

// The same for a tile that has the panel to itself, and so waits for memory. It reads the panel in several
// streams, and leaves fetching to the hardware, which is then the quicker.
#define FM_LONE_TILE_SUMS(sums, panel, rows, height, vectors, width, run, T, fetches_ahead) {   \
    const fm_##T##_element *const right = (panel)->right;                                       \
    const int64_t *const offsets = (panel)->offsets, runs = (panel)->offsets_end - offsets;     \
    const int64_t apart = runs / FM_STREAMS;                                                    \
    fm_sums_clear(height, vectors, sums);                                                       \
    for (int64_t at = 0; at < apart; at++)                                                      \
        _Pragma("GCC unroll 1") for (int step = 0; step < run; step++)                          \
            FM_EACH(stream, FM_STREAMS)                                                         \
                FM_LONE_STEP(sums, rows, height, vectors, width, run, T, (at + stream * apart)) \
    for (int64_t at = apart * FM_STREAMS; at < runs; at++)                                      \
        _Pragma("GCC unroll 1") for (int step = 0; step < run; step++)                          \
            FM_LONE_STEP(sums, rows, height, vectors, width, run, T, at)                        \
}
#define FM_LONE_STEP(sums, rows, height, vectors, width, run, T, at)   \
    FM_SUMS_STEP(height, vectors, sums, (rows)[r][offsets[at] + step], \
                 fm_load_##T(right + (at * run + step) * width + v * FM_LANES))

// The same for rows that lie in one piece of any length, against a panel that was just copied.
#define FM_STRAIGHT_TILE_SUMS(sums, panel, rows, height, vectors, width, run, T, fetches_ahead) {  \
    const fm_##T##_element *right = (panel)->right;                                                \
    const int64_t steps = (panel)->offsets_end - (panel)->offsets;                                 \
    const float *starts[height];                                                                   \
    FM_EACH(r, height) starts[r] = (rows)[r] + (steps ? *(panel)->offsets : 0);                    \
    fm_sums_clear(height, vectors, sums);                                                          \
    for (int64_t k = 0; k < steps; k++, right += width)                                            \
        FM_SUMS_STEP(height, vectors, sums, starts[r][k], fm_load_##T(right + v * FM_LANES))       \
}

// SUMS is one of the three above.
#define FM_DEFINE_TILE(name, SUMS, height, vectors, width, run, T)                                           \
    static __attribute__((noinline)) void name(fm_panel *panel, const float *const *rows, float *to) {       \
        fm_sums sums;                                                                                        \
        SUMS(sums, panel, rows, height, vectors, width, run, T, 1)                                           \
        if (panel->adds)                                                                                     \
            FM_EACH(r, height) FM_EACH(v, vectors) sums[r][v] += fm_load_f32(to + r * width + v * FM_LANES); \
        fm_sums_store(height, vectors, sums, to, width);                                                     \
    }

// `tiles` holds a tile for each height that occurs, up to `most`.
FM_INLINE void fm_multiply(
    fm_tile *const *tiles, int most, int width, fm_panel *panel,
    const float *const *rows, int64_t count, float *sums
) {
    for (int64_t row = 0, height; row < count; row += height) {
        height = fm_share(count - row, most);
        tiles[height](panel, rows + row, sums + row * width);
    }
}
