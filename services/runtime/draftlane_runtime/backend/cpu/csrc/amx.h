/* What the kernels on AMX tiles share. */
#pragma once

#include "vector.h"

enum { AMX_ROWS = 16 };

/* The compiler is not told what memory a tile instruction touches. */
#define BARRIER() __asm__ volatile("" ::: "memory")

#ifndef LOAD_TILE_CONFIG /* GCC's own intrinsic says that it reads only 8 bytes */
#define LOAD_TILE_CONFIG(config) __asm__ volatile("ldtilecfg %0" ::"m"(config) : "memory")
#endif

/* Tiles 0 to 3 are sums, 4 and 5 are rows, and 6 and 7 are the halves of a panel. */
INLINE void configure_tiles(int height) {
    _Alignas(LINE) uint8_t config[LINE] = {1};
    for (int tile = 0; tile < 8; tile++) {
        config[16 + 2 * tile] = LINE;
        config[48 + tile] = tile < 6 ? height : AMX_ROWS;
    }
    LOAD_TILE_CONFIG(config);
}
