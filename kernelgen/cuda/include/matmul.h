// Matrix products through shared memory, for contractions and attention. It follows the prelude.
// Its tiles are float32 on the ordinary cores, and mma.h has those for Tensor Cores.
#ifndef FUSEMINE_PRODUCTS
#define FUSEMINE_PRODUCTS

#define FM_UNROLLED(name, count) _Pragma("unroll") for (int name = 0; name < count; name++)

constexpr int TILE_THREADS = 256;

template <int N> struct alignas(4 * N) Floats {
    float at[N];
};

// In shared memory an operand is a row of SIDE floats for each step in depth. The spare floats keep rows
// aligned for 128-bit reads, and spread a column over the banks.
template <int SIDE> constexpr int PITCH = SIDE + 4;

// A thread's share of SIDE x DEPTH elements of an operand, on their way to shared memory. It holds STEPS
// vectors, which lie along the depth or the side, as global memory has them.
template <int SIDE, int DEPTH, int WIDTH, bool ALONG_DEPTH, class T = float, int THREADS = TILE_THREADS>
struct Panel {
    static constexpr int VECTORS = SIDE * DEPTH / WIDTH, LINE = (ALONG_DEPTH ? DEPTH : SIDE) / WIDTH;
    static constexpr int STEPS = (VECTORS + THREADS - 1) / THREADS;
    T at[STEPS][WIDTH] = {};

    static FM_INLINE unsigned vector(int step) { return step * THREADS + threadIdx.x % THREADS; }
    static FM_INLINE bool has(int step) { return VECTORS % THREADS == 0 || vector(step) < VECTORS; }
    static FM_INLINE int side(int step) { return ALONG_DEPTH ? vector(step) / LINE : vector(step) % LINE * WIDTH; }
    static FM_INLINE int depth(int step) { return ALONG_DEPTH ? vector(step) % LINE * WIDTH : vector(step) / LINE; }

    FM_INLINE void commit(float *shared) const {
        FM_UNROLLED(step, STEPS) {
            if (!has(step)) continue;
            float *to = shared + depth(step) * PITCH<SIDE> + side(step);
            Floats<WIDTH> whole;
            FM_UNROLLED(e, WIDTH) (ALONG_DEPTH ? to[e * PITCH<SIDE>] : whole.at[e]) = at[step][e];
            if (!ALONG_DEPTH) *(Floats<WIDTH> *)to = whole;
        }
    }
};

// A thread's OWN of the SIDE places along one side of a tile. They lie in runs of up to four, so that
// neighbouring threads read neighbouring vectors.
template <int SIDE, int OWN> struct Share {
    static constexpr int RUN = OWN < 4 ? OWN : 4, THREADS = SIDE / OWN;
    static FM_INLINE int place(int lane, int at) { return (at / RUN * THREADS + lane) * RUN + at % RUN; }
    static FM_INLINE void read(float (&to)[OWN], const float *row, int lane) {
        FM_UNROLLED(run, OWN / RUN) {
            const Floats<RUN> whole = *(const Floats<RUN> *)(row + place(lane, run * RUN));
            FM_UNROLLED(e, RUN) to[run * RUN + e] = whole.at[e];
        }
    }
};

