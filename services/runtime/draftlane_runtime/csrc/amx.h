/* bf16 arithmetic on AMX tiles, which slabs.h spells out.
 *
 * A thread widens one block of a panel into L1 while every pair of row tiles passes over the block before it. So memory
 * traffic, widening and arithmetic all overlap. */
#pragma once

#ifndef BS
#define BS 8
#endif
#ifndef AU
#define AU 64
#endif
#ifndef XL
#define XL _tile_stream_loadd
#endif
enum {
    BLOCK_SLABS = BS,
    AHEAD_UNITS = AU,
    AMX_ROWS = 16,
    L2_SHARE = 1 << 20, /* rows that take more than this are not read again for each panel */
};

#include "squeezing.h"

/* The compiler is not told what memory a tile instruction touches. */
#define BARRIER() __asm__ volatile("" ::: "memory")

/* x is packed as [tile][slab][height][SLAB_DEPTH]. Tiles are only as high as they need be, since they share L1. */
typedef struct {
    const Run *run;
    int slabs, tiles, height, gang; /* a thread takes a gang of panels through each block together */
} Tiling;

INLINE size_t tile_bytes(const Tiling *tiling) { return (size_t)tiling->height * LINE; }

static void pack_row(const void *job, int row, int thread) {
    (void)thread;
    const Tiling *tiling = job;
    const Matmul *op = tiling->run->op;
    const float *from = op->x + (size_t)row * op->x_stride;
    char *to = tiling->run->shared + row / tiling->height * tiling->slabs * tile_bytes(tiling) + row % tiling->height * LINE;
    int left = row < tiling->run->rows ? op->weight.depth : 0;
    for (int slab = 0; slab < tiling->slabs; slab++, to += tile_bytes(tiling)) {
        __m512 x[2];
        UNROLL for (int half = 0; half < 2; half++, from += LANES, left -= LANES) {
            x[half] = _mm512_maskz_loadu_ps(left >= LANES ? 0xffff : left > 0 ? (1 << left) - 1 : 0, from);
            const __mmask16 kept = _mm512_cmp_ps_mask(_mm512_abs_ps(x[half]), splat(LEAST_FACTOR), _CMP_NLT_UQ);
            x[half] = _mm512_maskz_mov_ps(kept, x[half]);
        }
        _mm512_store_si512(to, (__m512i)_mm512_cvtne2ps_pbh(x[1], x[0]));
    }
}

/* Tiles 0 to 3 are sums, 4 and 5 are rows, and 6 and 7 are the halves of a slab. */
INLINE void configure_tiles(int height) {
    _Alignas(LINE) uint8_t config[LINE] = {1};
    for (int tile = 0; tile < 8; tile++) config[16 + 2 * tile] = LINE, config[48 + tile] = tile < 6 ? height : AMX_ROWS;
    __asm__ volatile("ldtilecfg %0" ::"m"(config) : "memory");
}

/* The widening of the next block, which is spread over the arithmetic on this one. */
typedef struct {
    Widener from;
    uint16_t *to, *end;
    int pace; /* units for each slab that is multiplied */
} Chore;

INLINE void do_chore(const int dtype, Chore *chore, int units) {
    for (; units && chore->to < chore->end; units--, chore->to += UNIT) widen_unit(dtype, &chore->from, chore->to);
}

INLINE void multiply_tiles(const int dtype, const bool pair, const Tiling *tiling, const char *x,
                           const uint16_t *block, int slabs, float *sums, bool load, bool store, Chore *chore) {
    enum { STRIDE = PANEL * sizeof(float) };
    const size_t step = tile_bytes(tiling), apart = tiling->slabs * step;
    float *lower = sums + tiling->height * PANEL;
    if (load) {
        _tile_loadd(0, sums, STRIDE);
        _tile_loadd(1, sums + GROUP, STRIDE);
        if (pair) _tile_loadd(2, lower, STRIDE);
        if (pair) _tile_loadd(3, lower + GROUP, STRIDE);
    }
    for (int slab = 0; slab < slabs; slab++, x += step, block += SLAB_WEIGHTS) {
        XL(4, x, LINE);
        _tile_loadd(6, block, LINE);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, block + SLAB_WEIGHTS / 2, LINE);
        _tile_dpbf16ps(1, 4, 7);
        if (pair) {
            XL(5, x + apart, LINE);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        do_chore(dtype, chore, chore->pace);
    }
    if (store) {
        _tile_stored(0, sums, STRIDE);
        _tile_stored(1, sums + GROUP, STRIDE);
        if (pair) _tile_stored(2, lower, STRIDE);
        if (pair) _tile_stored(3, lower + GROUP, STRIDE);
    }
}

INLINE void zero_sums(void) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

