// What every generated CUDA kernel builds on. It includes nothing, since NVRTC may have no headers.
// WARP_WIDTH is defined before it.
#ifndef FUSEMINE_PRELUDE
#define FUSEMINE_PRELUDE

#define FM_INLINE __device__ __forceinline__
#define FM_INFINITY __uint_as_float(0x7f800000u)
#if WARP_WIDTH == 64
#define FM_ALL_LANES 0xffffffffffffffffull
#else
#define FM_ALL_LANES 0xffffffffu
#endif

// Element types. The half types are for storage alone: all arithmetic on them is float32.

typedef signed char int8;
typedef unsigned char uint8;
typedef long long int64;

struct float16 {
    unsigned short bits;
    float16() = default;
    FM_INLINE float16(float from) {
        unsigned short to;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to) : "f"(from));
        bits = to;
    }
    FM_INLINE operator float() const {
        unsigned short from = bits;
        float to;
        asm("cvt.f32.f16 %0, %1;" : "=f"(to) : "h"(from));
        return to;
    }
};

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    FM_INLINE bfloat16(float value) {
        const unsigned wide = __float_as_uint(value);
        bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // ties to even
    }
    FM_INLINE operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

// Primitives. Integers wrap, and min and max pass a NaN on.

template <class T> FM_INLINE T fm_add(T a, T b) { return (unsigned long long)a + b; }
template <class T> FM_INLINE T fm_sub(T a, T b) { return (unsigned long long)a - b; }
template <class T> FM_INLINE T fm_mul(T a, T b) { return (unsigned long long)a * b; }
template <class T> FM_INLINE T fm_neg(T a) { return fm_sub(T(0), a); }
template <class T> FM_INLINE T fm_abs(T a) { return a < 0 ? fm_neg(a) : a; }
template <class T> FM_INLINE T fm_min(T a, T b) { return a < b || a != a ? a : b; }
template <class T> FM_INLINE T fm_max(T a, T b) { return a > b || a != a ? a : b; }
FM_INLINE float fm_sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
FM_INLINE int64 fm_clamp(int64 index, int64 extent) { return fm_min(fm_max(index, 0ll), extent - 1); }

// A gather's index. One out of range stands for 0 here, and is reported by the kernel's check.
FM_INLINE int64 fm_lookup(int64 index, int64 extent) {
    const int64 wrapped = index < 0 ? index + extent : index;
    return wrapped >= 0 && wrapped < extent ? wrapped : 0;
}

// Vectors: N neighbouring elements, moved by instructions of up to 128 bits.

template <class T, int N> struct Vector {
    T at[N];
};

// A vector of narrow elements is moved as words, or the compiler would move it in halves.
template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Words {
    unsigned at[BYTES / 4];
};
template <> struct Words<2> {
    unsigned short at;
};

template <int N, class T> FM_INLINE Vector<T, N> fm_load(const T *from) {
    const Words<N * sizeof(T)> words = *(const Words<N * sizeof(T)> *)from;
    Vector<T, N> vector;
    memcpy(&vector, &words, sizeof words);
    return vector;
}

template <int N, class T> FM_INLINE void fm_store(T *to, const Vector<T, N> &vector) {
    Words<N * sizeof(T)> words;
    memcpy(&words, &vector, sizeof words);
    *(Words<N * sizeof(T)> *)to = words;
}

// These two are for a loop whose last vector may be cut short: `left` elements remain.

template <int N, class T> FM_INLINE Vector<T, N> fm_load(const T *from, int64 left) {
    if (left >= N) return fm_load<N>(from);
    Vector<T, N> vector;
#pragma unroll
    for (int e = 0; e < N; e++) vector.at[e] = from[e < left ? e : 0];
    return vector;
}

template <int N, class T> FM_INLINE void fm_store(T *to, const Vector<T, N> &vector, int64 left) {
    if (left >= N) return fm_store(to, vector);
#pragma unroll
    for (int e = 0; e < N; e++)
        if (e < left) to[e] = vector.at[e];
}

// Accumulators. Each is a few floats that can `take` an element, `merge` another's, and give a `total`.
// An element that does not count is masked and not branched round, so that its load can go out early.

#define FM_ACCUMULATOR(Name, start, combined)                                            \
    struct Name {                                                                        \
        float at[1] = {start};                                                           \
        FM_INLINE void merge(const Name &other) { take(other.at[0]); }                   \
        FM_INLINE float total() const { return at[0]; }                                  \
        FM_INLINE void take(float element, bool counts = true) {                         \
            const float a = at[0], b = counts ? element : start;                         \
            at[0] = combined;                                                            \
        }                                                                                \
    }