// A thread's ROWS x COLUMNS totals of a block's M x N. If that leaves threads over, the block works in
// slices, which share out the depth.
template <int M, int N, int ROWS, int COLUMNS> struct Tile {
    typedef Share<M, ROWS> Down;
    typedef Share<N, COLUMNS> Across;
    static constexpr int SLICE_THREADS = Down::THREADS * Across::THREADS, SLICES = TILE_THREADS / SLICE_THREADS;
    float at[ROWS][COLUMNS] = {};

    static FM_INLINE int slice() { return SLICES > 1 ? threadIdx.x / SLICE_THREADS : 0; }
    static FM_INLINE int down() { return threadIdx.x % SLICE_THREADS / Across::THREADS; }
    static FM_INLINE int across() { return threadIdx.x % Across::THREADS; }
    static FM_INLINE int row(int i) { return Down::place(down(), i); }
    static FM_INLINE int column(int j) { return Across::place(across(), j); }

    template <int DEPTH> FM_INLINE void multiply(const float *left, const float *right) {
        FM_UNROLLED(step, DEPTH / SLICES) {
            const int depth = step * SLICES + slice();
            float a[ROWS], b[COLUMNS];
            Down::read(a, left + depth * PITCH<M>, down());
            Across::read(b, right + depth * PITCH<N>, across());
            FM_UNROLLED(i, ROWS) FM_UNROLLED(j, COLUMNS) at[i][j] = fmaf(a[i], b[j], at[i][j]);
        }
    }

    // Leaves the totals with slice 0. It takes ROWS x COLUMNS floats of `shared` for half of the threads.
    FM_INLINE void merge_slices(float *shared) {
        constexpr int HALF = TILE_THREADS / 2;
        _Pragma("unroll 1") for (unsigned kept = HALF; kept >= SLICE_THREADS; kept /= 2) {
            float *own = shared + threadIdx.x % kept;
            if (threadIdx.x >= kept && threadIdx.x < 2 * kept)
                FM_UNROLLED(i, ROWS) FM_UNROLLED(j, COLUMNS) own[(i * COLUMNS + j) * HALF] = at[i][j];
            __syncthreads();
            if (threadIdx.x < kept)
                FM_UNROLLED(i, ROWS) FM_UNROLLED(j, COLUMNS) at[i][j] += own[(i * COLUMNS + j) * HALF];
            __syncthreads();
        }
    }

    // As the left operand of another product, whose depth is this one's columns.
    FM_INLINE void commit(float *shared) const {
        FM_UNROLLED(j, COLUMNS) FM_UNROLLED(run, ROWS / Down::RUN) {
            Floats<Down::RUN> whole;
            FM_UNROLLED(e, Down::RUN) whole.at[e] = at[run * Down::RUN + e][j];
            *(Floats<Down::RUN> *)(shared + column(j) * PITCH<M> + row(run * Down::RUN)) = whole;
        }
    }
};

// The peak and the sum of a thread's ROWS rows of scores, which it shares with LANES neighbouring threads.
// A void row (all -inf, or with a NaN or +inf) ends with a sum of 0 or NaN, and so divides to NaN.
// If GUARDED, its weights count as 0 instead.
template <int ROWS, int LANES, bool GUARDED> struct RunningSoftmax {
    float peak[ROWS], sum[ROWS] = {}, shrink[ROWS];

    // A finite start, so that a masked -inf weighs 0.
    FM_INLINE RunningSoftmax() { FM_UNROLLED(i, ROWS) peak[i] = -3.40282347e38f; }
    static FM_INLINE float counted(float weight) { return GUARDED && weight != weight ? 0.0f : weight; }

    // Turns scores into weights, relative to the new peak.
    template <int COLUMNS> FM_INLINE void take(float (&scores)[ROWS][COLUMNS]) {
        FM_UNROLLED(i, ROWS) {
            RowPeak top;
            top.take(peak[i]);
            FM_UNROLLED(j, COLUMNS) top.take(scores[i][j]);
            fm_merge_team<LANES, 1>(top);
            shrink[i] = expf(peak[i] - top.total());
            peak[i] = top.total();
            sum[i] *= shrink[i];
            FM_UNROLLED(j, COLUMNS) {
                const float weight = expf(scores[i][j] - peak[i]);
                sum[i] += weight;
                scores[i][j] = counted(weight);
            }
        }
    }

    // Makes what was summed under the last peak relative to the new one.
    template <int COLUMNS> FM_INLINE void rescale(float (&totals)[ROWS][COLUMNS]) const {
        FM_UNROLLED(i, ROWS) FM_UNROLLED(j, COLUMNS) totals[i][j] *= counted(shrink[i]);
    }

    FM_INLINE void finish() {
        FM_UNROLLED(i, ROWS) {
            RowSum whole;
            whole.take(sum[i]);
            fm_merge_team<LANES, 1>(whole);
            sum[i] = whole.total();
        }
    }

    // These two come after `finish`.

    template <int COLUMNS> FM_INLINE void normalise(float (&totals)[ROWS][COLUMNS]) const {
        FM_UNROLLED(i, ROWS) {
            const float share = GUARDED && !(sum[i] > 0) ? 0.0f : 1.0f / sum[i];
            FM_UNROLLED(j, COLUMNS) totals[i][j] *= share;
        }
    }

    template <int COLUMNS> FM_INLINE void to_probabilities(float (&scores)[ROWS][COLUMNS]) const {
        FM_UNROLLED(i, ROWS) FM_UNROLLED(j, COLUMNS) scores[i][j] = expf(scores[i][j] - peak[i]);
        normalise(scores);
    }
};

#endif
