/* changes = (x @ A * scale) @ B, with each row's own adapter. backend/adapters.py describes the layout.
 *
 * A task has one row, so no other row or adapter can matter. Inputs and sums are fp32 in every arithmetic. */
#pragma once

#include "vector.h"

enum { STRIPS_A_TASK = 32, B_VECTORS = STRIP_COLUMNS / LANES, ADAPTER_LEAD_BYTES = 2048 };

INLINE Floats load_adapter(const int dtype, const char *from, int index) {
    if (dtype != BF16) return load_as(dtype, from, index);
    const uint16_t *halves = (const uint16_t *)from + index;
    Words words = {0};
    UNROLL for (int i = 0; i < LANES; i++) words[i] = halves[i];
    return (Floats)(words << 16);
}

/* Both matrices are read STRIP_COLUMNS weights at a time. Returns where the next of those pieces is. */
INLINE const char *next_piece(const int dtype, const char *piece) {
    const int bytes = STRIP_COLUMNS * element_bytes(dtype);
    UNROLL for (int at = 0; at < bytes; at += LINE) fetch_stream(piece + ADAPTER_LEAD_BYTES + at);
    return piece + bytes;
}

INLINE void multiply_by_a(const int dtype, const AdapterEntry *entry, const char *a, const float *x, int depth,
                          float *low) {
    for (int first = 0; first < entry->rank; first += RANK_UNIT) {
        Floats sums[RANK_UNIT][GROUP_VECTORS];
        UNROLL for (int r = 0; r < RANK_UNIT; r++)
            UNROLL for (int v = 0; v < GROUP_VECTORS; v++) sums[r][v] = splat(0);
        for (int k = 0; k < depth; k += GROUP, a = next_piece(dtype, a))
            UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
                const Floats inputs = load(x + k + v * LANES);
                UNROLL for (int r = 0; r < RANK_UNIT; r++)
                    sums[r][v] = FMA(inputs, load_adapter(dtype, a, r * GROUP + v * LANES), sums[r][v]);
            }
        UNROLL for (int r = 0; r < RANK_UNIT; r++) low[first + r] = sum_group(sums[r]) * entry->scale;
    }
}

INLINE void multiply_by_b(const int dtype, int rank, const char *b, const float *low, float *out) {
    Floats sums[B_VECTORS];
    UNROLL for (int v = 0; v < B_VECTORS; v++) sums[v] = splat(0);
    for (int k = 0; k < rank; k++, b = next_piece(dtype, b)) {
        const Floats input = splat(low[k]);
        UNROLL for (int v = 0; v < B_VECTORS; v++) sums[v] = FMA(input, load_adapter(dtype, b, v * LANES), sums[v]);
    }
    UNROLL for (int v = 0; v < B_VECTORS; v++) store(out + v * LANES, sums[v]);
}

INLINE const char *adapter_of(const Adapt *op, int row) { return op->pool + (size_t)op->row_adapters[row] * LINE; }

INLINE const AdapterEntry *entry_of(const Adapt *op, int row, int layer) {
    return (const AdapterEntry *)adapter_of(op, row) + *op->first_entry + layer;
}

/* Where a row's product with one layer's A is kept. */
INLINE float *low_of(const Run *run, int row, int layer) {
    const Adapt *op = run->op;
    return (float *)run->shared + ((size_t)row * op->layers + layer) * op->max_rank;
}

/* In both steps the rows vary fastest, so that those of one prompt find their adapter in the cache. */
static void shrink_row(const void *job, int item, int thread) {
    const Run *run = job;
    const Adapt *op = run->op;
    const int row = item % run->rows, layer = item / run->rows, depth = round_up(op->inputs, GROUP);
    if (op->row_adapters[row] < 0) return;
    const AdapterEntry *entry = entry_of(op, row, layer);
    if (!entry->rank) return;
    const char *a = adapter_of(op, row) + (size_t)entry->a_line * LINE;
    float *x = private_scratch(run, thread), *low = low_of(run, row, layer);
    memcpy(x, op->x + (size_t)row * op->x_stride, op->inputs * sizeof *x);
    memset(x + op->inputs, 0, (depth - op->inputs) * sizeof *x);
    if (entry->dtype == BF16) multiply_by_a(BF16, entry, a, x, depth, low);
    else if (entry->dtype == F16) multiply_by_a(F16, entry, a, x, depth, low);
    else multiply_by_a(F32, entry, a, x, depth, low);
}

static void expand_row(const void *job, int item, int thread) {
    (void)thread;
    const Run *run = job;
    const Adapt *op = run->op;
    const int row = item % run->rows, first = item / run->rows * STRIPS_A_TASK;
    if (op->row_adapters[row] < 0) return;
    float *changes = op->changes + (size_t)row * op->changes_stride;
    for (int index = first; index < least(first + STRIPS_A_TASK, op->strip_count); index++) {
        const Strip *strip = op->strips + index;
        const AdapterEntry *entry = entry_of(op, row, strip->layer);
        const size_t strip_bytes = (size_t)entry->rank * STRIP_COLUMNS * element_bytes(entry->dtype);
        const char *b = adapter_of(op, row) + (size_t)entry->b_line * LINE + strip->place * strip_bytes;
        const float *low = low_of(run, row, strip->layer);
        float sums[STRIP_COLUMNS];
        if (entry->dtype == BF16) multiply_by_b(BF16, entry->rank, b, low, sums);
        else if (entry->dtype == F16) multiply_by_b(F16, entry->rank, b, low, sums);
        else multiply_by_b(F32, entry->rank, b, low, sums);
        /* Each half of a gated matrix is from one layer, so its strips start where a panel does. */
        for (int c = 0; c < strip->width; c += GROUP) {
            const int column = strip->first + c;
            float *to = changes + (op->gated ? 2 * column + strip->half * GROUP : column);
            if (c + GROUP <= strip->width) memcpy(to, sums + c, GROUP * sizeof *sums);
            else memcpy(to, sums + c, (strip->width - c) * sizeof *sums);
        }
    }
}

static void adapt(const Run *run) {
    const Adapt *op = run->op;
    pool_for(run->pool, op->layers * run->rows, shrink_row, run);
    pool_for(run->pool, ceil_div(op->strip_count, STRIPS_A_TASK) * run->rows, expand_row, run);
}
