// Vector exp, log, erf, tanh, sigmoid, sin and cos. The polynomials are minimax fits, highest power
// first; docs/kernels.md gives the error bounds that the tests hold them to.

#define FM_POLYNOMIAL(x, ...) ({                                                 \
    const float terms[] = {__VA_ARGS__};                                         \
    fm_float sum = fm_all(terms[0]);                                             \
    _Pragma("GCC unroll 8") for (unsigned i = 1; i < sizeof terms / sizeof *terms; i++) \
        sum = fm_fma(sum, x, fm_all(terms[i]));                                  \
    sum;                                                                         \
})

// ln 2 in two parts. The first is short, so that a small multiple of it is exact.
#define FM_LN2_HIGH 0.693359375f
#define FM_LN2_LOW -2.1219444e-4f
// Adding this leaves a small number's nearest integer in the sum's low bits.
#define FM_ROUNDER 0x1.8p23f

// A NaN stays a NaN.
FM_INLINE fm_float fm_within(float low, fm_float x, float high) {
    return fm_trough(fm_all(high), fm_peak(fm_all(low), x));
}

// Splits x as n ln 2 + rest. The low bits of `biased` are n + 127.
FM_INLINE fm_float fm_exp_rest(fm_float x, fm_int_bits *biased) {
    const fm_float rounded = fm_fma(x, fm_all(1.442695f), fm_all(FM_ROUNDER + 127));
    const fm_float n = rounded - (FM_ROUNDER + 127);
    *biased = (fm_int_bits)rounded;
    return fm_fma(n, fm_all(-FM_LN2_LOW), fm_fma(n, fm_all(-FM_LN2_HIGH), x));
}

FM_INLINE fm_float fm_exp(fm_float x) {
    fm_int_bits biased;
    const fm_float rest = fm_exp_rest(fm_within(-104.0f, x, 89.0f), &biased);
    const fm_float near_one =
        FM_POLYNOMIAL(rest, 0.0013843647f, 0.008374161f, 0.041668f, 0.16666432f, 0.49999994f, 1.0f, 1.0f);
#if FM_AVX512
    const __mmask16 nonzero = _mm512_cmp_ps_mask(x, fm_all(-104.0f), _CMP_NLE_UQ);
    return _mm512_maskz_scalef_ps(nonzero, near_one, (fm_float)biased - (FM_ROUNDER + 127));
#else
    // 2^n goes in as two factors, to reach the denormals and the largest floats. Past the denormals
    // one factor is zero, because an underflow would cost a hundred cycles on some CPUs.
    const fm_int_bits both = biased + 127, half = both >> 1;
    const fm_int_bits second = (both - half) << 23 & (fm_int_bits)(x > -104.0f);
    return near_one * (fm_float)(half << 23) * (fm_float)second;
#endif
}

// exp(x) is the result times `scale`, which is 0 at x = -88 and infinite at x = 89.
FM_INLINE fm_float fm_exp_quickly(fm_float x, fm_float *scale) {
    fm_int_bits biased;
    const fm_float rest = fm_exp_rest(x, &biased);
    *scale = (fm_float)(biased << 23);
    return FM_POLYNOMIAL(rest, 0.008290308f, 0.041897964f, 0.16667637f, 0.4999915f, 0.9999997f, 1.0f);
}

FM_INLINE fm_float fm_exp_negative(fm_float x) {
    fm_float scale;
    const fm_float near_one = fm_exp_quickly(fm_peak(fm_all(-88.0f), x), &scale);
    return near_one * scale;
}

FM_INLINE fm_float fm_sigmoid(fm_float x) {
    fm_float scale;
    const fm_float near_one = fm_exp_quickly(fm_within(-88.0f, -x, 89.0f), &scale);
    return 1.0f / fm_fma(near_one, scale, fm_all(1.0f));
}

// Both ratios pass 1 just beyond their fitted range, so that large arguments give exactly 1.
FM_INLINE fm_float fm_tanh(fm_float wide) {
    const fm_float x = fm_within(-10.0f, wide, 10.0f), s = x * x;
    const fm_float above = FM_POLYNOMIAL(s, 1.4269233e-08f, 2.1251046e-05f, 0.003534027f, 0.13413247f, 1.0f);
    const fm_float below = FM_POLYNOMIAL(s, 8.145125e-07f, 0.00033488648f, 0.02602275f, 0.4674657f, 1.0f);
    return fm_within(-1.0f, x * above / below, 1.0f);
}

