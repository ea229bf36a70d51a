// Moving vectors to and from tensors of each element type. Nothing here touches an element past `count`.

typedef float fm_f32_element;
typedef uint16_t fm_f16_element, fm_bf16_element;
typedef int64_t fm_i64_element;
typedef int32_t fm_i32_element;
typedef int8_t fm_i8_element;
typedef uint8_t fm_u8_element, fm_bool_element;

typedef fm_float fm_f32_stored;
typedef FM_VECTOR(uint16_t) fm_f16_stored;
typedef fm_f16_stored fm_bf16_stored;
typedef fm_long fm_i64_stored;
typedef fm_int fm_i32_stored;
typedef FM_VECTOR(int8_t) fm_i8_stored;
typedef FM_VECTOR(uint8_t) fm_u8_stored;
typedef fm_u8_stored fm_bool_stored;

#define FM_SCRATCH(name, count) float name[count] __attribute__((aligned(64), unused))

// Whole cache lines, and so whole vectors.
FM_INLINE int64_t fm_pitch(int64_t count) { return ((count + 15) / 16 | 1) * 16; }

#define fm_widen_f32(x) (x)
#define fm_widen_i32(x) (x)
#define fm_widen_i64(x) (x)
#define fm_narrow_f32(x) (x)
#define fm_narrow_i32(x) (x)
#define fm_narrow_i64(x) (x)

