// Vectors of FM_LANES values, in the extensions that GCC and Clang share.
// Each intrinsic has a plain twin, so every width is right on every CPU.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wpsabi"

#if FM_LANES == 16 && defined(__AVX512F__)
#include <immintrin.h>
#define FM_AVX512 1
#define FM_X86(name) _mm512_##name
#elif FM_LANES == 8 && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define FM_AVX2 1
#define FM_X86(name) _mm256_##name
#endif

#define FM_INLINE static inline __attribute__((always_inline, unused))
#define FM_VECTOR(type) type __attribute__((vector_size(FM_LANES * sizeof(type))))

typedef FM_VECTOR(float) fm_float;
typedef FM_VECTOR(int32_t) fm_int;
typedef FM_VECTOR(int64_t) fm_long;
typedef FM_VECTOR(uint32_t) fm_int_bits;
typedef FM_VECTOR(uint64_t) fm_long_bits;
typedef fm_int fm_bool;  // all ones or all zeros

// f(0), f(1), .. one for each lane.
#define FM_FOUR(f, a, n) f(a, n), f(a, n + 1), f(a, n + 2), f(a, n + 3)
#if FM_LANES == 4
#define FM_LIST(f, a) FM_FOUR(f, a, 0)
#elif FM_LANES == 8
#define FM_LIST(f, a) FM_FOUR(f, a, 0), FM_FOUR(f, a, 4)
#else
#define FM_LIST(f, a) FM_FOUR(f, a, 0), FM_FOUR(f, a, 4), FM_FOUR(f, a, 8), FM_FOUR(f, a, 12)
#endif
#define FM_SAME(a, lane) (a)
#define FM_PARTNER(distance, lane) ((lane) ^ (distance) % FM_LANES)

#ifdef __clang__
#define FM_SHUFFLE(index_type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FM_SHUFFLE(index_type, a, b, ...) __builtin_shuffle(a, b, (index_type){__VA_ARGS__})
#endif

#define FM_ALL(type, x) ((type){FM_LIST(FM_SAME, x)})
#define FM_AS(type, x) __builtin_convertvector(x, type)
#define FM_PICK(mask, a, b) (((mask) & (a)) | (~(mask) & (b)))
#define FM_WRAPPING(type, a, op, b) ((type)((type##_bits)(a) op (type##_bits)(b)))
#define FM_BY_LANE(call) ({                                  \
    fm_float by_lane;                                        \
    for (int i = 0; i < FM_LANES; i++) by_lane[i] = (call);  \
    by_lane;                                                 \
})

FM_INLINE int64_t fm_least(int64_t a, int64_t b) { return a < b ? a : b; }
FM_INLINE int64_t fm_most(int64_t a, int64_t b) { return a > b ? a : b; }
FM_INLINE int64_t fm_clamp(int64_t i, int64_t extent) { return i < 0 ? 0 : fm_least(i, extent - 1); }
FM_INLINE int64_t fm_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many steps of `weight` fit `room`, from 1 to `most`.
FM_INLINE int64_t fm_fitting(int32_t room, int64_t weight, int64_t most) {
    return weight * most <= room ? most : weight >= room ? 1 : room / (int32_t)weight;
}

// Divides by a run-time extent as a compiler does by a constant. The product is exact below 2^32.
typedef struct { uint64_t extent, inverse; } fm_divisor;
FM_INLINE fm_divisor fm_divisor_of(uint64_t extent) {
    return (fm_divisor){extent, extent > 1 ? UINT64_MAX / extent : UINT64_MAX};
}
FM_INLINE uint64_t fm_quotient(uint64_t n, fm_divisor by) {
    return __builtin_expect(n >> 32, 0) ? n / by.extent : (uint64_t)((unsigned __int128)(n + 1) * by.inverse >> 64);
}
FM_INLINE uint64_t fm_remainder(uint64_t n, fm_divisor by) { return n - fm_quotient(n, by) * by.extent; }

// The row that a gather's index names. One that is out of range reads row 0, and fm_margin finds it.
FM_INLINE int64_t fm_lookup(int64_t i, int64_t extent) {
    const int64_t row = i < 0 ? i + extent : i;
    return (uint64_t)row < (uint64_t)extent ? row : 0;
}

// Negative if `i` is out of range.
FM_INLINE int64_t fm_margin(uint64_t i, uint64_t extent) { return (i + extent) | (extent - 1 - i); }

FM_INLINE float fm_float_with_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

FM_INLINE fm_float fm_all(float x) { return FM_ALL(fm_float, x); }
FM_INLINE fm_float fm_add(fm_float a, fm_float b) { return a + b; }
FM_INLINE fm_float fm_mul(fm_float a, fm_float b) { return a * b; }
FM_INLINE fm_float fm_abs(fm_float x) { return (fm_float)((fm_int)x & 0x7fffffff); }
FM_INLINE fm_int fm_lane_numbers(void) { return (fm_int){FM_LIST(FM_PARTNER, 0)}; }
FM_INLINE fm_bool fm_first_lanes(int count) { return fm_lane_numbers() < count; }

// The lanes in which `first + lane * stride` is negative, for a stride of up to 2^24.
// A comparison, joined with a constant mask, can crash GCC 12.
FM_INLINE fm_bool fm_below(int64_t first, int32_t stride) {
    const int32_t near = first < -(1 << 30) ? -(1 << 30) : fm_least(first, 1 << 30);
    return (fm_lane_numbers() * stride + near) >> 31;
}

// first, first + 1, .. and from lane `count` on, the last of them again.
FM_INLINE fm_int fm_steps(int32_t first, int count) {
    return FM_PICK(fm_first_lanes(count), fm_lane_numbers(), count - 1) + first;
}

