/* out = x @ weight in bf16 arithmetic, which bf16_portable.h spells out, on a processor's own instructions for it.
 *
 * A thread widens one block of a panel into L1 while every tile of rows passes over the block before it. So memory
 * traffic, widening and arithmetic all overlap. */
#pragma once

#include "bf16_amx.h"
#include "bf16_avx512.h"

enum {
    SHORT_BLOCK = 4, /* in k-blocks */
    LONG_BLOCK = 8, /* for many rows, whose sums leave AMX's tiles, or L1, after each block */
    L2_SHARE = 1 << 20, /* rows that take more than this are not read again for each panel */
};

/* x is packed as [tile][kblock][height][KBLOCK_DEPTH]. Tiles are only as high as they need be, since they share L1. */
typedef struct {
    const Run *run;
    int kblocks, tiles, height, group_panels; /* a thread takes a group of panels through each block together */
} Tiling;

INLINE size_t tile_bytes(const Tiling *tiling) { return (size_t)tiling->height * LINE; }

static void pack_row(const void *job, int row, int thread) {
    (void)thread;
    const Tiling *tiling = job;
    const Matmul *op = tiling->run->op;
    const float *from = op->x + (size_t)row * op->x_stride;
    char *to = tiling->run->shared + row / tiling->height * tiling->kblocks * tile_bytes(tiling);
    int left = row < tiling->run->rows ? op->weight.depth : 0;
    for (int kblock = 0; kblock < tiling->kblocks; kblock++, to += tile_bytes(tiling)) {
        __m512 x[2];
        UNROLL for (int half = 0; half < 2; half++, from += LANES, left -= LANES) {
            x[half] = _mm512_maskz_loadu_ps(left >= LANES ? 0xffff : left > 0 ? (1 << left) - 1 : 0, from);
            const __mmask16 kept = _mm512_cmp_ps_mask(_mm512_abs_ps(x[half]), splat(LEAST_FACTOR), _CMP_NLT_UQ);
            x[half] = _mm512_maskz_mov_ps(kept, x[half]);
            if (op->weight.dotted) x[half] = _mm512_permute_ps(x[half], _MM_SHUFFLE(1, 3, 0, 2));
        }
        _mm512_store_si512(to + row % tiling->height * LINE, (__m512i)_mm512_cvtne2ps_pbh(x[1], x[0]));
    }
}

/* Passes every tile of rows over k-blocks [first, first + k-blocks) of a panel. */
INLINE void multiply_block(const bool amx, const Tiling *tiling, const uint16_t *block, int first,
                           int kblocks, float *sums, Chore *chore) {
    const int height = tiling->height;
    const size_t apart = tiling->kblocks * tile_bytes(tiling);
    const char *x = tiling->run->shared + first * tile_bytes(tiling);
    if (!amx) {
        if (!first) memset(sums, 0, (size_t)tiling->run->rows * PANEL * sizeof *sums);
        for (int left = tiling->run->rows; left > 0; left -= height, x += apart, sums += height * PANEL)
            dot_any_tile(least(left, height), height, x, block, kblocks, sums, chore);
        return;
    }
    const bool resident = tiling->tiles <= 2 && tiling->group_panels == 1; /* the sums never leave their tiles */
    const bool load = first && !resident, store = first + kblocks == tiling->kblocks || !resident;
    for (int left = tiling->tiles; left > 0; left -= 2, x += 2 * apart, sums += 2 * height * PANEL) {
        if (!first) zero_sums();
        if (left > 1) multiply_tiles(true, height, x, apart, block, kblocks, sums, load, store, chore);
        else multiply_tiles(false, height, x, apart, block, kblocks, sums, load, store, chore);
    }
    BARRIER();
}

