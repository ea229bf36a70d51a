// Winograd's F(2x2, 3x3): a square of 2 x 2 outputs takes 16 products in place of 36.
//
// Along one axis, with pixels d0..d3 and weights g0..g2:
//     m0 = (d0 - d2) g0     m1 = (d1 + d2) (g0 + g1 + g2) / 2     m2 = (d2 - d1) (g0 - g1 + g2) / 2
//     m3 = (d1 - d3) g2     y0 = m0 + m1 + m2                     y1 = m1 - m2 - m3
// A pixel thus meets every tap, and the wrong products cancel only up to their rounding. The direct sum is
// taken wherever that could show: if pixels differ widely in size, if a tap is zero or lost beside its
// neighbours, and if a sum is not finite.

// How many times the least pixel of a block its largest may be. Rounding then stays under 3e-5 of a result.
#define FM_PIXEL_RANGE 256

// A block of output pixels, and its scratch.
typedef struct {
    int64_t images, height, width, channels;
    float *pixels;   // [4][squares][4][channels]
    float *weights;  // [4][channels][a panel's width]
    int is_direct;
} fm_squares;

FM_INLINE int64_t fm_square_count(const fm_squares *s) {
    return s->images * ((s->height + 1) / 2) * ((s->width + 1) / 2);
}

FM_INLINE void fm_mix_pixels(fm_float *d, int step) {
    const fm_float d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
    d[0] = d0 - d2, d[step] = d1 + d2, d[2 * step] = d2 - d1, d[3 * step] = d1 - d3;
}

// A pixel's size is that of its largest channel. Those of size 0, as in the padding, do not count.
FM_INLINE int fm_has_outliers(const fm_squares *s, const float *const *windows, int64_t y_stride, int64_t x_stride) {
    float least = __builtin_inff(), largest = 0;
    for (int64_t image = 0; image < s->images; image++)
        for (int64_t y = 0; y < s->height + 2; y++)
            for (int64_t x = 0; x < s->width + 2; x++) {
                const float *const pixel = windows[image * s->height * s->width] + y * y_stride + x * x_stride;
                fm_float sizes = fm_all(0.0f);
                for (int64_t c = 0; c < s->channels; c += FM_LANES)
                    sizes = fm_peak(fm_abs(fm_load_f32(pixel + c)), sizes);
                FM_FOLD_LANES(sizes, fm_peak);
                const float size = sizes[0];
                largest = size > largest ? size : largest;
                least = size > 0 && size < least ? size : least;
            }
    return largest > FM_PIXEL_RANGE * least;
}

// Whether one of nine taps, of `size` floats each, is under a unit in the last place of another.
FM_INLINE int fm_loses_a_tap(const float *taps, int64_t size) {
    fm_bool lost = {0};
    for (int64_t at = 0; at < size; at += FM_LANES) {
        fm_float least = fm_abs(fm_load_f32(taps + at)), largest = least;
        FM_EACH(tap, 8) {
            const fm_float other = fm_abs(fm_load_f32(taps + (tap + 1) * size + at));
            least = fm_trough(other, least), largest = fm_peak(other, largest);
        }
        lost |= (fm_int)largest - (fm_int)least > 23 << 23;
    }
    return fm_any(lost);
}

// `windows` has the first pixel of each output's window. Pixels hold their channels side by side.
static __attribute__((noinline, unused)) void fm_square_pixels(
    fm_squares *s, const float *const *windows, int64_t y_stride, int64_t x_stride
) {
    if (s->is_direct || (s->is_direct = fm_has_outliers(s, windows, y_stride, x_stride))) return;
    const int64_t channels = s->channels, plane = fm_square_count(s) * 4 * channels;
    float *to = s->pixels;
    for (int64_t image = 0; image < s->images; image++)
        for (int64_t y = 0; y < s->height; y += 2)
            for (int64_t x = 0; x < s->width; x += 2, to += 4 * channels) {
                const float *const corner = windows[(image * s->height + y) * s->width + x];
                // At an odd edge there is no fourth pixel, and no output that needs it.
                const int last_y = y + 1 < s->height ? 3 : 2, last_x = x + 1 < s->width ? 3 : 2;
                for (int64_t c = 0; c < channels; c += FM_LANES) {
                    fm_float d[16];
                    FM_EACH(i, 4) {
                        const float *const line = corner + (i < 3 ? i : last_y) * y_stride + c;
                        FM_EACH(j, 4) d[4 * i + j] = fm_load_f32(line + (j < 3 ? j : last_x) * x_stride);
                        fm_mix_pixels(d + 4 * i, 1);
                    }
                    FM_EACH(j, 4) {
                        fm_mix_pixels(d + j, 4);
                        FM_EACH(i, 4) fm_store_f32(to + i * plane + j * channels + c, d[4 * i + j]);
                    }
                }
            }
}