#if FM_AVX512
FM_INLINE fm_int fm_widen_u8(fm_u8_stored x) { return (fm_int)_mm512_cvtepu8_epi32((__m128i)x); }
FM_INLINE fm_float fm_widen_f16(fm_f16_stored x) { return _mm512_cvtph_ps((__m256i)x); }
#elif FM_AVX2
FM_INLINE fm_int fm_widen_u8(fm_u8_stored x) { return (fm_int)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
FM_INLINE fm_float fm_widen_f16(fm_f16_stored x) { return _mm256_cvtph_ps((__m128i)x); }
#else
FM_INLINE fm_int fm_widen_u8(fm_u8_stored x) { return FM_AS(fm_int, x); }
FM_INLINE fm_float fm_widen_f16(fm_f16_stored x) {
    const fm_int_bits bits = FM_AS(fm_int_bits, x), size = (bits & 0x7fff) << 13;
    const fm_int_bits special = (fm_int_bits)(size >= 0x0f800000) & 0x7f800000;
    return (fm_float)((fm_int_bits)((fm_float)size * 0x1p112f) | special | (bits & 0x8000) << 16);
}
#endif

#ifdef FM_X86
FM_INLINE fm_f16_stored fm_narrow_f16(fm_float x) { return (fm_f16_stored)FM_X86(cvtps_ph)(x, 0); }
#else
FM_INLINE fm_f16_stored fm_narrow_f16(fm_float x) {
    const fm_float size = fm_trough(fm_abs(x), fm_all(65536.0f));
    const fm_int bits = (fm_int)size;
    const fm_int normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
    const fm_int denormal = (fm_int)(size + 0.5f) - 0x3f000000;  // the sum's last place is 2^-24
    const fm_int half = FM_PICK(size < 0x1p-14f, denormal, normal) | ((x != x) & 0x200);
    return FM_AS(fm_f16_stored, half | ((fm_int)x >> 16 & 0x8000));
}
#endif

FM_INLINE fm_float fm_widen_bf16(fm_bf16_stored x) { return (fm_float)(FM_AS(fm_int_bits, x) << 16); }
FM_INLINE fm_bf16_stored fm_narrow_bf16(fm_float x) {
    const fm_int_bits bits = (fm_int_bits)x, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return FM_AS(fm_bf16_stored, FM_PICK((fm_int_bits)(x != x), 0x7fc0, nearest_even));
}

FM_INLINE fm_int fm_widen_i8(fm_i8_stored x) { return (fm_widen_u8((fm_u8_stored)x) ^ 128) - 128; }
FM_INLINE fm_bool fm_widen_bool(fm_bool_stored x) { return fm_widen_u8(x) != 0; }
FM_INLINE fm_u8_stored fm_narrow_u8(fm_int x) { return FM_AS(fm_u8_stored, FM_AS(fm_f16_stored, x)); }
FM_INLINE fm_i8_stored fm_narrow_i8(fm_int x) { return (fm_i8_stored)fm_narrow_u8(x); }
FM_INLINE fm_bool_stored fm_narrow_bool(fm_bool x) { return fm_narrow_u8(-x); }

// The first `count` of eight floats, in stores of four, two and one. AMD's masked store takes 20 cycles.
typedef float fm_eight __attribute__((vector_size(32)));
FM_INLINE void fm_store_few(void *to, fm_eight x, int count) {
    typedef float four __attribute__((vector_size(16)));
    float *p = to;
    four rest = {x[0], x[1], x[2], x[3]};
    if (count & 8) memcpy(p, &x, 32);
    if (count & 4) memcpy(p, &rest, 16), p += 4, rest = (four){x[4], x[5], x[6], x[7]};
    if (count & 2) memcpy(p, &rest, 8), p += 2, rest = (four){rest[2], rest[3], rest[2], rest[3]};
    if (count & 1) memcpy(p, &rest, 4);
}

// Masked moves, for elements of four bytes.
#if FM_AVX512
#define FM_MASKED_LOAD(to, from, count) (*(fm_float *)(to) = _mm512_maskz_loadu_ps((1u << (count)) - 1, from))
#define FM_MASKED_STORE(to, from, count)                                                                   \
    (__builtin_constant_p(count) && !((count) & ((count) - 1))                                             \
         ? (void)memcpy(to, from, (count) * 4) : _mm512_mask_storeu_ps(to, (1u << (count)) - 1, *(fm_float *)(from)))
#elif FM_AVX2
#define FM_MASKED_LOAD(to, from, count) \
    (*(fm_float *)(to) = _mm256_maskload_ps(from, (__m256i)fm_first_lanes(count)))
#define FM_MASKED_STORE(to, from, count) fm_store_few(to, (fm_eight)*(from), count)
#else
#define FM_MASKED_LOAD FM_COPY
#define FM_MASKED_STORE FM_COPY
#endif
#define FM_COPY(to, from, count) memcpy(to, from, (count) * sizeof *p)  // p is the tensor, in FM_MOVES

// `element` may use `lane`.
#define FM_EACH_LANE(T, count, element) ({                               \
    fm_##T##_stored each_lane = {0};                                     \
    _Pragma("GCC unroll 16") for (int lane = 0; lane < FM_LANES; lane++) \
        if (lane < (count)) each_lane[lane] = (element);                 \
    fm_widen_##T(each_lane);                                             \
})
#define FM_STRIDED(p, lane) ((lane) < count ? p[(lane) * stride] : 0)

// Loads of the lanes that a mask picks, which touch no other element and give 0 in its place.
// They are volatile because GCC 12 crashes when it vectorises this loop.
#define FM_WHERE_BY_LANE(T, p, stride, mask) ({                                                \
    fm_##T##_stored picked = {0};                                                              \
    if (stride == 1 && !fm_any(~mask)) memcpy(&picked, p, sizeof picked);                      \
    else for (int lane = 0; lane < FM_LANES; lane++)                                           \
        if (mask[lane]) picked[lane] = ((const volatile fm_##T##_element *)p)[lane * stride];  \
    picked;                                                                                    \
})

FM_INLINE fm_float fm_masked(const float *p, fm_bool mask) {
#if FM_AVX512
    return _mm512_maskz_loadu_ps(_mm512_test_epi32_mask((__m512i)mask, (__m512i)mask), p);
#elif FM_AVX2
    return _mm256_maskload_ps(p, (__m256i)mask);
#else
    return FM_WHERE_BY_LANE(f32, p, 1, mask);
#endif
}

// A stride of two takes two loads and a shuffle. The second starts one early, to end on the last element.
#define FM_EVERY_OTHER(a, lane) (2 * (lane) + (2 * (lane) >= FM_LANES))
#define FM_SPREAD_LOW(a, lane) ((lane) % 2 ? FM_LANES : (lane) / 2)
#define FM_SPREAD_HIGH(a, lane) ((lane) % 2 ? (FM_LANES + (lane)) / 2 : FM_LANES)

