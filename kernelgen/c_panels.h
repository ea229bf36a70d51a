// Products of a block of rows with one panel of columns, tile by tile.
//
// The left operand is read one element at a time, so it may lie anywhere: a row's elements come in runs of
// equal length, and run i of row r starts at rows[r] + offsets[i]. That covers a matrix, its transpose, and
// the windows of a convolution. The right operand is a panel: a few vectors for each step of the depth.

#define FM_LINE_BYTES 64
// A tile this short is about to wait for memory, so it fetches ahead at every step, not at every other.
#define FM_SHORT_TILE 3

typedef struct {
    const int64_t *offsets, *offsets_end;
    const void *right;
    int adds;  // to the sums of an earlier block of the depth
    // Weights come from main memory. The tiles share out the fetching of the next panel, to hide all of it.
    uintptr_t ahead;
    int64_t ahead_step;
} fm_panel;

typedef void fm_tile(fm_panel *panel, const float *const *rows, float *sums);

FM_INLINE int64_t fm_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The next piece of a scratch. `bytes` includes a cache line to spare, so that the piece can start at one.
FM_INLINE void *fm_carve(char **unused, int64_t bytes) {
    char *const piece = *unused + -(uintptr_t)*unused % FM_LINE_BYTES;
    *unused += bytes;
    return piece;
}

// Where the panel after `at` starts, in steps from the matrix's start. Panels from `start` to `stop` come in
// groups, each of which goes through one block of the depth at a time. After the last comes the first again.
FM_INLINE int64_t fm_next_panel(
    int64_t at, int64_t group, int64_t group_stop, int64_t start, int64_t stop, int64_t k, int64_t k_stop, int64_t depth
) {
    if (at + 1 < group_stop) return (at + 1) * depth + k;
    return k_stop < depth ? group * depth + k_stop : (group_stop < stop ? group_stop : start) * depth;
}

// The size of the fewest equal blocks that cover `extent` and hold at most `most`, a multiple of `unit`.
FM_INLINE int64_t fm_block(int64_t extent, int64_t most, int64_t unit) {
    return extent <= most ? most : fm_ceil_div(fm_ceil_div(extent, fm_ceil_div(extent, most)), unit) * unit;
}

// The last two shares are evened out, because a tile of one or two rows runs at a fraction of the speed.
FM_INLINE int64_t fm_share(int64_t remaining, int64_t most) {
    return remaining >= 2 * most ? most : remaining > most ? (remaining + 1) / 2 : remaining;
}

// How far each fetch moves on, so that the tiles of `rows` rows cover one panel between them.
FM_INLINE int64_t fm_ahead_step(int64_t rows, int64_t height, int64_t step_bytes, int run) {
    const int64_t bytes = step_bytes * (run == 1 || rows <= FM_SHORT_TILE ? 1 : 2);
    const int64_t fetches = fm_ceil_div(step_bytes, FM_LINE_BYTES) * fm_ceil_div(rows, height);
    return fm_least(fm_ceil_div(bytes, fetches), FM_LINE_BYTES);
}

// Defines a tile of `height` rows and `vectors`, for panels of `width` elements of type T.
#define FM_DEFINE_TILE(name, height, vectors, width, run, T)                                             \
    static __attribute__((noinline)) void name(fm_panel *panel, const float *const *rows, float *to) {   \
        const fm_##T##_element *right = panel->right;                                                    \
        const int64_t *const end = panel->offsets_end, ahead_step = panel->ahead_step;                   \
        const int lines = fm_ceil_div(width * sizeof *right, FM_LINE_BYTES);                             \
        uintptr_t ahead = panel->ahead;                                                                  \
        const float *row[height];                                                                        \
        fm_sums sums;                                                                                    \
        FM_EACH(r, height) row[r] = rows[r];                                                             \
        fm_sums_clear(height, vectors, sums);                                                            \
        for (const int64_t *offset = panel->offsets; offset < end; offset++, right += run * width) {     \
            int64_t at = *offset;                                                                        \
            FM_EACH(k, run) {                                                                            \
                if (k % 2 == 0 || height <= FM_SHORT_TILE)                                               \
                    FM_EACH(line, lines) __builtin_prefetch((const void *)(ahead += ahead_step), 0, 2);  \
                FM_SUMS_STEP(height, vectors, sums, row[r][at + k],                                      \
                             fm_load_##T(right + k * width + v * FM_LANES))                              \
            }                                                                                            \
        }                                                                                                \
        panel->ahead = ahead;                                                                            \
        if (panel->adds)                                                                                 \
            FM_EACH(r, height) FM_EACH(v, vectors) sums[r][v] += fm_load_f32(to + r * width + v * FM_LANES); \
        fm_sums_store(height, vectors, sums, to, width);                                                 \
    }

// `tiles` holds a tile for each height that occurs, up to `most`.
FM_INLINE void fm_multiply(
    fm_tile *const *tiles, int most, int width, fm_panel *panel, const float *const *rows, int64_t count, float *sums
) {
    for (int64_t row = 0, height; row < count; row += height) {
        height = fm_share(count - row, most);
        tiles[height](panel, rows + row, sums + row * width);
    }
}
