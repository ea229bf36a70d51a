// The matmul core: a tile of sums that stays in registers for the whole depth of a product.
// The left operand is read one element at a time, and the right one in whole vectors.

// The tile that fills the registers: 32 of them with 16 lanes, and else 16.
#if FM_LANES == 16
#define FM_TILE_ROWS 6
#define FM_TILE_VECTORS 4
#else
#define FM_TILE_ROWS 6
#define FM_TILE_VECTORS 2
#endif
#define FM_MOST_ROWS 8
#define FM_MOST_VECTORS 8

#ifdef __clang__
#define FM_EACH(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define FM_EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)
#endif

// In every inline function here, `height` and `vectors` must be constants, or the sums leave the registers.
typedef fm_float fm_sums[FM_MOST_ROWS][FM_MOST_VECTORS];

FM_INLINE void fm_sums_clear(int height, int vectors, fm_sums sums) {
    FM_EACH(r, height) FM_EACH(v, vectors) sums[r][v] = fm_all(0.0f);
}

FM_INLINE void fm_sums_load(int height, int vectors, fm_sums sums, const float *from, int64_t pitch) {
    FM_EACH(r, height) FM_EACH(v, vectors) sums[r][v] = fm_load_f32(from + r * pitch + v * FM_LANES);
}

FM_INLINE void fm_sums_store(int height, int vectors, fm_sums sums, float *to, int64_t pitch) {
    FM_EACH(r, height) FM_EACH(v, vectors) fm_store_f32(to + r * pitch + v * FM_LANES, sums[r][v]);
}

// One step of the depth. `left` may use the row `r`, and `right` the vector `v`.
#define FM_SUMS_STEP(height, vectors, sums, left, right) {                        \
    fm_float across[FM_MOST_VECTORS];                                             \
    FM_EACH(v, vectors) across[v] = (right);                                      \
    FM_EACH(r, height) {                                                          \
        const fm_float down = fm_all(left);                                       \
        FM_EACH(v, vectors) FM_ADD_PRODUCT(sums[r][v], down, across[v]);          \
    }                                                                             \
}

// sums[r][v] += left[r * row_stride + k * depth_stride] * (vector v at right + k * pitch), for each k.
FM_INLINE void fm_sums_add(
    int height, int vectors, fm_sums sums, int64_t depth,
    const float *left, int64_t row_stride, int64_t depth_stride, const float *right, int64_t pitch
) {
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++, left += depth_stride, right += pitch)
        FM_SUMS_STEP(height, vectors, sums, left[r * row_stride], fm_load_f32(right + v * FM_LANES))
}