FM_INLINE fm_float fm_every_other(const float *p, fm_bool mask, int is_whole) {
    const fm_bool none = {0};
    fm_float low, high;
    if (is_whole) {
        memcpy(&low, p, sizeof low);
        memcpy(&high, p + FM_LANES - 1, sizeof high);
    } else {
        low = fm_masked(p, FM_SHUFFLE(fm_int, mask, none, FM_LIST(FM_SPREAD_LOW, 0)));
        high = fm_masked(p + FM_LANES - 1, FM_SHUFFLE(fm_int, mask, none, FM_LIST(FM_SPREAD_HIGH, 0)));
    }
#if FM_AVX2
    return (fm_float)_mm256_permute4x64_pd((__m256d)FM_SHUFFLE(fm_int, low, high, 0, 2, 9, 11, 4, 6, 13, 15), 0xd8);
#else
    return FM_SHUFFLE(fm_int, low, high, FM_LIST(FM_EVERY_OTHER, 0));
#endif
}

// `is_whole` says that the mask picks every lane.
#define FM_WHERE_ANY(T, p, stride, mask, is_whole, otherwise) (otherwise)
#ifdef FM_X86
#define FM_WHERE_FLOATS(T, p, stride, mask, is_whole, otherwise)              \
    (!__builtin_constant_p(stride) ? (otherwise)                              \
     : stride == 1                 ? fm_masked(p, mask)                       \
     : stride == 2                 ? fm_every_other(p, mask, is_whole) : (otherwise))
#else
#define FM_WHERE_FLOATS(T, p, stride, mask, is_whole, otherwise)              \
    (__builtin_constant_p(stride) && stride == 2 && !fm_any(~(mask)) ? fm_every_other(p, mask, 1) : (otherwise))
#endif

// p[offsets], which never fall from lane to lane, and rise by `step`, 1 or 2, at most.
FM_INLINE fm_float fm_load_near(const float *p, fm_int offsets, int step) {
#ifdef FM_X86
    const fm_int within = offsets - offsets[0];
    const int count = within[FM_LANES - 1] + 1;
    const fm_float low = fm_masked(p + offsets[0], fm_first_lanes(count));
    const fm_float high = step == 1 ? low : fm_masked(p + offsets[0] + FM_LANES, fm_first_lanes(count - FM_LANES));
#if FM_AVX512
    return _mm512_permutex2var_ps(low, (__m512i)within, high);
#else
    const fm_float picked = _mm256_permutevar8x32_ps(low, (__m256i)within);
    return step == 1 ? picked : fm_where(within < FM_LANES, picked, _mm256_permutevar8x32_ps(high, (__m256i)within));
#endif
#else
    return FM_BY_LANE(p[offsets[i]]);
#endif
}