// Row `i` of the 4 x 4 mixed weights, from nine taps of `size` floats each.
FM_INLINE void fm_square_weights(float *to, const float *taps, int64_t size, int i) {
    const fm_float middle = fm_all(i == 1 ? 0.5f : -0.5f);
    for (int64_t at = 0; at < size; at += FM_LANES) {
        fm_float g[3];
        FM_EACH(j, 3) {
            const float *const top = taps + j * size + at;
            if (i == 0 || i == 3) g[j] = fm_load_f32(top + 2 * i * size);
            else g[j] = fm_fma(fm_load_f32(top + 3 * size), middle,
                               0.5f * (fm_load_f32(top) + fm_load_f32(top + 6 * size)));
        }
        const fm_float ends = 0.5f * (g[0] + g[2]), half = 0.5f * g[1];
        const fm_float mixed[4] = {g[0], ends + half, ends - half, g[2]};
        FM_EACH(j, 4) fm_store_f32(to + j * size + at, mixed[j]);
    }
}

// Adds what row `i` of a square's products gives to the output pixel `y`, `x` of that square.
FM_INLINE void fm_square_share(float *to, fm_float share, int i, int y) {
    if (i == y) fm_store_f32(to, share);
    else fm_store_f32(to, y == 1 ? fm_load_f32(to) - share : fm_load_f32(to) + share);
}

// `panel` has the offsets of one tap's channels.
FM_INLINE void fm_square_sums(
    fm_tile *const *tiles, int most, int width, fm_panel *panel, const fm_squares *s, float *sums
) {
    const float *const taps = panel->right;
    const int64_t count = fm_square_count(s), channels = s->channels, size = channels * width;
    const int64_t rows = s->height, columns = s->width;
    FM_SCRATCH(products, 4 * FM_MOST_ROWS * FM_MOST_VECTORS * FM_LANES);
    for (int i = 0; i < 4; i++) {
        fm_square_weights(s->weights, taps, size, i);
        int64_t image = 0, y = 0, x = 0;
        for (int64_t square = 0, height; square < count; square += height) {
            height = fm_share(count - square, most);
            for (int j = 0; j < 4; j++) {
                const float *starts[FM_MOST_ROWS];
                for (int r = 0; r < height; r++)
                    starts[r] = s->pixels + ((i * count + square + r) * 4 + j) * channels;
                panel->right = s->weights + j * size;
                tiles[height](panel, starts, products + j * most * width);
            }
            for (int r = 0; r < height; r++) {
                float *const corner = sums + ((image * rows + y) * columns + x) * width;
                const int has_row[2] = {i < 3, i > 0 && y + 1 < rows}, has_right = x + 1 < columns;
                FM_EACH(v, width / FM_LANES) {
                    fm_float m[4];
                    FM_EACH(j, 4) m[j] = fm_load_f32(products + (j * most + r) * width + v * FM_LANES);
                    FM_EACH(down, 2) if (has_row[down]) {
                        float *const to = corner + down * columns * width + v * FM_LANES;
                        fm_square_share(to, m[0] + m[1] + m[2], i, down);
                        if (has_right) fm_square_share(to + width, m[1] - m[2] - m[3], i, down);
                    }
                }
                if ((x += 2) < columns) continue;
                x = 0;
                if ((y += 2) >= rows) y = 0, image++;
            }
        }
    }
}

FM_INLINE int fm_all_finite(const float *sums, int64_t rows, int width, int64_t columns) {
    fm_bool others = {0};
    for (int64_t row = 0; row < rows; row++)
        FM_EACH(v, width / FM_LANES)
            if (v * FM_LANES < columns)
                others |= ~(fm_abs(fm_load_f32(sums + row * width + v * FM_LANES)) < __builtin_inff());
    for (int lane = 0; lane < FM_LANES; lane++)
        if (others[lane]) return 0;
    return 1;
}

// Does what `fm_multiply` does for the whole block, given the panel's `columns`.
FM_INLINE void fm_multiply_squares(
    fm_tile *const *tiles, int most, int width, const fm_panel *panel,
    const float *const *windows, const fm_squares *s, int64_t columns, float *sums
) {
    const int64_t rows = s->images * s->height * s->width;
    fm_panel tap = *panel, whole = *panel;
    tap.offsets_end = tap.offsets + (panel->offsets_end - panel->offsets) / 9;
    if (!s->is_direct && !fm_loses_a_tap(panel->right, s->channels * width)) {
        fm_square_sums(tiles, most, width, &tap, s, sums);
        if (fm_all_finite(sums, rows, width, columns)) return;
    }
    fm_multiply(tiles, most, width, &whole, windows, rows, sums);
}
