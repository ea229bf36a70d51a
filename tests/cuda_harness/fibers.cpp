// Runs a CUDA grid on the CPU, one fiber for each thread. It shows whether a kernel is right, never how fast.
//
// Kernels are built with GCC's sanitizers, whose hooks are defined here, so every access is checked.

#include <algorithm>
#include <csetjmp>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <ucontext.h>
#include <vector>

struct Position {
    unsigned x;
};

struct Region {
    uintptr_t start, bytes;
    bool holds(uintptr_t at, uintptr_t size) const { return at >= start && at + size <= start + bytes; }
};

struct Operand {
    void *at;
    unsigned long bytes;
};

enum Order { FORWARD, BACKWARD, SHUFFLED };

struct Launch {
    void (*entry)(const long long *);
    const long long *arguments;
    long long blocks, threads, warp_width, order, seed;
    Region shared;
    const Region *buffers;
    long long buffer_count;
};

extern "C" {
Position threadIdx, blockIdx, blockDim, gridDim;
}

namespace {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 128 << 10;

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Copy {
    char *to;
    const char *from;
};

struct Fiber {
    jmp_buf start, paused;
    bool started;
    State state;
    void *waits_at;
    int partner;
    float offered, received;
    const Operand *operands;
    std::vector<Copy> copies;
};

Fiber fibers[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
int fibers_made;
jmp_buf scheduler;
const Launch *launch;
std::mt19937 generator;
char fault[200];

bool note_fault(const char *what) {
    snprintf(fault, sizeof fault, "%s (block %u, thread %u)", what, blockIdx.x, threadIdx.x);
    return false;
}

[[noreturn]] void abandon(const char *what) {
    note_fault(what);
    _longjmp(scheduler, 1);
}

void wait_for(State state, void *place) {
    Fiber &self = fibers[threadIdx.x];
    self.state = state;
    self.waits_at = place;
    if (!_setjmp(self.paused)) _longjmp(scheduler, 1);
}

// swapcontext makes a system call, so it only sets a fiber's stack up; all later switches are jumps.
void fiber_main() {
    if (_setjmp(fibers[fibers_made].start)) {
        launch->entry(launch->arguments);
        fibers[threadIdx.x].state = DONE;
    }
    _longjmp(scheduler, 1);
}

void make_fiber() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[fibers_made], 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
    fibers_made++;
}

void resume(int thread) {
    Fiber &fiber = fibers[threadIdx.x = thread];
    if (_setjmp(scheduler)) return;
    bool started = fiber.started;
    fiber.started = true;
    _longjmp(started ? fiber.paused : fiber.start, 1);
}

std::vector<int> in_order(int count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    if (launch->order == BACKWARD) std::reverse(order.begin(), order.end());
    if (launch->order == SHUFFLED) std::shuffle(order.begin(), order.end(), generator);
    return order;
}

bool wait_together(const Fiber *first, int count) {
    return std::all_of(first, first + count, [&](const Fiber &fiber) {
        return fiber.state == first->state && (fiber.state == DONE || fiber.waits_at == first->waits_at);
    });
}

// A warp runs as far as it can before the next starts, which is what exposes a missing barrier.
bool run_warp(int first) {
    Fiber *lanes = fibers + first;
    int width = launch->warp_width;
    while (true) {
        for (int lane : in_order(width)) {
            resume(first + lane);
            if (*fault) return false;
        }
        if (std::none_of(lanes, lanes + width, [](const Fiber &f) { return f.state == AT_SHUFFLE; })) return true;
        if (!wait_together(lanes, width)) return note_fault("divergent shuffle");
        for (int lane = 0; lane < width; lane++) lanes[lane].received = lanes[lanes[lane].partner].offered;
    }
}

bool run_block() {
    memset((void *)launch->shared.start, 0xff, launch->shared.bytes);
    for (int thread = 0; thread < launch->threads; thread++) {
        fibers[thread].started = false;
        fibers[thread].copies.clear();
    }
    do {
        for (int warp : in_order(launch->threads / launch->warp_width))
            if (!run_warp(warp * launch->warp_width)) return false;
        if (!wait_together(fibers, launch->threads)) return note_fault("divergent barrier");
    } while (fibers[0].state != DONE);
    return true;
}

void check_access(uintptr_t at, uintptr_t size) {
    auto holds = [&](const Region &region) { return region.holds(at, size); };
    auto is = [&](const Position &position) { return at == (uintptr_t)&position; };
    if (holds({(uintptr_t)stacks[threadIdx.x], STACK_BYTES}) || holds(launch->shared)) return;
    if (is(threadIdx) || is(blockIdx) || is(blockDim) || is(gridDim)) return;
    if (std::none_of(launch->buffers, launch->buffers + launch->buffer_count, holds))
        abandon("access outside every buffer");
}

#include "ptx.h"

}  // namespace

extern "C" {

// Returns what went wrong, or "".
const char *run_grid(const Launch *wanted) {
    launch = wanted;
    *fault = 0;
    if (launch->blocks < 1 || launch->threads > MAX_THREADS || launch->threads % launch->warp_width)
        return "invalid launch shape";
    while (fibers_made < launch->threads) make_fiber();
    generator.seed(launch->seed);
    gridDim.x = launch->blocks;
    blockDim.x = launch->threads;
    for (int block : in_order(launch->blocks)) {
        blockIdx.x = block;
        if (!run_block()) break;
    }
    return fault;
}

void __syncthreads() { wait_for(AT_BARRIER, __builtin_return_address(0)); }

float __shfl_xor_sync(unsigned long long mask, float value, int lane_mask) {
    if (mask != ~0ull >> (64 - launch->warp_width)) abandon("shuffle mask is not the whole warp");
    if (lane_mask >= launch->warp_width) abandon("shuffle leaves the warp");
    Fiber &self = fibers[threadIdx.x];
    self.offered = value;
    self.partner = threadIdx.x % launch->warp_width ^ lane_mask;
    wait_for(AT_SHUFFLE, __builtin_return_address(0));
    return self.received;
}

unsigned long __cvta_generic_to_shared(const void *pointer) {
    if (!launch->shared.holds((uintptr_t)pointer, 1)) abandon("not an address in shared memory");
    return (uintptr_t)pointer - launch->shared.start;
}

void run_ptx(const char *instruction, const Operand *operands, int count) {
    run_instruction(instruction, operands, count);
}

#define CHECK_ACCESSES_OF(size)                                                \
    void __asan_load##size##_noabort(uintptr_t at) { check_access(at, size); } \
    void __asan_store##size##_noabort(uintptr_t at) { check_access(at, size); }
CHECK_ACCESSES_OF(1) CHECK_ACCESSES_OF(2) CHECK_ACCESSES_OF(4) CHECK_ACCESSES_OF(8) CHECK_ACCESSES_OF(16)
void __asan_loadN_noabort(uintptr_t at, uintptr_t size) { check_access(at, size); }
void __asan_storeN_noabort(uintptr_t at, uintptr_t size) { check_access(at, size); }

void __ubsan_handle_type_mismatch_v1() { abandon("misaligned access"); }
void __ubsan_handle_out_of_bounds() { abandon("index outside an array"); }
}
