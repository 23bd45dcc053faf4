/* One block of QUADS on AMX tiles, 16 rows at a time. */
#pragma once

#include "amx.h"
#include "matmul_integer.h"

enum { LEAST_AMX_ROWS = 8 }; /* an estimate of where tiles overtake VNNI */

static void multiply_integer_amx(int dtype, Block *block, float *sums) {
    (void)dtype;
    enum { STRIDE = 4 * PANEL, LINE_CODES = LINE * PANEL };
    _Alignas(LINE) int32_t dots[AMX_ROWS][PANEL];
    if (block->is_first) configure_tiles(AMX_ROWS);
    for (int at = 0; at < block->lines * LINE_CODES; at += LINE) fetch_early(block->prefetch.next + at);
    for (int first = 0; first < block->rows; first += AMX_ROWS) {
        _tile_zero(0);
        _tile_zero(1);
        for (int line = 0; line < block->lines; line++) {
            _tile_loadd(4, block->x + (line * block->rows + first) * LINE, LINE); /* scratch has room past the rows */
            _tile_loadd(6, block->codes + line * LINE_CODES, STRIDE);
            _tile_loadd(7, block->codes + line * LINE_CODES + LINE, STRIDE);
            _tile_dpbsud(0, 4, 6);
            _tile_dpbsud(1, 4, 7);
        }
        _tile_stored(0, dots[0], STRIDE);
        _tile_stored(1, dots[0] + GROUP, STRIDE);
        __asm__ volatile("" ::"r"(dots) : "memory");
        for (int row = first; row < least(first + AMX_ROWS, block->rows); row++)
            UNROLL for (int column = 0; column < PANEL; column += LANES) {
                const RowBlock *own = block->row_blocks + row;
                const Ints dot = dot_start(block, block->has_zeros, own, column) + (Ints)load(dots[row - first] + column);
                add_dot(sums + row * PANEL + column, dot, load(block->scales + column) * own->scale);
            }
        BARRIER();
    }
}
