/* Turns blocks of floats into whole numbers and a scale, and reads the scales of quantized weights. */
#pragma once

#include "vector.h"

/* Exchanges the elements that are `apart` from each other. Compilers make one shuffle of it. */
INLINE Ints exchange(Ints x, const int apart) {
    Ints exchanged = x;
    UNROLL for (int i = 0; i < LANES; i++) exchanged[i] = x[i ^ apart];
    return exchanged;
}

INLINE Ints larger(Ints a, Ints b) { return (Ints)choose((Words)(a > b), (Floats)a, (Floats)b); }

/* Hadamard's transform, unnormalised: twice over, it multiplies by `count`. One large value becomes many middling
 * ones, so the others keep their digits when the block is quantized. Weights get it too, and it cancels out. */
INLINE void hadamard(float *x, int count) {
    for (int first = 0; first < count; first += LANES) {
        Floats own = load(x + first);
        UNROLL for (int apart = 1; apart < LANES; apart *= 2) {
            Words sign = {0};
            UNROLL for (int i = 0; i < LANES; i++) sign[i] = i & apart ? 0x80000000u : 0;
            own = (Floats)exchange((Ints)own, apart) + (Floats)((Words)own ^ sign);
        }
        store(x + first, own);
    }
    for (int apart = LANES; apart < count; apart *= 2)
        for (int first = 0; first < count; first += 2 * apart)
            for (float *low = x + first; low < x + first + apart; low += LANES) {
                const Floats a = load(low), b = load(low + apart);
                store(low, a + b);
                store(low + apart, a - b);
            }
}

/* The block's largest magnitude over `limit`: NaN if any is not finite, and 0 if it is too small to invert. */
INLINE float block_scale(const float *x, int count, int limit) {
    Ints best = {0};
    for (int k = 0; k < count; k += LANES) best = larger(best, (Ints)load(x + k) & 0x7fffffff);
    UNROLL for (int apart = 1; apart < LANES; apart *= 2) best = larger(best, exchange(best, apart));
    const float largest = ((Floats)best)[0];
    return !isfinite(largest) ? NAN : largest < 0x1p-100f ? 0 : largest / (float)limit;
}

/* To the nearest multiples of `scale`, which take `bytes` each. Returns their sum. */
INLINE int32_t round_block(const float *x, int count, float scale, const int bytes, char *out) {
    const float inverse = scale > 0 ? 1 / scale : 0, integer_maker = 0x1.8p23f;
    Ints sums = {0};
    for (int k = 0; k < count; k += LANES) {
        Ints whole = (Ints)((Words)(load(x + k) * inverse + integer_maker) - (Words)splat(integer_maker));
        whole &= scale > 0 ? -1 : 0;
        sums += whole;
        const Bytes narrow = __builtin_convertvector(whole, Bytes);
        const Shorts wide = __builtin_convertvector(whole, Shorts);
        memcpy(out + k * bytes, bytes == 1 ? (const void *)&narrow : &wide, LANES * bytes);
    }
    UNROLL for (int apart = 1; apart < LANES; apart *= 2) sums += exchange(sums, apart);
    return sums[0];
}

INLINE Floats load_stored(int dtype, const void *from, size_t index) {
    if (dtype == F32) return load((const float *)from + index);
    if (dtype == F16) return (Floats)FROM_HALVES((const uint16_t *)from + index);
    Shorts halves;
    memcpy(&halves, (const uint16_t *)from + index, sizeof halves);
    return (Floats)((Words)__builtin_convertvector(halves, Ints) << 16);
}

/* Where the scales and zero points of a panel's columns are, for the group that input k is in. */
INLINE size_t group_start(const Matrix *matrix, int panel, int k) {
    return ((size_t)panel * ceil_div(matrix->depth, matrix->group) + k / matrix->group) * PANEL;
}

INLINE void read_scales(const Matrix *matrix, size_t start, float scales[PANEL]) {
    fetch_early((const char *)matrix->scales + (start + 8 * PANEL) * element_bytes(matrix->scale_dtype));
    UNROLL for (int c = 0; c < PANEL; c += LANES)
        store(scales + c, load_stored(matrix->scale_dtype, matrix->scales, start + c));
}

/* Which of a row's values is the matrix's input k. */
INLINE int input_at(const Matrix *matrix, int k) { return matrix->order ? matrix->order[k] : k; }

/* Inputs [first, first + count) of a row, with zeros past the last. */
INLINE void read_inputs(const Matrix *matrix, const float *row, int first, int count, float *to) {
    if (!matrix->order && first + count <= matrix->depth && count % LANES == 0)
        for (int k = 0; k < count; k += LANES) store(to + k, load(row + first + k));
    else
        for (int k = 0; k < count; k++) to[k] = first + k < matrix->depth ? row[input_at(matrix, first + k)] : 0;
}
