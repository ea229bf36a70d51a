// The fixed steps of attention. Each works on one tile: a few queries against one block of keys.

#define FM_ATTENTION_STEP static __attribute__((noinline, unused))
#define FM_KEY_PANEL (FM_TILE_VECTORS * FM_LANES)

// A right operand, in panels of FM_KEY_PANEL columns. Rows laid end to end are panels side by side.
typedef struct {
    const float *at;
    int64_t pitch, panel;
} fm_panels;

FM_INLINE int64_t fm_panel_offset(fm_panels m, int64_t row, uint64_t column) {
    return row * m.pitch + column / FM_KEY_PANEL * m.panel + column % FM_KEY_PANEL;
}

// A query's softmax so far. `sum` is of exp(score - peak), and `rising` is the peak with this block's keys.
typedef struct {
    float peak, rising, sum;
} fm_softmax;

// The peak starts finite, so that a score of -inf has a weight of 0 even before any other score is seen.
#define FM_NO_KEYS_YET ((fm_softmax){-__FLT_MAX__, -__FLT_MAX__, 0.0f})

// fm_exp_negative is exactly 0 from -88 down.
#define FM_NEGLIGIBLE -104.0f

// Each shape of tile is a function of its own: in one function with the others, GCC spills its sums.
typedef void fm_attention_tile(float *, int64_t, int, const float *, int64_t, const fm_panels *, int64_t);
#define FM_ATTENTION_TILE(height, vectors)                                                                     \
    FM_ATTENTION_STEP void fm_attention_tile_##height##_##vectors(                                   \
        float *to, int64_t to_pitch, int adds, const float *left, int64_t left_pitch,                \
        const fm_panels *panels, int64_t depth                                                       \
    ) {                                                                                              \
        fm_panels right = *panels;                                                                   \
        fm_sums sums;                                                                                \
        fm_sums_clear(height, vectors, sums);                                                        \
        _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++, left++, right.at += right.pitch) \
            FM_SUMS_STEP(height, vectors, sums, left[r * left_pitch],                                \
                         fm_load_f32(right.at + fm_panel_offset(right, 0, v * FM_LANES)))            \
        if (adds)                                                                                    \
            FM_EACH(r, height) FM_EACH(v, vectors) sums[r][v] += fm_load_f32(to + r * to_pitch + v * FM_LANES); \
        fm_sums_store(height, vectors, sums, to, to_pitch);                                          \
    }
#define FM_ATTENTION_ENTRY(height, vectors) [vectors][height] = fm_attention_tile_##height##_##vectors,

#define FM_HEIGHTS(f, vectors) f(1, vectors) f(2, vectors) f(3, vectors) f(4, vectors) f(5, vectors) f(6, vectors)
#if FM_TILE_VECTORS == 4
#define FM_ATTENTION_SHAPES(f) FM_HEIGHTS(f, 1) FM_HEIGHTS(f, 2) FM_HEIGHTS(f, 3) FM_HEIGHTS(f, 4) f(1, 8)
#else
#define FM_ATTENTION_SHAPES(f) FM_HEIGHTS(f, 1) FM_HEIGHTS(f, 2) f(2, 4) f(1, 8)
#endif
FM_ATTENTION_SHAPES(FM_ATTENTION_TILE)

// to = left * right, or to += that. The columns are rounded up to whole vectors on both sides.
FM_ATTENTION_STEP void fm_attention_product(
    float *to, int64_t to_pitch, int adds, const float *left, int64_t left_pitch, fm_panels right,
    int64_t rows, int64_t depth, int64_t columns
) {
    static fm_attention_tile *const tiles[9][8] = {FM_ATTENTION_SHAPES(FM_ATTENTION_ENTRY)};
    for (int64_t column = 0, vectors; column < columns; column += vectors * FM_LANES) {
        const fm_panels panel = {right.at + fm_panel_offset(right, 0, column), right.pitch, right.panel};
        const int64_t vectors_left = (columns - column + FM_LANES - 1) / FM_LANES;
        // It takes eight sums to keep the multipliers busy, so few rows go wide, and no row is left alone.
        vectors = rows <= 2 && rows * vectors_left >= 8 ? 8 / rows : fm_least(vectors_left, FM_TILE_VECTORS);
        for (int64_t row = 0, height; row < rows; row += height) {
            height = rows - row <= 6 ? rows - row : rows - row < 10 ? (rows - row + 1) / 2 : 6;
            tiles[vectors][height](
                to + row * to_pitch + column, to_pitch, adds, left + row * left_pitch, left_pitch, &panel, depth);
        }
    }
}

