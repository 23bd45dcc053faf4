/* What heads need: see tap, narrow, widen and expand in interface.py. Only drafts depend on these. */
#include <math.h>
#include <string.h>

#include "ops.h"

static float mean_square(const float *x, int width) {
    float partial[GROUP] = {0}, sum = 0;
    const int whole = width / GROUP * GROUP;
    for (int first = 0; first < whole; first += GROUP)
        for (int i = 0; i < GROUP; i++) partial[i] += x[first + i] * x[first + i];
    for (int i = whole; i < width; i++) sum += x[i] * x[i];
    for (int i = 0; i < GROUP; i++) sum += partial[i];
    return sum / (float)width;
}

void tap(const Run *run) {
    const Tap *op = run->op;
    const Taps *taps = &op->taps;
    const size_t rows = (size_t)*taps->count, bytes = taps->width * sizeof(float);
    for (size_t row = 0; row < rows && op->layer == 0; row++) {
        memset(taps->sums + row * taps->stride, 0, bytes);
        taps->mean_squares[row * taps->squares_stride] = 0;
    }
    for (size_t index = 0; rows && index < (size_t)taps->slot_count; index++) {
        const TapSlot *slot = &taps->slots[index];
        for (size_t row = 0; slot->layer == op->layer && row < rows; row++) {
            const float *x = op->x + row * op->x_stride;
            float *out = taps->inputs + (index * taps->max_rows + row) * taps->stride;
            if (taps->row_fusions[row] != slot->fusion) {
                memset(out, 0, bytes);
                continue;
            }
            const float square = slot->norm == NORM_NONE ? 0 : mean_square(x, taps->width);
            const float scale = slot->norm == NORM_EACH ? 1 / sqrtf(square + slot->epsilon) : 1;
            taps->mean_squares[row * taps->squares_stride] += square;
            for (int i = 0; i < taps->width; i++) out[i] = x[i] * scale;
        }
    }
}

void narrow_features(const Run *run) {
    const Narrow *op = run->op;
    const Taps *taps = &op->taps;
    for (size_t row = 0; row < (size_t)run->rows; row++) {
        if (taps->row_fusions[row] < 0) continue;
        const TapSlot *slot = &taps->slots[taps->row_fusions[row]];
        const float square = taps->mean_squares[row * taps->squares_stride] / (float)slot->taps;
        const float scale = slot->norm == NORM_TOGETHER ? 1 / sqrtf(square + slot->epsilon) : 1;
        for (int i = 0; i < taps->width; i++) {
            const float value = taps->sums[row * taps->stride + i] * scale;
            uint32_t bits;
            memcpy(&bits, &value, sizeof bits);
            op->out[row * taps->width + i] = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16); /* ties to even */
        }
    }
}

void widen_features(const Run *run) {
    const Widen *op = run->op;
    const char *from = (const char *)(op->words + *op->start);
    for (size_t row = 0; row < (size_t)run->rows; row++)
        for (int i = 0; i < op->width; i++) {
            uint16_t half;
            memcpy(&half, from + (row * op->width + i) * sizeof half, sizeof half);
            const uint32_t bits = (uint32_t)half << 16;
            memcpy(op->out + row * op->out_stride + i, &bits, sizeof bits);
        }
}

void expand(const Run *run) {
    const Expand *op = run->op;
    for (size_t row = 0; row < (size_t)run->rows; row++) {
        const float *x = op->x + row * op->x_stride;
        float *out = op->out + row * op->out_stride;
        for (int i = 0; i < op->width; i++) out[i] = op->columns[i] < 0 ? -INFINITY : x[op->columns[i]];
    }
}
