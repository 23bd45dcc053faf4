/* Between two passes of a hold: see Program.advance in interface.py. Only drafts depend on it, so libm will do. */
#include <math.h>

#include "ops.h"

void advance(const Run *run) {
    const Advance *op = run->op;
    const Batch *batch = &op->batch;
    int next = 0; /* never past the row being read, so the tables are rewritten in place */
    for (int row = 0; row < run->rows; row++) {
        const int lane = batch->draw_lanes[row], position = batch->draw_positions[row];
        const int token = batch->results[row].token;
        Chain *chain = &batch->chains[lane];
        const int slot = chain->slot++;
        if (op->confidences) chain->chance /= 1 + expf(-op->confidences[(size_t)row * op->confidences_stride]);
        else chain->chance *= 1 - op->doubt * expf(-op->decay * batch->results[row].margin);
        op->drafts[slot] = (Draft){token, chain->chance, batch->results[row].runner_up};
        op->drafts[slot + 1].token = -1;
        if (token < 0 || slot == chain->last_slot || !(chain->chance >= chain->min_chance)) continue;

        if (op->carried) {
            int32_t *kept = op->carried + op->max_rows, *rising = kept + op->max_rows;
            op->carried[next] = row, kept[next] = kept[row], rising[next] = rising[row] + 1;
        }
        batch->tokens[next] = token;
        batch->lanes[next] = batch->lanes[batch->wanted[row]];
        batch->positions[next] = position;
        batch->wanted[next] = next;
        batch->draw_lanes[next] = lane;
        batch->draw_positions[next++] = position + 1;
    }
    *batch->row_count = *batch->logit_count = *batch->draw_count = next;
}
