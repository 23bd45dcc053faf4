/* The rotary cosines and sines of each row, computed once a pass. */
#include "elementary.h"
#include "ops.h"

void angles(const Run *run) {
    const Angles *op = run->op;
    for (int row = 0; row < run->rows; row++) {
        float *out = op->out + (size_t)row * 2 * op->pairs;
        for (int i = 0; i < op->pairs; i++) {
            /* The angle is rounded to fp32, as it was when the model was trained. */
            float angle = (float)op->positions[row] * op->frequencies[i];
            double cosine, sine;
            cosine_sine(angle, &cosine, &sine);
            out[i] = (float)cosine * op->scale;
            out[op->pairs + i] = (float)sine * op->scale;
        }
    }
}
