/* What comes before a pass: see copy_words, copy_pages and store_tokens in interface.py. */
#include <string.h>

#include "ops.h"

void copy_words(const Run *run) {
    int32_t *words = ((const CopyWords *)run->op)->words;
    for (const int32_t *copy = words + words[1], *end = copy + 3 * run->rows; copy < end; copy += 3)
        memcpy(words + copy[1], words + copy[0], (size_t)copy[2] * sizeof *words);
}

static void copy_in_layer(const void *job, int layer, int thread) {
    (void)thread;
    const Run *run = job;
    const CopyPages *op = run->op;
    const size_t bytes = op->page_bytes;
    char *pages = op->data + bytes * op->pages * layer;
    for (int row = 0; row < run->rows; row++)
        memmove(pages + bytes * op->pairs[2 * row + 1], pages + bytes * op->pairs[2 * row], bytes);
}

void copy_pages(const Run *run) { pool_for(run->pool, ((const CopyPages *)run->op)->layers, copy_in_layer, run); }

void store_tokens(const Run *run) {
    const StoreTokens *op = run->op;
    const Batch *batch = &op->batch;
    for (int row = 0; row < run->rows; row++) {
        if (batch->tokens[row] < 0) batch->tokens[row] = greatest(0, batch->results[-1 - batch->tokens[row]].token);
        const int position = batch->positions[row], extra_pages = batch->extra_pages[row];
        for (int echo = extra_pages < 0 ? 0 : batch->words[extra_pages]; echo >= 0; echo--) {
            const size_t page = batch->words[echo ? extra_pages + echo : batch->lanes[row] + position / PAGE_TOKENS];
            op->token_pages[page * PAGE_TOKENS + position % PAGE_TOKENS] = batch->tokens[row];
        }
    }
}