// Turns rows of keys into panels. The last vector is filled with zeros: stale denormals would be slow.
FM_ATTENTION_STEP fm_panels fm_attention_transpose(float *to, fm_panels from, int64_t keys, int64_t depth) {
    const fm_panels panels = {to, FM_KEY_PANEL, depth * FM_KEY_PANEL};
    for (int64_t key = 0; key < keys; key += FM_KEY_PANEL, to += depth * FM_KEY_PANEL) {
        const int64_t count = fm_least(keys - key, FM_KEY_PANEL), whole = count / FM_LANES * FM_LANES;
        if (whole < count)
            for (int64_t d = 0; d < depth; d++) fm_store_f32(to + d * FM_KEY_PANEL + whole, fm_all(0.0f));
        fm_transpose(to, FM_KEY_PANEL, from.at + key * from.pitch, from.pitch, count, depth);
    }
    return panels;
}

// Halves the number of vectors, so that in the end lane i holds the total of what was vector i.
#define FM_OWN_HALF(distance, lane) ((lane) & (distance) ? FM_LANES + (lane) : (lane))
#define FM_OTHER_HALF(distance, lane) (FM_OWN_HALF(distance, lane) ^ (distance) % FM_LANES)
#define FM_PAIR_UP(x, distance)                                                           \
    FM_EACH(i, FM_LANES / 2 / (distance))                                                 \
        x[i] = FM_SHUFFLE(fm_int, x[2 * i], x[2 * i + 1], FM_LIST(FM_OWN_HALF, distance)) \
             + FM_SHUFFLE(fm_int, x[2 * i], x[2 * i + 1], FM_LIST(FM_OTHER_HALF, distance))
#define FM_EACH_KEY(i) _Pragma("GCC unroll 16") for (int i = 0; i < FM_LANES; i++)

// The dots of too few queries to repay a transpose, straight from rows of keys.
FM_ATTENTION_STEP void fm_attention_dots(
    float *to, int64_t to_pitch, const float *q, int64_t q_pitch, fm_panels k,
    int64_t rows, int64_t depth, int64_t keys
) {
    const int64_t left = depth % FM_LANES, whole = depth - left;
    for (int64_t key = 0; key < keys; key += FM_LANES) {
        const float *at[FM_LANES];
        FM_EACH_KEY(i) at[i] = k.at + fm_least(key + i, keys - 1) * k.pitch;
        for (int64_t row = 0; row < rows; row++) {
            fm_float x[FM_LANES];
            FM_EACH_KEY(i) x[i] = fm_all(0.0f);
            for (int64_t d = 0; d < whole; d += FM_LANES) {
                const fm_float query = fm_load_f32(q + row * q_pitch + d);
                FM_EACH_KEY(i) x[i] = fm_fma(query, fm_load_f32(at[i] + d), x[i]);
            }
            if (left) {
                const fm_float query = fm_load_first_f32(q + row * q_pitch + whole, left);
                FM_EACH_KEY(i) x[i] = fm_fma(query, fm_load_first_f32(at[i] + whole, left), x[i]);
            }
            FM_PAIR_UP(x, 1);
            FM_PAIR_UP(x, 2);
            FM_PAIR_UP(x, 4);
            FM_PAIR_UP(x, 8);
            fm_store_f32(to + row * to_pitch + key, x[0]);
        }
    }
}

