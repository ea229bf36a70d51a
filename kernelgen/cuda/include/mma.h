// Matrix products on the Tensor Cores of sm_80 and later. It follows matmul.h.
// T is float16, bfloat16, or float for TF32. Totals are always float32.
//
// An instruction adds 16 x MMA_DEPTH times MMA_DEPTH x 8 to a warp's totals. The PTX manual spreads each
// matrix over the warp by quads: four neighbouring lanes share a row of the left operand and of the totals,
// and a column of the right operand.
#ifndef FUSEMINE_MMA
#define FUSEMINE_MMA

template <class T> constexpr int MMA_DEPTH = 32 / sizeof(T);

FM_INLINE int fm_lane() { return threadIdx.x % 32; }
FM_INLINE int fm_quad() { return fm_lane() / 4; }
FM_INLINE int fm_in_quad() { return threadIdx.x % 4; }

// The instructions. A first parameter of type T only chooses the overload.

#define FM_MMA(T, instruction)                                                                            \
    FM_INLINE void fm_mma(T, float *upper, float *lower, const unsigned (&a)[4], const unsigned (&b)[2]) { \
        asm volatile(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
                     : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                     \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                 \
    }
FM_MMA(float16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
FM_MMA(bfloat16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
FM_MMA(float, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")

// The instruction would only cut the low bits off.
FM_INLINE unsigned fm_tf32(float value) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

FM_INLINE unsigned fm_pair(float16, float low, float high) {
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

FM_INLINE unsigned fm_pair(bfloat16, float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// Loads matrices of 8 x 8 halves. Lane 8 * matrix + line gives the address of that line.
template <bool TRANSPOSED> FM_INLINE void fm_load_matrices(unsigned (&to)[4], const void *line) {
    const unsigned address = __cvta_generic_to_shared(line);
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

template <bool TRANSPOSED> FM_INLINE void fm_load_matrices(unsigned (&to)[2], const void *line) {
    const unsigned address = __cvta_generic_to_shared(line);
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1]) : "r"(address) : "memory");
}

// Starts to copy 16 bytes to shared memory, past the registers. They arrive by `fm_await_copies`.
FM_INLINE void fm_start_copy(void *shared, const void *global) {
    const unsigned address = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(address), "l"(global) : "memory");
}

FM_INLINE void fm_await_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// SIDE x DEPTH elements of an operand in shared memory, whose lines run as they do in global memory.
// The spare elements of a line keep it aligned to 16 bytes, and put a warp's reads in different banks.
template <class T, int SIDE, int DEPTH, bool ALONG_DEPTH> struct Staged {
    static constexpr int LINE = ALONG_DEPTH ? DEPTH + 16 / sizeof(T) : SIDE + 8;
    static constexpr bool IN_PAIRS = false;
    void *start;

    FM_INLINE T *at(int side, int depth) const {
        return (T *)start + (ALONG_DEPTH ? side * LINE + depth : depth * LINE + side);
    }
    FM_INLINE Staged from(int depth) const { return {at(0, depth)}; }

    template <int PART, int WIDTH, int THREADS>
    FM_INLINE void commit(const Panel<SIDE, PART, WIDTH, ALONG_DEPTH, T, THREADS> &panel) const {
        FM_UNROLLED(step, panel.STEPS) {
            Vector<T, WIDTH> whole;
            FM_UNROLLED(e, WIDTH) whole.at[e] = panel.at[step][e];
            if (panel.has(step)) fm_store(at(panel.side(step), panel.depth(step)), whole);
        }
    }

    // A lane's part of a left operand of 16 rows.
    FM_INLINE void rows(unsigned (&a)[4], int side, int depth) const {
        if constexpr (sizeof(T) == 2) {
            const int line = fm_lane() % 8;
            side += fm_lane() / 8 % 2 * 8, depth += fm_lane() / 16 * 8;
            fm_load_matrices<!ALONG_DEPTH>(a, ALONG_DEPTH ? at(side + line, depth) : at(side, depth + line));
        } else {
            FM_UNROLLED(r, 4) a[r] = fm_tf32(*at(side + fm_quad() + r % 2 * 8, depth + fm_in_quad() + r / 2 * 4));
        }
    }

    // A lane's part of a right operand of 8 columns. With PAIRS, TF32 takes its depth as `MmaTile::rows` does.
    template <bool PAIRS> FM_INLINE void columns(unsigned (&b)[2], int side, int depth) const {
        if constexpr (sizeof(T) == 2) {
            const int line = fm_lane() % 8;
            depth += fm_lane() / 8 % 2 * 8;
            fm_load_matrices<!ALONG_DEPTH>(b, ALONG_DEPTH ? at(side + line, depth) : at(side, depth + line));
        } else {
            FM_UNROLLED(r, 2)
                b[r] = fm_tf32(*at(side + fm_quad(), depth + (PAIRS ? 2 * fm_in_quad() + r : fm_in_quad() + 4 * r)));
        }
    }
};

// A thread's totals of a block's M x N, whose warps lie in DOWN rows of ACROSS. Its rows are 8 apart, and
// its columns are pairs that are 8 apart.
template <class T, int M, int N, int DOWN, int ACROSS> struct MmaTile {
    static constexpr int ROWS = M / DOWN / 8, COLUMNS = N / ACROSS / 4;
    static constexpr bool IN_PAIRS = true;
    float at[ROWS][COLUMNS] = {};

    static FM_INLINE int first_row() { return threadIdx.x / 32 / ACROSS * (M / DOWN); }
    static FM_INLINE int first_column() { return threadIdx.x / 32 % ACROSS * (N / ACROSS); }
    static FM_INLINE int row(int i) { return first_row() + 8 * i + fm_quad(); }
    static FM_INLINE int column(int j) { return first_column() + j / 2 * 8 + 2 * fm_in_quad() + j % 2; }

    template <int DEPTH, class Left, class Right> FM_INLINE void multiply(const Left &left, const Right &right) {
        FM_UNROLLED(step, DEPTH / MMA_DEPTH<T>) {
            unsigned a[ROWS / 2][4], b[2];
            FM_UNROLLED(i, ROWS / 2) left.rows(a[i], first_row() + 16 * i, step * MMA_DEPTH<T>);
            FM_UNROLLED(j, COLUMNS / 2) {
                right.template columns<Left::IN_PAIRS>(b, first_column() + 8 * j, step * MMA_DEPTH<T>);
                FM_UNROLLED(i, ROWS / 2) fm_mma(T(), &at[2 * i][2 * j], &at[2 * i + 1][2 * j], a[i], b);
            }
        }
    }

    // As the left operand of another product, whose depth is this one's columns. They never leave their
    // registers: halves are wanted in the lanes that have them, and TF32 takes the depth in another order.
    FM_INLINE void rows(unsigned (&a)[4], int, int depth) const {
        static_assert(ROWS == 2 && ACROSS == 1, "a warp must hold 16 whole rows");
        FM_UNROLLED(r, 4) {
            const float *own = &at[r % 2][depth / 4];
            if constexpr (sizeof(T) == 2)
                a[r] = fm_pair(T(), own[r / 2 * 2], own[r / 2 * 2 + 1]);
            else
                a[r] = fm_tf32(own[r / 2]);
        }
    }
};

#endif
