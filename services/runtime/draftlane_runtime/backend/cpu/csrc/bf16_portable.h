/* bf16 arithmetic on ordinary vectors, to the bit as AMX does it. For each output, a k-block's even inputs are one chain
 * of FMAs and its odd inputs another; the two are added, and then the k-blocks in order. */
#pragma once

#include "vector.h"

/* To nearest even, and to zero below LEAST_FACTOR. */
INLINE Floats round_to_bf16(Floats x) {
    const Words bits = (Words)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u;
    const Floats kept = choose((Words)(x != x), x, (Floats)rounded);
    return choose((Words)((Floats)(bits & 0x7fffffffu) < LEAST_FACTOR), splat(0), kept);
}

/* `x` is [k][row], and rounded already. */
INLINE void multiply_kblocks(const int rows, const char *kblock, const float *x, int depth, float *sums,
                           Prefetch *prefetch) {
    const char *ahead = prefetch->next;
    for (int first_k = 0; first_k < depth; first_k += KBLOCK_DEPTH, kblock += KBLOCK_BYTES, x += KBLOCK_DEPTH * rows)
        for (int strip = 0; strip < GROUP_VECTORS; strip++) {
            Floats chains[2][TILE_ROWS][2];
            UNROLL for (int odd = 0; odd < 2; odd++) {
                Floats total[TILE_ROWS][2];
                UNROLL for (int row = 0; row < rows; row++) total[row][0] = total[row][1] = splat(0);
                _Pragma("GCC unroll 2") for (int line = 0; line < KBLOCK_DEPTH / 2; line++, ahead += prefetch->step) {
                    fetch_early(ahead);
                    Floats weights[2];
                    UNROLL for (int half = 0; half < 2; half++) {
                        Words pairs = (Words)load(kblock + 2 * kblock_slot(2 * line, half * GROUP + strip * LANES));
                        weights[half] = (Floats)(odd ? pairs & 0xffff0000u : pairs << 16);
                    }
                    UNROLL for (int row = 0; row < rows; row++) {
                        Floats input = splat(x[(2 * line + odd) * rows + row]);
                        UNROLL for (int half = 0; half < 2; half++)
                            total[row][half] = FMA(input, weights[half], total[row][half]);
                    }
                }
                UNROLL for (int row = 0; row < rows; row++)
                    UNROLL for (int half = 0; half < 2; half++) chains[odd][row][half] = total[row][half];
            }
            UNROLL for (int row = 0; row < rows; row++)
                UNROLL for (int half = 0; half < 2; half++) {
                    float *sum = sums + row * PANEL + half * GROUP + strip * LANES;
                    store(sum, load(sum) + (chains[0][row][half] + chains[1][row][half]));
                }
        }
    prefetch->next = ahead;
}

/* Reads inputs [first_k, end_k) of one column from k-blocks that start at `first_k`. */
INLINE void embed_from_kblocks(const Embed *op, int row, const uint16_t *kblocks, int first_k, int end_k) {
    const int token = op->tokens[row];
    const float scale = op->table.scales ? op->table.scales[token] : 1;
    float *out = op->out + (size_t)row * op->out_stride;
    for (int k = first_k; k < end_k; k++) {
        const int place = op->table.dotted ? dot_order(k) : k;
        const uint32_t bits = (uint32_t)kblocks[kblock_slot(place - first_k, token % PANEL)] << 16;
        float value;
        memcpy(&value, &bits, sizeof value);
        out[k] = op->add ? out[k] + value * scale : value * scale;
    }
}
