/* Whether this CPU has the instructions that the kernels were compiled for. */
#include <stddef.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <stdio.h>
#include <string.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the operating system must save, as bits of XCR0. */
enum { ANY = 0, YMM = 0x6, ZMM = 0xe6, APX = 1 << 19 };

/* The extensions that a compiler uses of its own accord. */
static const struct {
    const char *macro;
    unsigned leaf, subleaf, word, bit, state;
} CPU_FEATURES[] = {
    {"AVX", 1, 0, ECX, 28, YMM},
    {"AVX2", 7, 0, EBX, 5, YMM},
    {"FMA", 1, 0, ECX, 12, YMM},
    {"F16C", 1, 0, ECX, 29, YMM},
    {"AVX512F", 7, 0, EBX, 16, ZMM},
    {"AVX512DQ", 7, 0, EBX, 17, ZMM},
    {"AVX512IFMA", 7, 0, EBX, 21, ZMM},
    {"AVX512CD", 7, 0, EBX, 28, ZMM},
    {"AVX512BW", 7, 0, EBX, 30, ZMM},
    {"AVX512VL", 7, 0, EBX, 31, ZMM},
    {"AVX512VBMI", 7, 0, ECX, 1, ZMM},
    {"AVX512VBMI2", 7, 0, ECX, 6, ZMM},
    {"AVX512VNNI", 7, 0, ECX, 11, ZMM},
    {"AVX512BITALG", 7, 0, ECX, 12, ZMM},
    {"AVX512VPOPCNTDQ", 7, 0, ECX, 14, ZMM},
    {"AVX512FP16", 7, 0, EDX, 23, ZMM},
    {"AVX512BF16", 7, 1, EAX, 5, ZMM},
    {"AVX10_1", 7, 1, EDX, 19, ZMM},
    {"APX_F", 7, 1, EDX, 21, APX},
    {"AVXVNNI", 7, 1, EAX, 4, YMM},
    {"AVXNECONVERT", 7, 1, EDX, 5, YMM},
    {"SSE3", 1, 0, ECX, 0, ANY},
    {"SSSE3", 1, 0, ECX, 9, ANY},
    {"SSE4_1", 1, 0, ECX, 19, ANY},
    {"SSE4_2", 1, 0, ECX, 20, ANY},
    {"MOVBE", 1, 0, ECX, 22, ANY},
    {"POPCNT", 1, 0, ECX, 23, ANY},
    {"BMI", 7, 0, EBX, 3, ANY},
    {"BMI2", 7, 0, EBX, 8, ANY},
    {"GFNI", 7, 0, ECX, 8, ANY},
    {"LZCNT", 0x80000001, 0, ECX, 5, ANY},
    {"SSE4A", 0x80000001, 0, ECX, 6, ANY},
    {"XOP", 0x80000001, 0, ECX, 11, YMM},
    {"FMA4", 0x80000001, 0, ECX, 16, YMM},
    {"TBM", 0x80000001, 0, ECX, 21, ANY},
};

static int cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]) &&
           words[word] >> bit & 1;
}

static unsigned saved_state(void) {
    enum { OSXSAVE = 27 };
    unsigned low = 0, high;
    if (cpuid_bit(1, 0, ECX, OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

/* `macros` are the compiler's feature macros without their underscores, each between spaces: " AVX2 FMA ". */
static const char *lacking_cpu_feature(const char *macros) {
    unsigned state = saved_state();
    for (size_t at = 0; at < sizeof CPU_FEATURES / sizeof *CPU_FEATURES; at++) {
        __typeof__(CPU_FEATURES[0]) feature = CPU_FEATURES[at];
        char word[32];
        snprintf(word, sizeof word, " %s ", feature.macro);
        if (strstr(macros, word) &&
            (feature.state & ~state || !cpuid_bit(feature.leaf, feature.subleaf, feature.word, feature.bit)))
            return feature.macro;
    }
    return NULL;
}
#else
static const char *lacking_cpu_feature(const char *macros) { return NULL; }
#endif
