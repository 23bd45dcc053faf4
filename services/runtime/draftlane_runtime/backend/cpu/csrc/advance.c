/* Between two passes of a hold: see Program.advance in interface.py. Only drafts depend on it, so libm will do. */
#include <math.h>

#include "ops.h"

void advance(const Run *run) {
    const Advance *op = run->op;
    int next = 0; /* never past the row being read, so the tables are rewritten in place */
    for (int row = 0; row < run->rows; row++) {
        const int lane = op->draw_lanes[row], position = op->draw_positions[row], token = op->results[row].token;
        Chain *chain = &op->chains[lane];
        const int slot = chain->slot++;
        chain->chance *= 1 - op->doubt * expf(-op->decay * op->results[row].margin);
        op->drafts[slot] = (Draft){token, chain->chance, op->results[row].runner_up};
        op->drafts[slot + 1].token = -1;
        if (token < 0 || slot == chain->last_slot || !(chain->chance >= chain->min_chance)) continue;

        if (op->settings[lane].history_start >= 0) op->heap[op->settings[lane].history_start + position] = token;
        op->tokens[next] = token;
        op->lanes[next] = op->lanes[op->wanted[row]];
        op->positions[next] = position;
        op->wanted[next] = next;
        op->draw_lanes[next] = lane;
        op->draw_positions[next++] = position + 1;
    }
    *op->row_count = *op->logit_count = next;
}
