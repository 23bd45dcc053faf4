/* Layers that carry a state from token to token: see convolve and delta_rule in interface.py. */
#pragma once

#include "elementary.h"
#include "elementwise.h"

enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES }; /* the columns of a state that are updated together */

INLINE size_t page_at(const Cache *cache, int row, int position) {
    return cache->page_tables[cache->lanes[row] + position / PAGE_TOKENS];
}

INLINE float *row_in_page(const Cache *cache, int stride, size_t page, int position) {
    return (float *)cache->data + (page * PAGE_TOKENS + position % PAGE_TOKENS) * stride;
}

static void store_row(const void *job, int row, int thread) {
    (void)thread;
    const StoreRows *op = ((const Run *)job)->op;
    const Cache *cache = &op->cache;
    const int position = cache->positions[row], listed = cache->extra_pages ? cache->extra_pages[row] : -1;
    for (int echo = listed < 0 ? 0 : cache->page_lists[listed]; echo >= 0; echo--) {
        const size_t page = echo ? (size_t)cache->page_lists[listed + echo] : page_at(cache, row, position);
        memcpy(row_in_page(cache, op->stride, page, position), op->x + (size_t)row * op->x_stride,
               (size_t)op->width * sizeof(float));
    }
}

static void store_rows(const Run *run) { pool_for(run->pool, run->rows, store_row, run); }

static void convolve_row(const void *job, int row, int thread) {
    (void)thread;
    const Convolve *op = ((const Run *)job)->op;
    const int first = op->cache.positions[row] + 1 - op->taps, first_tap = greatest(0, -first);
    const float *inputs[op->taps];
    for (int tap = first_tap; tap < op->taps; tap++)
        inputs[tap] = row_in_page(&op->cache, op->stride, page_at(&op->cache, row, first + tap), first + tap);
    float *out = op->out + (size_t)row * op->out_stride;
    for (int i = 0, left = op->width; left > 0; i += LANES, left -= LANES) {
        Floats total = op->bias ? load_some(op->bias + i, left) : splat(0);
        for (int tap = first_tap; tap < op->taps; tap++)
            total = FMA(load(inputs[tap] + i), load_some(op->weight + tap * op->width + i, left), total);
        store_some(out + i, op->silu ? silu(total) : total, left);
    }
}

static void convolve(const Run *run) { pool_for(run->pool, run->rows, convolve_row, run); }

INLINE float softplus(float x) {
    const float decay = exp_nonpositive(splat(-fabsf(x)))[0];
    return decay != decay ? decay : (float)(fmax(x, 0) + logarithm(1 + (double)decay));
}

static void delta_gates_row(const void *job, int row, int thread) {
    (void)thread;
    const DeltaGates *op = ((const Run *)job)->op;
    const float *x = op->x + (size_t)row * op->x_stride;
    float *out = op->out + (size_t)row * op->out_stride;
    for (int head = 0; head < op->heads; head++) {
        out[head] = sigmoid(splat(x[head]))[0];
        const float step = softplus(x[op->heads + head] + op->biases[head]);
        out[op->heads + head] = exp_nonpositive(splat(-op->rates[head] * step))[0];
    }
}

static void delta_gates(const Run *run) { pool_for(run->pool, run->rows, delta_gates_row, run); }

/* One token's update of a strip. With no query, it is only being replayed. Each column sums over keys in order. */
INLINE void update_strip(const DeltaRule *op, float *strip, const float *update, int head, int column,
                         const float *query, float *out) {
    const float *key = update + head / (op->value_heads / op->key_heads) * op->key_dim;
    const float *values = update + op->key_heads * op->key_dim, *gates = values + op->value_heads * op->value_dim;
    const float strength = gates[head], decay = gates[op->value_heads + head];
    Floats recalled[STRIP_VECTORS] = {0}, change[STRIP_VECTORS], read[STRIP_VECTORS] = {0};
    for (int k = 0; k < op->key_dim; k++)
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
            recalled[v] = FMA(load(strip + k * STRIP + v * LANES), splat(key[k]), recalled[v]);
    UNROLL for (int v = 0, at = column; v < STRIP_VECTORS; v++, at += LANES) {
        const Floats value = load_some(values + head * op->value_dim + at, greatest(0, op->value_dim - at));
        change[v] = (value - recalled[v] * decay) * strength;
    }
    for (int k = 0; k < op->key_dim; k++)
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            float *at = strip + k * STRIP + v * LANES;
            const Floats next = FMA(change[v], splat(key[k]), load(at) * decay);
            store(at, next);
            if (query) read[v] = FMA(next, splat(query[k]), read[v]);
        }
    if (query)
        UNROLL for (int v = 0, at = column; v < STRIP_VECTORS; v++, at += LANES)
            store_some(out + at, read[v], greatest(0, op->value_dim - at));
}

/* A thread takes its strip through all rows in order, so a branch finds the states that its lane has just left.
 * In a page, a head's state is [strips][key_dim][STRIP]. */
static void delta_strip(const void *job, int item, int thread) {
    const Run *run = job;
    const DeltaRule *op = run->op;
    const Cache *cache = &op->cache;
    const int strips = op->padded_dim / STRIP, head = item / strips, column = item % strips * STRIP;
    const size_t size = (size_t)op->key_dim * STRIP, page_size = size * strips * op->value_heads;
    float *strip = private_scratch(run, thread), *states = op->states + item * size;
    const float *queries = op->queries + head / (op->value_heads / op->key_heads) * op->key_dim;
    for (int row = 0; column < op->value_dim && row < run->rows; row++) {
        const int position = cache->positions[row], page_start = position - position % PAGE_TOKENS;
        const size_t page = page_at(cache, row, position);
        if (!row || cache->lanes[row] != cache->lanes[row - 1]) {
            if (page_start) memcpy(strip, states + page_at(cache, row, page_start - 1) * page_size, size * sizeof *strip);
            else memset(strip, 0, size * sizeof *strip);
            for (int earlier = page_start; earlier < position; earlier++)
                update_strip(op, strip, row_in_page(cache, op->stride, page, earlier), head, column, NULL, NULL);
        }
        update_strip(op, strip, row_in_page(cache, op->stride, page, position), head, column,
                     queries + (size_t)row * op->queries_stride,
                     op->out + (size_t)row * op->out_stride + head * op->value_dim);
        if (position - page_start == PAGE_TOKENS - 1) memcpy(states + page * page_size, strip, size * sizeof *strip);
    }
}

static void delta_rule(const Run *run) {
    const DeltaRule *op = run->op;
    pool_for(run->pool, op->value_heads * (op->padded_dim / STRIP), delta_strip, run);
}