#define FM_MOVES(T, value, load_first, store_first, where)                                         \
    FM_INLINE value fm_load_##T(const fm_##T##_element *p) {                                       \
        fm_##T##_stored x;                                                                         \
        memcpy(&x, p, sizeof x);                                                                   \
        return fm_widen_##T(x);                                                                    \
    }                                                                                              \
    FM_INLINE value fm_load_first_##T(const fm_##T##_element *p, int count) {                      \
        fm_##T##_stored x = {0};                                                                   \
        load_first(&x, p, count);                                                                  \
        return fm_widen_##T(x);                                                                    \
    }                                                                                              \
    FM_INLINE value fm_splat_##T(const fm_##T##_element *p) {                                      \
        return fm_widen_##T(FM_ALL(fm_##T##_stored, *p));                                          \
    }                                                                                              \
    FM_INLINE value fm_gather_##T(const fm_##T##_element *p, int64_t stride, int count) {          \
        return fm_widen_##T(where(T, p, stride, fm_first_lanes(count), count == FM_LANES,          \
                                  ((fm_##T##_stored){FM_LIST(FM_STRIDED, p)})));                   \
    }                                                                                              \
    FM_INLINE value fm_load_where_##T(const fm_##T##_element *p, int64_t stride, fm_bool mask) {   \
        return fm_widen_##T(where(T, p, stride, mask, 0, FM_WHERE_BY_LANE(T, p, stride, mask)));   \
    }                                                                                              \
    FM_INLINE value fm_nothing_##T(void) { return (value){0}; }                                    \
    FM_INLINE void fm_store_##T(fm_##T##_element *p, value v) {                                    \
        const fm_##T##_stored x = fm_narrow_##T(v);                                                \
        memcpy(p, &x, sizeof x);                                                                   \
    }                                                                                              \
    FM_INLINE void fm_store_first_##T(fm_##T##_element *p, int count, value v) {                   \
        const fm_##T##_stored x = fm_narrow_##T(v);                                                \
        store_first(p, &x, count);                                                                 \
    }                                                                                              \
    FM_INLINE void fm_scatter_##T(fm_##T##_element *p, int64_t stride, int count, value v) {       \
        const fm_##T##_stored x = fm_narrow_##T(v);                                                \
        _Pragma("GCC unroll 16") for (int lane = 0; lane < FM_LANES; lane++)                       \
            if (lane < count) p[lane * stride] = x[lane];                                          \
    }

FM_MOVES(f32, fm_float, FM_MASKED_LOAD, FM_MASKED_STORE, FM_WHERE_FLOATS)
FM_MOVES(f16, fm_float, FM_COPY, FM_COPY, FM_WHERE_ANY)
FM_MOVES(bf16, fm_float, FM_COPY, FM_COPY, FM_WHERE_ANY)
FM_MOVES(i64, fm_long, FM_COPY, FM_COPY, FM_WHERE_ANY)
FM_MOVES(i32, fm_int, FM_COPY, FM_COPY, FM_WHERE_ANY)
FM_MOVES(i8, fm_int, FM_COPY, FM_COPY, FM_WHERE_ANY)
FM_MOVES(u8, fm_int, FM_COPY, FM_COPY, FM_WHERE_ANY)
FM_MOVES(bool, fm_bool, FM_COPY, FM_COPY, FM_WHERE_ANY)

#define FM_ZIP(half, lane) ((lane) % 2 * FM_LANES + ((half) * FM_LANES + (lane)) / 2)

// even[0], odd[0], even[1], ..
FM_INLINE void fm_store_pairs(float *p, int count, fm_float even, fm_float odd) {
    const fm_float low = FM_SHUFFLE(fm_int, even, odd, FM_LIST(FM_ZIP, 0));
    const fm_float high = FM_SHUFFLE(fm_int, even, odd, FM_LIST(FM_ZIP, 1));
    if (2 * count < FM_LANES) {
        fm_store_first_f32(p, 2 * count, low);
        return;
    }
    fm_store_f32(p, low);
    if (count == FM_LANES) fm_store_f32(p + FM_LANES, high);
    else fm_store_first_f32(p + FM_LANES, 2 * count - FM_LANES, high);
}

// Transposes work on squares of eight, whatever the width: wider shuffles gain little.
typedef int32_t fm_eight_indices __attribute__((vector_size(32)));
#define FM_MIX(a, b, ...) FM_SHUFFLE(fm_eight_indices, a, b, __VA_ARGS__)
#define FM_EIGHT(i) _Pragma("GCC unroll 8") for (int i = 0; i < 8; i++)