// Turns scores into exp(score - peak) with the risen peak, and brings each sum, and the first `width` of
// each row of `mixed`, to that peak too. With `guarded`, a row that has met a NaN has weights of 0 only.
// With `settled`, an earlier sweep has been over every key, and the peaks and sums are final.
FM_ATTENTION_STEP void fm_attention_weigh(
    fm_softmax *softmax, float *scores, int64_t pitch, float *mixed, int64_t mixed_pitch,
    int64_t rows, int64_t keys, int64_t width, int guarded, int settled
) {
    for (int64_t row = 0; row < rows; row++, softmax++, scores += pitch, mixed += mixed_pitch) {
        const fm_float peak = fm_all(softmax->rising);
        fm_float sum = fm_all(0.0f), factor = fm_all(1.0f);
        _Pragma("GCC unroll 2") for (int64_t key = 0; key < keys; key += FM_LANES) {
            const fm_float weight = fm_exp_negative(fm_load_f32(scores + key) - peak);
            fm_store_f32(scores + key, weight);
            sum += weight;
        }
        if (settled) continue;
        FM_FOLD_LANES(sum, fm_add);
        if (softmax->sum != 0.0f) factor = fm_exp_negative(softmax->peak - peak);
        softmax->sum = softmax->sum * factor[0] + sum[0];
        softmax->peak = softmax->rising;
        if (guarded && softmax->sum != softmax->sum) {
            for (int64_t key = 0; key < keys; key += FM_LANES) fm_store_f32(scores + key, fm_all(0.0f));
            // Not a plain 0: a value that was not finite has left its mark, and 0 times it is NaN.
            factor = fm_all(0.0f);
        }
        for (int64_t w = 0; w < width; w += FM_LANES) fm_store_f32(mixed + w, fm_load_f32(mixed + w) * factor);
    }
}

// What a row's weights must still be multiplied by. A void row has a sum of 0 or NaN.
FM_INLINE fm_float fm_attention_share(fm_softmax softmax, int void_gives_zero) {
    return fm_all(void_gives_zero && !(softmax.sum > 0.0f) ? 0.0f : 1.0f / softmax.sum);
}

FM_INLINE fm_int fm_larger_bits(fm_int a, fm_int b) { return FM_PICK(a > b, a, b); }

// The largest size among a matrix's elements, or NaN if one is: as bits, a NaN is larger than any number.
FM_ATTENTION_STEP float fm_attention_largest(fm_panels m, int64_t rows, int64_t columns) {
    fm_int largest = {0};
    for (int64_t column = 0; column < columns; column += FM_LANES) {
        const fm_int wanted = fm_first_lanes(fm_least(columns - column, FM_LANES)) & 0x7fffffff;
        const float *at = m.at + fm_panel_offset(m, 0, column);
        fm_int even = {0}, odd = {0};
        for (int64_t row = 0; row < rows; row += 2) {
            even = fm_larger_bits(even, (fm_int)fm_load_f32(at + row * m.pitch) & wanted);
            odd = fm_larger_bits(odd, (fm_int)fm_load_f32(at + fm_least(row + 1, rows - 1) * m.pitch) & wanted);
        }
        largest = fm_larger_bits(largest, fm_larger_bits(even, odd));
    }
    FM_FOLD_LANES(largest, fm_larger_bits);
    return fm_float_with_bits(largest[0]);
}

// No dot of these queries and keys is larger in size than this, rounding included. It is not finite if a
// query, a key or a value is not. `*largest_key` is worked out once for a block, and is negative until then.
FM_ATTENTION_STEP float fm_attention_bound(
    float *largest_key, const float *q, int64_t q_pitch, fm_panels k, fm_panels v,
    int64_t rows, int64_t keys, int64_t depth, int64_t width
) {
    if (*largest_key < 0.0f)
        *largest_key = fm_attention_largest(k, depth, keys) + 0.0f * fm_attention_largest(v, keys, width);
    const float largest_query = fm_attention_largest((fm_panels){q, q_pitch, FM_KEY_PANEL}, rows, depth);
    return (largest_query * *largest_key + __FLT_MIN__) * (2.0f * depth);
}

#define FM_EITHER(a, b) ((a) | (b))

FM_INLINE int fm_all_negligible(fm_float gap) {
    fm_int counts = ~(gap < FM_NEGLIGIBLE);
#ifdef FM_X86
    return !fm_any(counts);
#else
    FM_FOLD_LANES(counts, FM_EITHER);
    return !counts[0];
#endif
}
