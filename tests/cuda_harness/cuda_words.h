// The words of CUDA that generated kernels use, for g++. fibers.cpp gives them their meaning.
#pragma once

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one at a time, and the section is poisoned before each.
#define __shared__ static __attribute__((section("block_shared")))

struct Position {
    unsigned x;
};

extern "C" {
extern Position threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
float __shfl_xor_sync(unsigned long long mask, float value, int lane_mask);
unsigned long __cvta_generic_to_shared(const void *);

// Declared here because <math.h> takes longer to parse than a kernel does.
float ceilf(float), cosf(float), erff(float), expf(float), fabsf(float), floorf(float), log1pf(float),
    logf(float), rintf(float), sinf(float), sqrtf(float), tanhf(float);
void *memcpy(void *, const void *, unsigned long);
float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), powf(float, float);
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// An operand of inline PTX. ptx.py turns each statement into a call that takes them all, as the text has them.
struct Operand {
    void *at;
    unsigned long bytes;
};
extern "C" void run_ptx(const char *instruction, const Operand *operands, int count);

template <class T> __attribute__((no_sanitize("address", "alignment"))) Operand operand(const T &value) {
    return {(void *)&value, sizeof value};
}
template <class... Operands>
__attribute__((no_sanitize("address", "alignment"))) void ptx(const char *instruction, Operands... operands) {
    const Operand listed[] = {operands..., {}};
    run_ptx(instruction, listed, sizeof...(operands));
}

// Calls a kernel with arguments of 64 bits each, as the driver would copy them.
template <unsigned long... at> struct Positions {};

template <class... Parameter, unsigned long... at>
__attribute__((no_sanitize_address)) void call_at(void (*kernel)(Parameter...), const long long *arguments,
                                                  Positions<at...>) {
    static_assert(((sizeof(Parameter) == sizeof *arguments) && ...));
    kernel((Parameter)arguments[at]...);
}

template <class... Parameter> void call(void (*kernel)(Parameter...), const long long *arguments) {
    call_at(kernel, arguments, Positions<__integer_pack(sizeof...(Parameter))...>{});
}