FM_INLINE fm_int fm_clamp_lanes(fm_int i, int32_t extent) { return FM_PICK(i < extent, i & (i > 0), extent - 1); }

FM_INLINE fm_float fm_where(fm_bool mask, fm_float a, fm_float b) {
    return (fm_float)FM_PICK(mask, (fm_int)a, (fm_int)b);
}

FM_INLINE fm_float fm_first(int count, fm_float x, fm_float others) {
    return fm_where(fm_first_lanes(count), x, others);
}

// fm_peak and fm_trough give b if either is NaN, as x86's max and min do.
#ifdef FM_X86
FM_INLINE fm_float fm_peak(fm_float a, fm_float b) { return FM_X86(max_ps)(a, b); }
FM_INLINE fm_float fm_trough(fm_float a, fm_float b) { return FM_X86(min_ps)(a, b); }
FM_INLINE fm_float fm_fma(fm_float a, fm_float b, fm_float c) { return FM_X86(fmadd_ps)(a, b, c); }
FM_INLINE fm_float fm_sqrt(fm_float x) { return FM_X86(sqrt_ps)(x); }
FM_INLINE fm_float fm_floor(fm_float x) { return FM_X86(floor_ps)(x); }
FM_INLINE fm_float fm_ceil(fm_float x) { return FM_X86(ceil_ps)(x); }
#else
FM_INLINE fm_float fm_peak(fm_float a, fm_float b) { return fm_where(a > b, a, b); }
FM_INLINE fm_float fm_trough(fm_float a, fm_float b) { return fm_where(a < b, a, b); }
FM_INLINE fm_float fm_fma(fm_float a, fm_float b, fm_float c) { return a * b + c; }
FM_INLINE fm_float fm_sqrt(fm_float x) { return FM_BY_LANE(__builtin_sqrtf(x[i])); }
FM_INLINE fm_float fm_floor(fm_float x) { return FM_BY_LANE(__builtin_floorf(x[i])); }
FM_INLINE fm_float fm_ceil(fm_float x) { return FM_BY_LANE(__builtin_ceilf(x[i])); }
#endif

#if FM_AVX512
FM_INLINE fm_float fm_rint(fm_float x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
FM_INLINE int fm_any(fm_bool mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
#elif FM_AVX2
FM_INLINE fm_float fm_rint(fm_float x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
FM_INLINE int fm_any(fm_bool mask) { return _mm256_movemask_ps((__m256)mask); }
#else
FM_INLINE fm_float fm_rint(fm_float x) { return FM_BY_LANE(__builtin_rintf(x[i])); }
FM_INLINE int fm_any(fm_bool mask) {
    uint64_t pairs[FM_LANES / 2], any = 0;
    memcpy(pairs, &mask, sizeof mask);
    for (int i = 0; i < FM_LANES / 2; i++) any |= pairs[i];
    return any != 0;
}
#endif

// A value with several uses stays in a register. GCC would otherwise load it again for each.
FM_INLINE fm_float fm_held(fm_float x) {
#ifdef FM_X86
    __asm__("" : "+v"(x));
#endif
    return x;
}

// Left to itself, GCC moves sums between registers and spills some, which costs a tenth of the speed.
#ifdef FM_X86
#define FM_ADD_PRODUCT(sum, a, b) ({                                              \
    fm_float in_place = (sum);                                                    \
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(in_place) : "v"(a), "v"(b)); \
    (sum) = in_place;                                                             \
})
#else
#define FM_ADD_PRODUCT(sum, a, b) ((sum) = fm_fma(a, b, sum))
#endif

// The same number, but the compiler cannot tell. GCC would else compute ahead of two branches all that
// they share, and spill it.
FM_INLINE int64_t fm_anew(int64_t x) {
    __asm__ volatile("" : "+r"(x));
    return x;
}
#define FM_LIKELY(condition) __builtin_expect(condition, 1)

// These pass a NaN on from either side: all ones is a NaN.
#if FM_AVX2  // GCC would turn the plain form into a blend, which is slower.
#define FM_KEEP_NAN(x, from) _mm256_or_ps(x, _mm256_cmp_ps(from, from, _CMP_UNORD_Q))
#else
#define FM_KEEP_NAN(x, from) (fm_float)((fm_int)(x) | (from != from))
#endif
FM_INLINE fm_float fm_max(fm_float a, fm_float b) { return FM_KEEP_NAN(fm_peak(a, b), a); }
FM_INLINE fm_float fm_min(fm_float a, fm_float b) { return FM_KEEP_NAN(fm_trough(a, b), a); }

// Leaves the whole vector's total in every lane.
#define FM_FOLD_STEP(x, combine, distance) \
    if (distance < FM_LANES) x = combine(x, FM_SHUFFLE(fm_int, x, x, FM_LIST(FM_PARTNER, distance)))
#define FM_FOLD_LANES(x, combine)  \
    FM_FOLD_STEP(x, combine, 8);   \
    FM_FOLD_STEP(x, combine, 4);   \
    FM_FOLD_STEP(x, combine, 2);   \
    FM_FOLD_STEP(x, combine, 1)

// The first accumulator's new value goes to the back of the queue. Unrolling removes the moves.
#define FM_TAKE_TURNS_1(a, next) a = (next)
#define FM_TAKE_TURNS_2(a, b, next) { const fm_float last = (next); a = b; b = last; }
#define FM_TAKE_TURNS_3(a, b, c, next) { const fm_float last = (next); a = b; b = c; c = last; }
#define FM_TAKE_TURNS_4(a, b, c, d, next) { const fm_float last = (next); a = b; b = c; c = d; d = last; }