FM_ACCUMULATOR(RowSum, 0.0f, a + b);
FM_ACCUMULATOR(RowProduct, 1.0f, a * b);
FM_ACCUMULATOR(RowMax, -FM_INFINITY, fm_max(a, b));
FM_ACCUMULATOR(RowMin, FM_INFINITY, fm_min(a, b));
FM_ACCUMULATOR(RowPeak, -FM_INFINITY, fmaxf(a, b));

// The sum of exp(x - max x) in one pass: it is scaled down whenever the peak rises.
struct OnlineExpSum {
    enum { PEAK, SUM };
    float at[2] = {-3.40282347e38f, 0.0f};  // a finite start, so that a masked -inf adds 0
    FM_INLINE void take(float element, bool counts = true) {
        const float x = counts ? element : -FM_INFINITY, rise = x - at[PEAK], weight = expf(-fabsf(rise));
        at[SUM] = rise > 0 ? fmaf(at[SUM], weight, 1.0f) : at[SUM] + weight;
        at[PEAK] = fmaxf(at[PEAK], x);
    }
    FM_INLINE void merge(const OnlineExpSum &other) {
        const float peak = fmaxf(at[PEAK], other.at[PEAK]);
        at[SUM] = at[SUM] * expf(at[PEAK] - peak) + other.at[SUM] * expf(other.at[PEAK] - peak);
        at[PEAK] = peak;
    }
    // With an infinite peak, two passes would meet inf - inf.
    FM_INLINE float total() const {
        return at[SUM] == 0 || at[PEAK] == FM_INFINITY ? __uint_as_float(0x7fc00000u) : at[SUM];
    }
};

// The sum of (x - mean x)^2 in one pass, by Welford's update and Chan's merge: nothing large cancels.
struct OnlineSquares {
    enum { COUNT, MEAN, SQUARES };
    float at[3] = {0.0f, 0.0f, 0.0f};
    FM_INLINE void take(float element, bool counts = true) {
        if (!counts) return;
        const float step = element - at[MEAN];
        at[COUNT] += 1.0f;
        at[MEAN] += step / at[COUNT];
        at[SQUARES] = fmaf(step, element - at[MEAN], at[SQUARES]);
    }
    FM_INLINE void merge(const OnlineSquares &other) {
        const float count = at[COUNT] + other.at[COUNT], step = other.at[MEAN] - at[MEAN];
        const float move = step * (other.at[COUNT] / fmaxf(count, 1.0f));
        at[SQUARES] += fmaf(step * at[COUNT], move, other.at[SQUARES]);
        at[MEAN] += move;
        at[COUNT] = count;
    }
    FM_INLINE float total() const { return at[SQUARES]; }
};

// Merges the accumulators of a team, TEAM threads that lie STRIDE apart, and gives each of them the result.
// Every thread of the block must call it. A team that spans warps needs shared memory, three floats a thread.
template <int TEAM, int STRIDE, class Accumulator>
FM_INLINE void fm_merge_team(Accumulator &own, float *exchange = nullptr) {
    constexpr int FLOATS = sizeof own.at / sizeof(float), SPAN = TEAM * STRIDE;
    Accumulator other;
#pragma unroll
    for (int distance = STRIDE; distance < SPAN && distance < WARP_WIDTH; distance *= 2) {
        for (int f = 0; f < FLOATS; f++) other.at[f] = __shfl_xor_sync(FM_ALL_LANES, own.at[f], distance);
        own.merge(other);
    }
    if constexpr (SPAN > WARP_WIDTH) {
        for (int f = 0; f < FLOATS; f++) exchange[threadIdx.x * FLOATS + f] = own.at[f];
        __syncthreads();
        constexpr int STEP = STRIDE > WARP_WIDTH ? STRIDE : WARP_WIDTH;
        const int first = threadIdx.x / SPAN * SPAN + threadIdx.x % STRIDE;
        own = Accumulator();
#pragma unroll
        for (int offset = 0; offset < SPAN; offset += STEP) {
            for (int f = 0; f < FLOATS; f++) other.at[f] = exchange[(first + offset) * FLOATS + f];
            own.merge(other);
        }
        __syncthreads();
    }
}

#endif