FM_INLINE void fm_turn(fm_eight a[8]) {
    fm_eight b[8], c[8];
    _Pragma("GCC unroll 4") for (int i = 0; i < 8; i += 2) {
        b[i] = FM_MIX(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        b[i + 1] = FM_MIX(a[i], a[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    _Pragma("GCC unroll 4") for (int i = 0; i < 8; i += 2) {
        const int first = (i & 4) + (i >> 1 & 1);
        c[i] = FM_MIX(b[first], b[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        c[i + 1] = FM_MIX(b[first], b[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) {
        a[i] = FM_MIX(c[i], c[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        a[i + 4] = FM_MIX(c[i], c[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

// At most `most` columns, eight rows at a time. A load reads past its row, but not past the last row.
// Gives the rows that it did.
FM_INLINE int64_t fm_transpose_narrow(
    float *to, int64_t to_pitch, const float *from, int64_t from_pitch, int64_t rows, int columns, int most
) {
    int64_t r = 0;
    for (; r + 8 <= rows && (rows - r - 8) * from_pitch + columns >= 8; r += 8) {
        fm_eight a[8];
        FM_EIGHT(i) memcpy(&a[i], from + (r + i) * from_pitch, 32);
        fm_turn(a);
        FM_EIGHT(i) if (i < most && i < columns) memcpy(to + i * to_pitch + r, &a[i], 32);
    }
    return r;
}

// At most `most` rows. Where the results adjoin, a store writes past its own, and the next mends that.
// Gives the columns that it did.
FM_INLINE int64_t fm_transpose_low(
    float *to, int64_t to_pitch, const float *from, int64_t from_pitch, int rows, int64_t columns, int most
) {
    int64_t c = 0;
    for (; c + 8 <= columns; c += 8) {
        fm_eight a[8];
        FM_EIGHT(i) memcpy(&a[i], from + fm_least(i < most ? i : 0, rows - 1) * from_pitch + c, 32);
        fm_turn(a);
        if (to_pitch == rows && (columns - c - 7) * rows >= most)
            FM_EIGHT(i) memcpy(to + (c + i) * to_pitch, &a[i], most * 4);
        else FM_EIGHT(i) fm_store_few(to + (c + i) * to_pitch, a[i], rows & 7);
    }
    return c;
}

static __attribute__((noinline, unused)) void fm_transpose_thin(
    float *to, int64_t to_pitch, const float *from, int64_t from_pitch, int64_t rows, int64_t columns
) {
    int64_t first_row = 0, first_column = 0;
    if (rows <= 0 || columns <= 0) return;
    if (columns <= 4) first_row = fm_transpose_narrow(to, to_pitch, from, from_pitch, rows, columns, 4);
    else if (columns < 8) first_row = fm_transpose_narrow(to, to_pitch, from, from_pitch, rows, columns, 8);
    else if (rows <= 4) first_column = fm_transpose_low(to, to_pitch, from, from_pitch, rows, columns, 4);
    else first_column = fm_transpose_low(to, to_pitch, from, from_pitch, rows, columns, 8);
    for (int64_t r = first_row; r < rows; r++)
        for (int64_t c = first_column; c < columns; c++) to[c * to_pitch + r] = from[r * from_pitch + c];
}

#define FM_TRANSPOSE_SQUARE(row, column) {                                        \
    const int64_t r = fm_least(row, rows - 8), c = fm_least(column, columns - 8); \
    fm_eight a[8];                                                                \
    FM_EIGHT(i) memcpy(&a[i], from + (r + i) * from_pitch + c, 32);               \
    fm_turn(a);                                                                   \
    FM_EIGHT(i) memcpy(to + (c + i) * to_pitch + r, &a[i], 32);                   \
}

// `from` has `rows` rows of `columns`. The last square of a row or column overlaps the one before it.
static __attribute__((noinline, unused)) void fm_transpose(
    float *to, int64_t to_pitch, const float *from, int64_t from_pitch, int64_t rows, int64_t columns
) {
    if (rows < 8 || columns < 8) {
        fm_transpose_thin(to, to_pitch, from, from_pitch, rows, columns);
        return;
    }
    // Squares of 16 use up whole cache lines on both sides. The side whose rows lie further apart gets the long runs.
    if (from_pitch > to_pitch) {
        for (int64_t top = 0; top < rows; top += 16)
            for (int64_t column = 0; column < columns; column += 8)
                for (int64_t row = top; row < fm_least(top + 16, rows); row += 8) FM_TRANSPOSE_SQUARE(row, column);
    } else {
        for (int64_t left = 0; left < columns; left += 16)
            for (int64_t row = 0; row < rows; row += 8)
                for (int64_t column = left; column < fm_least(left + 16, columns); column += 8)
                    FM_TRANSPOSE_SQUARE(row, column);
    }
}
