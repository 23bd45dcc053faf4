/* What every matmul does with a panel's finished sums. */
#pragma once

#include "vector.h"

INLINE void finish_panel(const Matmul *op, int rows, int panel, float *sums) {
    for (int row = 0; row < rows; row++, sums += PANEL) {
        float *out = op->out + (size_t)row * op->out_stride + panel * (op->epilogue >= SWIGLU ? GROUP : PANEL);
        if (op->bias)
            for (int c = 0; c < PANEL; c += LANES) store(sums + c, load(sums + c) + load(op->bias + panel * PANEL + c));
        if (op->epilogue == SWIGLU)
            for (int c = 0; c < GROUP; c += LANES) store(out + c, silu(load(sums + c)) * load(sums + GROUP + c));
        else if (op->epilogue == GEGLU)
            for (int c = 0; c < GROUP; c += LANES) store(out + c, gelu(load(sums + c)) * load(sums + GROUP + c));
        else if (op->epilogue == GELU)
            for (int c = 0; c < PANEL; c += LANES) store(out + c, gelu(load(sums + c)));
        else if (op->epilogue == ADD)
            for (int c = 0; c < PANEL; c += LANES) store(out + c, load(out + c) + load(sums + c));
        else
            memcpy(out, sums, PANEL * sizeof *sums);
    }
}
