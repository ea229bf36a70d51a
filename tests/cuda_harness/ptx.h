// The PTX instructions that generated kernels use. fibers.cpp includes this.
//
// Which lane holds which element is given as CUTLASS gives it, in strides (SM80 MMA_Traits, SM75 LDSM
// Copy_Traits), and the kernels follow the PTX manual's formulas. So neither is a copy of the other.

// Maps a number, whose digits run up to `extents` with the first the least, to a place.
struct Layout {
    std::vector<int> extents, strides;
    int operator()(int number) const {
        int place = 0;
        for (size_t at = 0; at < extents.size(); number /= extents[at++]) place += number % extents[at] * strides[at];
        return place;
    }
};

// From lane + 32 * element to m + 16 * k of A, n + 8 * k of B, or m + 16 * n of C and D.
const Layout HALF_A{{4, 8, 2, 2, 2}, {32, 1, 16, 8, 128}}, HALF_B{{4, 8, 2, 2}, {16, 1, 8, 64}};
const Layout TF32_A{{4, 8, 2, 2}, {16, 1, 8, 64}}, TF32_B{{4, 8, 2}, {8, 1, 32}};
const Layout TOTALS{{4, 8, 2, 2}, {32, 1, 16, 8}};
// From lane + 32 * half to 8 * the lane that gave a line's address + the half's place in that line.
const Layout LOADED{{32, 2, 4}, {2, 1, 64}}, LOADED_TRANSPOSED{{4, 8, 2, 4}, {16, 1, 8, 64}};

template <class T> T &as(const Operand &operand) {
    if (operand.bytes != sizeof(T)) abandon("a PTX operand has the wrong size");
    return *(T *)operand.at;
}

float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

uint32_t to_bfloat16(float value) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, value), low = bits & 0xffff;
    return value != value ? 0x7fff : (bits >> 16) + (low > 0x8000 || (low == 0x8000 && bits >> 16 & 1));
}

uint32_t to_float16(float value) { return __builtin_bit_cast(uint16_t, (_Float16)value); }

// The 16 bytes at an address in shared memory.
char *shared_line(uint32_t address) {
    if (address % 16) abandon("misaligned line in shared memory");
    if (address + 16ull > launch->shared.bytes) abandon("line outside shared memory");
    return (char *)launch->shared.start + address;
}

// Operands: D, A, B and C.
void multiply(Fiber *lanes, const char *instruction) {
    const bool is_tf32 = strstr(instruction, ".tf32"), is_bfloat16 = strstr(instruction, ".bf16");
    const int per_register = is_tf32 ? 1 : 2;
    auto element = [&](int number, int first_register) {
        const int at = number / 32;
        const uint32_t word = as<uint32_t>(lanes[number % 32].operands[first_register + at / per_register]);
        const uint16_t half = word >> at % 2 * 16;
        return is_tf32 ? from_bits(word & ~0x1fff) : is_bfloat16 ? from_bits(half << 16) : (float)__builtin_bit_cast(_Float16, half);
    };
    float a[16 * 16], b[8 * 16];
    for (int number = 0; number < 128 * per_register; number++) a[(is_tf32 ? TF32_A : HALF_A)(number)] = element(number, 4);
    for (int number = 0; number < 64 * per_register; number++) b[(is_tf32 ? TF32_B : HALF_B)(number)] = element(number, 8);
    for (int number = 0; number < 128; number++) {
        const Operand *own = lanes[number % 32].operands + number / 32;
        const int m = TOTALS(number) % 16, n = TOTALS(number) / 16;
        float total = as<float>(own[10]);
        for (int k = 0; k < 8 * per_register; k++) total += a[m + 16 * k] * b[n + 8 * k];
        as<float>(own[0]) = total;
    }
}

// Operands: a register for each matrix, and the address.
void load_matrices(Fiber *lanes, const char *instruction) {
    const int matrices = strstr(instruction, ".x4") ? 4 : 2;
    const Layout &layout = strstr(instruction, ".trans") ? LOADED_TRANSPOSED : LOADED;
    for (int number = 0; number < 64 * matrices; number++) {
        const int half = number / 32, place = layout(number);
        const char *line = shared_line(as<uint32_t>(lanes[place / 8].operands[matrices]));
        memcpy((char *)&as<uint32_t>(lanes[number % 32].operands[half / 2]) + half % 2 * 2, line + place % 8 * 2, 2);
    }
}

// All lanes must come to it together. The first to go on then runs it for the warp.
void for_the_warp(void (*run)(Fiber *, const char *), const char *instruction, const Operand *operands) {
    if (launch->warp_width != 32) abandon("an instruction for 32 lanes");
    Fiber &self = fibers[threadIdx.x], *lanes = fibers + threadIdx.x / 32 * 32;
    self.operands = operands;
    self.partner = threadIdx.x % 32;
    // Its text stands for its place, since one function holds every use of an instruction.
    wait_for(AT_SHUFFLE, (void *)instruction);
    if (!self.operands) return;
    run(lanes, instruction);
    for (int lane = 0; lane < 32; lane++) lanes[lane].operands = nullptr;
}

// Until it is awaited, the line holds poison. That also spoils one which another warp is still reading.
void start_copy(const Operand *operands) {
    const uintptr_t from = as<uintptr_t>(operands[1]);
    if (as<int>(operands[2]) != 16 || from % 16) abandon("misaligned copy");
    check_access(from, 16);
    char *to = shared_line(as<uint32_t>(operands[0]));
    memset(to, 0xff, 16);
    fibers[threadIdx.x].copies.push_back({to, (const char *)from});
}

void run_instruction(const char *instruction, const Operand *operands, int count) {
    auto is = [&](const char *name, int operand_count) { return count == operand_count && !strcmp(instruction, name); };
    auto real = [&](int at) { return as<float>(operands[at]); };
    if (is("cvt.f32.f16", 2)) {
        as<float>(operands[0]) = as<_Float16>(operands[1]);
    } else if (is("cvt.rn.f16.f32", 2)) {
        as<uint16_t>(operands[0]) = to_float16(real(1));
    } else if (is("cvt.rna.tf32.f32", 2)) {
        const uint32_t bits = as<uint32_t>(operands[1]);
        as<uint32_t>(operands[0]) = real(1) != real(1) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fff;
    } else if (is("cvt.rn.f16x2.f32", 3)) {
        as<uint32_t>(operands[0]) = to_float16(real(1)) << 16 | to_float16(real(2));
    } else if (is("cvt.rn.bf16x2.f32", 3)) {
        as<uint32_t>(operands[0]) = to_bfloat16(real(1)) << 16 | to_bfloat16(real(2));
    } else if (is("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", 14) ||
               is("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", 14) ||
               is("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", 14)) {
        for_the_warp(multiply, instruction, operands);
    } else if (is("ldmatrix.sync.aligned.m8n8.x4.shared.b16", 5) || is("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", 5) ||
               is("ldmatrix.sync.aligned.m8n8.x2.shared.b16", 3) || is("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16", 3)) {
        for_the_warp(load_matrices, instruction, operands);
    } else if (is("cp.async.cg.shared.global", 3)) {
        start_copy(operands);
    } else if (is("cp.async.wait_all", 0)) {
        for (const Copy &copy : fibers[threadIdx.x].copies) memcpy(copy.to, copy.from, 16);
        fibers[threadIdx.x].copies.clear();
    } else {
        abandon("unknown PTX");
    }
}
