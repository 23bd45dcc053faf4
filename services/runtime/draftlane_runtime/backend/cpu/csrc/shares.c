/* Before and after a collective: see embed_shared and all_gather in interface.py. */
#include <string.h>

#include "ops.h"

void own_tokens(const Run *run) {
    const OwnTokens *op = run->op;
    for (int row = 0; row < run->rows; row++)
        op->out[row] = op->start <= op->tokens[row] && op->tokens[row] < op->stop ? op->tokens[row] - op->start : 0;
}

static void assemble_row(const void *job, int row, int thread) {
    (void)thread;
    const Run *run = job;
    const Assemble *op = run->op;
    float *out = op->out + (size_t)row * op->out_stride;
    for (int rank = 0; rank < op->ranks; rank++) {
        const float *from = op->received + ((size_t)rank * run->rows + row) * op->stride;
        const int start = op->bounds[rank], count = op->bounds[rank + 1] - start;
        if (op->tokens) {
            if (start <= op->tokens[row] && op->tokens[row] < start + count) memcpy(out, from, op->width * sizeof *out);
            continue;
        }
        for (float *to = out + start; to < out + op->width; to += op->bounds[op->ranks], from += count)
            for (int i = 0; i < count; i++) to[i] = op->add ? to[i] + from[i] : from[i];
    }
}

void assemble(const Run *run) { pool_for(run->pool, run->rows, assemble_row, run); }
