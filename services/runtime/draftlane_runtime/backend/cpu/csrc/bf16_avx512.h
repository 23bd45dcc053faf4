/* One block of bf16 arithmetic on AVX-512's dot products. Each is two FMAs in a row, the upper half of a word first.
 * So both factors are stored in dot_order, which makes one word two links of one chain. */
#pragma once

#include "weight_compression.h"

enum { DOT_ROWS = 6 }; /* 24 of the 32 registers hold chains */

INLINE void dot_tile(const int rows, int height, const char *x, const uint16_t *block, int kblocks,
                     float *sums, Chore *chore) {
    for (int kblock = 0; kblock < kblocks; kblock++, x += height * LINE, block += KBLOCK_WEIGHTS) {
        __m512 chains[2][DOT_ROWS][2];
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int v = 0; v < 4; v++) chains[v / 2][row][v % 2] = splat(0);
        UNROLL for (int line = 0; line < KBLOCK_DEPTH / 2; line++) {
            __m512bh weights[2];
            UNROLL for (int half = 0; half < 2; half++)
                weights[half] = (__m512bh)_mm512_load_si512(block + kblock_slot(2 * line, half * GROUP));
            UNROLL for (int row = 0; row < rows; row++) {
                const __m512bh inputs = (__m512bh)_mm512_broadcastd_epi32(_mm_loadu_si32(x + row * LINE + 4 * line));
                __m512 *chain = chains[line % 2][row];
                UNROLL for (int half = 0; half < 2; half++)
                    chain[half] = _mm512_dpbf16_ps(chain[half], weights[half], inputs);
            }
            if (line % 2 && line / 2 < chore->pace) do_chore(chore, 1);
        }
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int half = 0; half < 2; half++) {
                float *sum = sums + row * PANEL + half * GROUP;
                store(sum, load(sum) + (chains[0][row][half] + chains[1][row][half]));
            }
    }
}

#define DOT_CASE(ROWS)                                                                                                 \
    case ROWS: dot_tile(ROWS, height, x, block, kblocks, sums, chore); break;

INLINE void dot_any_tile(int rows, int height, const char *x, const uint16_t *block, int kblocks,
                         float *sums, Chore *chore) {
    switch (rows) { DOT_CASE(1) DOT_CASE(2) DOT_CASE(3) DOT_CASE(4) DOT_CASE(5) DOT_CASE(6) }
}
