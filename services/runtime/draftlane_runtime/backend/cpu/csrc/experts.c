/* What comes before and after the experts' own matmuls: see expert_matmul and mix in interface.py. */
#include <string.h>

#include "ops.h"

void group_rows(const Run *run) {
    const GroupRows *op = run->op;
    memset(op->counts, 0, (size_t)op->experts * sizeof *op->counts);
    for (int pair = 0; pair < run->rows * op->per_row; pair++) {
        const int expert = op->chosen[pair], place = expert * op->max_rows + op->counts[expert]++;
        op->rows[place] = pair / op->per_row, op->slots[place] = pair % op->per_row;
    }
}

void move_pairs(const Run *run) {
    const MovePairs *op = run->op;
    for (int row = 0; row < run->rows; row++) {
        float *own = op->own + (size_t)row * op->own_stride;
        float *other = op->all + (size_t)op->rows[row] * op->all_stride + op->slots[row] * op->slot_width;
        memcpy(op->back ? other : own, op->back ? own : other, (size_t)op->width * sizeof *own);
    }
}

static void mix_row(const void *job, int row, int thread) {
    const Mix *op = ((const Run *)job)->op;
    float *restrict total = memset(private_scratch(job, thread), 0, (size_t)op->width * sizeof(float));
    for (int slot = 0; slot < op->per_row; slot++) {
        const float *x = op->x + (size_t)row * op->x_stride + slot * op->width;
        const float weight = op->weights[row * op->per_row + slot];
        for (int i = 0; i < op->width; i++) total[i] += x[i] * weight;
    }
    float *out = op->out + (size_t)row * op->out_stride;
    for (int i = 0; i < op->width; i++) out[i] = op->add ? out[i] + total[i] : total[i];
}

void mix_experts(const Run *run) { pool_for(run->pool, run->rows, mix_row, run); }