INLINE void multiply_panel_group(const bool amx, const Tiling *tiling, int first_panel, float *all_sums) {
    const Matmul *op = tiling->run->op;
    const int passes = ceil_div(tiling->tiles, amx ? 2 : 1), pace = ceil_div(KBLOCK_WEIGHTS / UNIT, passes);
    const int block_kblocks = passes > (amx ? 2 : 8) ? LONG_BLOCK : SHORT_BLOCK;
    const int panels = least(tiling->group_panels, op->weight.panels - first_panel);
    const int turns = ceil_div(tiling->kblocks, block_kblocks) * panels;
    _Alignas(LINE) uint16_t blocks[2 * LONG_BLOCK * KBLOCK_WEIGHTS];
    Widener wideners[MAX_GROUP_PANELS];
    for (int panel = 0; panel < panels; panel++) wideners[panel] = start_widening(&op->weight, first_panel + panel);

    if (amx) configure_tiles(tiling->height);
    for (int turn = -1, next = 0; turn < turns; turn++, next++) {
        const int next_first = next / panels * block_kblocks;
        const int next_weights = greatest(0, least(block_kblocks, tiling->kblocks - next_first)) * KBLOCK_WEIGHTS;
        uint16_t *next_block = blocks + next % 2 * block_kblocks * KBLOCK_WEIGHTS;
        Chore chore = {wideners[next % panels], next_block, next_block + next_weights, pace};
        if (turn >= 0) {
            const int first = turn / panels * block_kblocks, kblocks = least(block_kblocks, tiling->kblocks - first);
            const uint16_t *block = blocks + turn % 2 * block_kblocks * KBLOCK_WEIGHTS;
            float *sums = all_sums + (size_t)(turn % panels) * tiling->tiles * tiling->height * PANEL;
            multiply_block(amx, tiling, block, first, kblocks, sums, &chore);
            if (first + kblocks == tiling->kblocks)
                finish_panel(op, tiling->run->rows, first_panel + turn % panels, sums);
        }
        do_chore(&chore, next_weights);
        if (next_weights) patch(&chore.from, next_block, next_first * KBLOCK_WEIGHTS, next_weights);
        wideners[next % panels] = chore.from;
        __asm__ volatile("" ::"r"(blocks) : "memory");
    }
}

static void multiply_any_panel_group(const void *job, int panel_group, int thread) {
    const Tiling *tiling = job;
    const Matrix *weight = &((const Matmul *)tiling->run->op)->weight;
    const int first = panel_group * tiling->group_panels;
    float *sums = private_scratch(tiling->run, thread);
    if (weight->dotted) multiply_panel_group(false, tiling, first, sums);
    else multiply_panel_group(true, tiling, first, sums);
}

static void bf16_matmul(const Run *run) {
    const Matrix *weight = &((const Matmul *)run->op)->weight;
    const int tiles = ceil_div(run->rows, weight->dotted ? DOT_ROWS : AMX_ROWS), height = ceil_div(run->rows, tiles);
    Tiling tiling = {run, stored_depth(weight) / KBLOCK_DEPTH, tiles, height, 1};
    if (tiles * tiling.kblocks * tile_bytes(&tiling) > L2_SHARE)
        tiling.group_panels = greatest(1, least(MAX_GROUP_PANELS, weight->panels / (2 * pool_threads(run->pool))));
    if (run->rows * weight->depth > SERIAL_PACK_ELEMENTS)
        pool_for(run->pool, tiles * height, pack_row, &tiling);
    else
        for (int row = 0; row < tiles * height; row++) pack_row(&tiling, row, 0);
    pool_for(run->pool, ceil_div(weight->panels, tiling.group_panels), multiply_any_panel_group, &tiling);
}

static void widen_and_embed_row(const void *job, int row, int thread) {
    (void)thread;
    const Embed *op = ((const Run *)job)->op;
    Widener from = start_widening(&op->table, op->tokens[row] / PANEL);
    _Alignas(LINE) uint16_t kblock[KBLOCK_WEIGHTS];
    for (int k = 0; k < op->table.depth; k += KBLOCK_DEPTH) {
        for (int first = 0; first < KBLOCK_WEIGHTS; first += UNIT) widen_unit(&from, kblock + first);
        patch(&from, kblock, k * PANEL, KBLOCK_WEIGHTS);
        embed_from_kblocks(op, row, kblock, k, least(op->table.depth, k + KBLOCK_DEPTH));
    }
}

static void widen_and_embed(const Run *run) { pool_for(run->pool, run->rows, widen_and_embed_row, run); }

const Isa isa_vnni = {"avx512vnni", COMMON_KERNELS, vnni_matmul};
/* A compressed matrix says which of these two it was packed for. */
const Isa isa_dots = {"avx512bf16", COMMON_KERNELS, vnni_matmul, bf16_matmul, widen_and_embed};
const Isa isa_amx = {"amx", COMMON_KERNELS, amx_integer_matmul, bf16_matmul, widen_and_embed};
