/* Stands in for the tile instructions, as Intel's manual describes them. It is included before each source file. */
#define _GNU_SOURCE
#include <cpuid.h>
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define __get_cpuid_count(leaf, part, a, b, c, d) (*(d) = ~0u)
#define syscall(...) 0

static __thread uint8_t tile_config[64], tile_data[8][16][64];

static inline int tile_rows(int tile) {
    if (tile_config[0] != 1 || !tile_config[48 + tile] || tile_config[16 + 2 * tile] != 64) abort();
    return tile_config[48 + tile];
}

static inline void move_tile(int tile, char *memory, size_t stride, int is_load) {
    for (int row = 0; row < tile_rows(tile); row++, memory += stride)
        is_load ? memcpy(tile_data[tile][row], memory, 64) : memcpy(memory, tile_data[tile][row], 64);
}

static inline void dot_signed_by_unsigned(int sums, int left, int right) {
    if (tile_rows(sums) != tile_rows(left) || tile_rows(right) != 16) abort();
    for (int row = 0; row < tile_rows(sums); row++)
        for (int column = 0; column < 16; column++) {
            int32_t sum;
            memcpy(&sum, tile_data[sums][row] + 4 * column, 4);
            for (int k = 0; k < 64; k++) sum += (int8_t)tile_data[left][row][k] * tile_data[right][k / 4][4 * column + k % 4];
            memcpy(tile_data[sums][row] + 4 * column, &sum, 4);
        }
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#define LOAD_TILE_CONFIG(config) (memcpy(tile_config, config, 64), memset(tile_data, 0, sizeof tile_data))
#define _tile_loadd(tile, from, stride) move_tile(tile, (char *)(from), stride, 1)
#define _tile_stored(tile, to, stride) move_tile(tile, (char *)(to), stride, 0)
#define _tile_zero(tile) memset(tile_data[tile], 0, 64 * tile_rows(tile))
#define _tile_dpbsud dot_signed_by_unsigned
