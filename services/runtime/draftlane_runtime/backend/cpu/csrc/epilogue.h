/* What every matmul does with a panel's finished sums. */
#pragma once

#include "vector.h"

/* See Curve in interface.py. Both pass a NaN on. */
INLINE Floats squared_relu(Floats x) { return choose((Words)(x < 0.f), splat(0), x * x); }

INLINE Floats clamped_swiglu(Floats gate, Floats up) {
    const float slope = 1.702f, limit = 7;
    gate = choose((Words)(gate > limit), splat(limit), gate);
    up = choose((Words)(up > limit), splat(limit), choose((Words)(up < -limit), splat(-limit), up));
    return times_sigmoid(gate, gate * slope) * (up + 1.f);
}

INLINE void finish_panel(const Matmul *op, int rows, int panel, float *sums) {
    for (int row = 0; row < rows; row++, sums += PANEL) {
        float *out = op->out + (size_t)row * op->out_stride + panel * (op->epilogue >= SWIGLU ? GROUP : PANEL);
        if (op->bias)
            for (int c = 0; c < PANEL; c += LANES) store(sums + c, load(sums + c) + load(op->bias + panel * PANEL + c));
        if (op->changes && op->row_adapters[row] >= 0) {
            const float *changes = op->changes + (size_t)row * op->changes_stride + panel * PANEL;
            for (int c = 0; c < PANEL; c += LANES) store(sums + c, load(sums + c) + load(changes + c));
        }
        if (op->epilogue == SWIGLU)
            for (int c = 0; c < GROUP; c += LANES) store(out + c, silu(load(sums + c)) * load(sums + GROUP + c));
        else if (op->epilogue == GEGLU)
            for (int c = 0; c < GROUP; c += LANES) store(out + c, gelu(load(sums + c)) * load(sums + GROUP + c));
        else if (op->epilogue == CLAMPED_SWIGLU)
            for (int c = 0; c < GROUP; c += LANES) store(out + c, clamped_swiglu(load(sums + c), load(sums + GROUP + c)));
        else if (op->epilogue == SQUARED_RELU)
            for (int c = 0; c < PANEL; c += LANES) store(out + c, squared_relu(load(sums + c)));
        else if (op->epilogue == GELU)
            for (int c = 0; c < PANEL; c += LANES) store(out + c, gelu(load(sums + c)));
        else if (op->epilogue == ADD)
            for (int c = 0; c < PANEL; c += LANES) store(out + c, load(out + c) + load(sums + c));
        else
            memcpy(out, sums, PANEL * sizeof *sums);
    }
}