INLINE void multiply_gang(const int dtype, const Tiling *tiling, int first_panel, float *all_sums) {
    const Matmul *op = tiling->run->op;
    const int panels = least(tiling->gang, op->weight.panels - first_panel), pairs = ceil_div(tiling->tiles, 2);
    const int turns = ceil_div(tiling->slabs, BLOCK_SLABS) * panels;
    const bool resident = pairs == 1 && panels == 1; /* the sums never leave their tiles */
    _Alignas(LINE) uint16_t blocks[2][BLOCK_SLABS * SLAB_WEIGHTS];
    Widener wideners[MAX_GANG];
    for (int panel = 0; panel < panels; panel++) wideners[panel] = start_widening(&op->weight, first_panel + panel);

    configure_tiles(tiling->height);
    for (int turn = -1; turn < turns; turn++) {
        const int next = turn + 1, next_first = next / panels * BLOCK_SLABS;
        const int next_weights = greatest(0, least(BLOCK_SLABS, tiling->slabs - next_first)) * SLAB_WEIGHTS;
        uint16_t *next_block = blocks[next % 2];
        Chore chore = {wideners[next % panels], next_block, next_block + next_weights, ceil_div(SLAB_WEIGHTS / UNIT, pairs)};
        if (turn >= 0) {
            const int first = turn / panels * BLOCK_SLABS, slabs = least(BLOCK_SLABS, tiling->slabs - first);
            const bool last = first + slabs == tiling->slabs, load = first && !resident, store = last || !resident;
            float *sums = all_sums + (size_t)(turn % panels) * tiling->tiles * tiling->height * PANEL;
            for (int tile = 0; tile < tiling->tiles; tile += 2) {
                const char *x = tiling->run->shared + ((size_t)tile * tiling->slabs + first) * tile_bytes(tiling);
                float *own = sums + tile * tiling->height * PANEL;
                if (!first) zero_sums();
                if (tile + 1 < tiling->tiles)
                    multiply_tiles(dtype, true, tiling, x, blocks[turn % 2], slabs, own, load, store, &chore);
                else
                    multiply_tiles(dtype, false, tiling, x, blocks[turn % 2], slabs, own, load, store, &chore);
            }
            BARRIER();
            if (last) finish_panel(op, tiling->run->rows, first_panel + turn % panels, sums);
        }
        do_chore(dtype, &chore, next_weights);
        if (next_weights) patch(dtype, &chore.from, next_block, next_first * SLAB_WEIGHTS, next_first * SLAB_WEIGHTS + next_weights);
        wideners[next % panels] = chore.from;
        __asm__ volatile("" ::"r"(blocks) : "memory");
    }
}

static void multiply_any_gang(const void *job, int gang, int thread) {
    const Tiling *tiling = job;
    float *sums = private_scratch(tiling->run, thread);
    if (((const Matmul *)tiling->run->op)->weight.dtype == SQUEEZED) multiply_gang(SQUEEZED, tiling, gang * tiling->gang, sums);
    else multiply_gang(SLABS_I8, tiling, gang * tiling->gang, sums);
}

static void amx_matmul(const Run *run) {
    const Matrix *weight = &((const Matmul *)run->op)->weight;
    const int tiles = ceil_div(run->rows, AMX_ROWS), height = ceil_div(run->rows, tiles);
    Tiling tiling = {run, stored_depth(weight) / SLAB_DEPTH, tiles, height, 1};
    if (tiles * tiling.slabs * tile_bytes(&tiling) > L2_SHARE)
        tiling.gang = greatest(1, least(MAX_GANG, weight->panels / (2 * pool_threads(run->pool))));
    if (run->rows * weight->depth > SERIAL_PACK_ELEMENTS)
        pool_for(run->pool, tiles * height, pack_row, &tiling);
    else
        for (int row = 0; row < tiles * height; row++) pack_row(&tiling, row, 0);
    pool_for(run->pool, ceil_div(weight->panels, tiling.gang), multiply_any_gang, &tiling);
}

static void amx_embed_row(const void *job, int row, int thread) {
    (void)thread;
    const Embed *op = ((const Run *)job)->op;
    const int dtype = op->table.dtype;
    Widener from = start_widening(&op->table, op->tokens[row] / PANEL);
    _Alignas(LINE) uint16_t slab[SLAB_WEIGHTS];
    for (int k = 0; k < op->table.depth; k += SLAB_DEPTH) {
        for (int first = 0; first < SLAB_WEIGHTS; first += UNIT) widen_unit(dtype, &from, slab + first);
        patch(dtype, &from, slab, k * PANEL, k * PANEL + SLAB_WEIGHTS);
        embed_from_slabs(op, row, slab, k, least(op->table.depth, k + SLAB_DEPTH));
    }
}

static void amx_embed(const Run *run) { pool_for(run->pool, run->rows, amx_embed_row, run); }

const Isa isa_amx = {"amx", amx_matmul, amx_embed, norm, rotate_store, attention, maximum, exponentiate};