FM_INLINE fm_float fm_erf(fm_float wide) {
    const fm_float x = fm_within(-4.25f, wide, 4.25f), s = x * x;
    const fm_float above =
        FM_POLYNOMIAL(s, 2.025932e-06f, 0.00028468663f, 0.0038080802f, 0.05287519f, 0.1915483f, 1.1283791f);
    const fm_float below =
        FM_POLYNOMIAL(s, 3.7831993e-05f, 0.0011707075f, 0.015054924f, 0.11455881f, 0.50308794f, 1.0f);
    return fm_within(-1.0f, x * above / below, 1.0f);
}

FM_INLINE fm_float fm_log(fm_float x) {
    // x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    const fm_bool tiny = x < 0x1p-126f;
    const fm_int_bits bits = (fm_int_bits)fm_where(tiny, x * 0x1p24f, x);
    const fm_int exponent = (fm_int)(bits - 0x3f3504f3) >> 23;
    const fm_float f = (fm_float)(bits - ((fm_int_bits)exponent << 23)) - 1.0f;
    const fm_float n = FM_AS(fm_float, exponent - (tiny & 24));
    const fm_float curve = FM_POLYNOMIAL(
        f, 0.0873671f, -0.14309616f, 0.14918265f, -0.16570264f, 0.19962025f, -0.25001764f, 0.3333395f, -0.4999999f);
    const fm_float result = fm_fma(n, fm_all(FM_LN2_HIGH), fm_fma(f * f, curve, n * FM_LN2_LOW) + f);
    const fm_float special = fm_where(x == 0.0f, fm_all(-__builtin_inff()), (fm_float)((fm_int)x | (x < 0.0f)));
    return fm_where((x > 0.0f) & (x < __builtin_inff()), result, special);
}

// For x from 0 to 1. The second term gives back what rounding 1 + x lost.
FM_INLINE fm_float fm_log1p(fm_float x) {
    const fm_float sum = x + 1.0f;
    return fm_log(sum) + (x - (sum - 1.0f)) / sum;
}

// The rare cases go to the C library, a lane at a time.
#define FM_OUT_OF_LINE static __attribute__((noinline, unused))
FM_OUT_OF_LINE fm_float fm_pow(fm_float x, fm_float y) { return FM_BY_LANE(__builtin_powf(x[i], y[i])); }
FM_OUT_OF_LINE fm_float fm_sin_slowly(fm_float x) { return FM_BY_LANE(__builtin_sinf(x[i])); }
FM_OUT_OF_LINE fm_float fm_cos_slowly(fm_float x) { return FM_BY_LANE(__builtin_cosf(x[i])); }

#ifdef FM_X86
// sin(x + shift pi). Taking off the nearest multiple of pi is exact enough only with a fused multiply-add.
FM_INLINE fm_float fm_sine_wave(fm_float x, float shift) {
    const fm_float rounded = fm_fma(x, fm_all(0.31830987f), fm_all(shift)) + FM_ROUNDER;
    const fm_float back = shift - (rounded - FM_ROUNDER);
    fm_float r = fm_fma(back, fm_all(3.1415927f), x);
    r = fm_fma(back, fm_all(-3.430249e-15f), fm_fma(back, fm_all(-8.742278e-08f), r));
    const fm_float s = r * r;
    const fm_float sine = fm_fma(r * s, FM_POLYNOMIAL(s, 2.6021035e-06f, -0.00019808012f, 0.008333046f, -0.16666658f), r);
    return (fm_float)((fm_int_bits)sine ^ (fm_int_bits)rounded << 31);
}
FM_INLINE fm_float fm_sin(fm_float x) { return fm_any(fm_abs(x) > 1e5f) ? fm_sin_slowly(x) : fm_sine_wave(x, 0.0f); }
FM_INLINE fm_float fm_cos(fm_float x) { return fm_any(fm_abs(x) > 1e5f) ? fm_cos_slowly(x) : fm_sine_wave(x, 0.5f); }
#else
#define fm_sin fm_sin_slowly
#define fm_cos fm_cos_slowly
#endif
