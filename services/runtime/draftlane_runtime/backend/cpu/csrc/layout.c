/* Operations that only move or scale data. */
#include <string.h>

#include "ops.h"

typedef struct {
    const Matrix *matrix;
    const char *source;
    int columns;
} PackJob;

static inline void pack_elements(const PackJob *job, int panel, const size_t bytes) {
    const int depth = job->matrix->depth, columns = least(PANEL, job->columns - panel * PANEL);
    const size_t panel_bytes = (size_t)depth * PANEL * bytes;
    const char *from = job->source + panel * panel_bytes;
    char *to = memset((char *)job->matrix->data + panel * panel_bytes, 0, panel_bytes);
    for (int first = 0; first < depth; first += DEPTH_BLOCK)
        for (int column = 0; column < columns; column++) {
            const int slot = panel_slot(job->matrix->dtype, column), end = least(depth, first + DEPTH_BLOCK);
            for (int k = first; k < end; k++)
                memcpy(to + (k * PANEL + slot) * bytes, from + (column * depth + k) * bytes, bytes);
        }
}

static void pack_kblocks(const PackJob *job, int panel) {
    const size_t bytes = 2;
    const float least_factor = LEAST_FACTOR;
    const int depth = job->matrix->depth, columns = least(PANEL, job->columns - panel * PANEL);
    const size_t panel_bytes = (size_t)stored_depth(job->matrix) * PANEL * bytes;
    const char *from = job->source + (size_t)panel * PANEL * depth * bytes;
    char *to = memset((char *)job->matrix->data + panel * panel_bytes, 0, panel_bytes);
    for (int first = 0; first < depth; first += KBLOCK_DEPTH)
        for (int column = 0; column < columns; column++) {
            char inputs[2 * KBLOCK_DEPTH] = {0}, *slots = to + kblock_slot(first, column) * bytes;
            const char *source = from + ((size_t)column * depth + first) * bytes;
            if (first + KBLOCK_DEPTH > depth) source = memcpy(inputs, source, (depth - first) * bytes);
            if (job->matrix->dotted)
                _Pragma("GCC unroll 32") for (int k = 0; k < KBLOCK_DEPTH; k++)
                    memcpy(slots + kblock_slot(dot_order(k), 0) * bytes, source + k * bytes, bytes);
            else
                for (int k = 0; k < KBLOCK_DEPTH; k += 2)
                    memcpy(slots + kblock_slot(k, 0) * bytes, source + k * bytes, 2 * bytes);
        }
    uint32_t least_bits;
    memcpy(&least_bits, &least_factor, sizeof least_bits);
    for (uint16_t *weight = (uint16_t *)to; (char *)weight < to + panel_bytes; weight++)
        *weight = (*weight & 0x7fff) < least_bits >> 16 ? 0 : *weight;
}

static void pack_panel(const void *job, int panel, int thread) {
    (void)thread;
    const int dtype = ((const PackJob *)job)->matrix->dtype;
    if (dtype == F32) pack_elements(job, panel, 4);
    else if (dtype == KBLOCKS) pack_kblocks(job, panel);
    else if (dtype == FP8) pack_elements(job, panel, 1);
    else pack_elements(job, panel, 2);
}

/* `source` is [columns][depth], as checkpoints store it. The last panel is padded with zeros. */
void pack_matrix(Pool *pool, const Matrix *matrix, const void *source, int columns) {
    pool_for(pool, matrix->panels, pack_panel, &(PackJob){matrix, source, columns});
}

void gather(const Run *run) {
    const Gather *op = run->op;
    for (size_t row = 0; row < (size_t)run->rows; row++)
        memcpy(op->out + row * op->out_stride, op->x + (size_t)op->indices[row] * op->x_stride,
               op->width * sizeof(float));
}

void scale_rows(const Run *run) {
    const Scale *op = run->op;
    for (size_t row = 0; row < (size_t)run->rows; row++)
        for (int i = 0; i < op->width; i++) op->x[row * op->stride + i] *= op->factor;
}
