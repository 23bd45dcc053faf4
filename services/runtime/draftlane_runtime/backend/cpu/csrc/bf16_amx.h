/* One block of bf16 arithmetic on AMX tiles, 32 rows at a time. */
#pragma once

#include "amx.h"
#include "weight_compression.h"

INLINE void zero_sums(void) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

/* With `pair`, it also takes the tile of rows that is `apart` bytes further on. */
INLINE void multiply_tiles(const bool pair, int height, const char *x, size_t apart,
                           const uint16_t *block, int kblocks, float *sums, bool load, bool store, Chore *chore) {
    enum { STRIDE = PANEL * sizeof(float) };
    float *lower = sums + height * PANEL;
    if (load) {
        _tile_loadd(0, sums, STRIDE);
        _tile_loadd(1, sums + GROUP, STRIDE);
        if (pair) _tile_loadd(2, lower, STRIDE);
        if (pair) _tile_loadd(3, lower + GROUP, STRIDE);
    }
    for (int kblock = 0; kblock < kblocks; kblock++, x += height * LINE, block += KBLOCK_WEIGHTS) {
        _tile_stream_loadd(4, x, LINE);
        _tile_loadd(6, block, LINE);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, block + KBLOCK_WEIGHTS / 2, LINE);
        _tile_dpbf16ps(1, 4, 7);
        if (pair) {
            _tile_stream_loadd(5, x + apart, LINE);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        do_chore(chore, chore->pace);
    }
    if (store) {
        _tile_stored(0, sums, STRIDE);
        _tile_stored(1, sums + GROUP, STRIDE);
        if (pair) _tile_stored(2, lower, STRIDE);
        if (pair) _tile_stored(3, lower + GROUP, STRIDE);
    }
}
