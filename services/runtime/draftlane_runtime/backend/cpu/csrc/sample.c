/* Keyed sampling: the token is the argmax of logit / T + gumbel(seed, position, token) over the tokens that the
 * filters keep, ties to the lower id. A change to the noise must raise NOISE_VERSION. */
#include <float.h>
#include <stdbool.h>
#include <string.h>

#include "elementary.h"
#include "ops.h"

static const uint64_t GOLDEN = UINT64_C(0x9e3779b97f4a7c15);

/* The SplitMix64 finaliser. */
static inline uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

static inline uint64_t position_key(uint64_t seed, uint64_t position) {
    return mix(mix(seed + GOLDEN) + (position + 1) * GOLDEN);
}

static inline uint64_t token_bits(uint64_t key, uint64_t token) { return mix(key + (token + 1) * GOLDEN); }

uint64_t noise_bits(uint64_t seed, uint64_t position, uint64_t token) {
    return token_bits(position_key(seed, position), token);
}

/* The uniform is an odd multiple of 2^-53, so it is never 0 or 1, and the noise is finite. */
double gumbel(uint64_t bits) { return -logarithm(-logarithm(1 - (double)(bits >> 11 | 1) * 0x1p-53)); }

/* At least gumbel(bits), and far cheaper: most tokens cannot win, and need no logarithm. */
static inline double gumbel_ceiling(uint64_t bits) { return 0.7 * (__builtin_clzll(bits | 1) + 1); }

typedef struct {
    const Isa *isa;
    int count, padded, position;
    uint64_t *ranks;
    float *logits, *weights;
    int32_t *trace;
} Row;

size_t sample_scratch_bytes(int vocabulary) {
    return (size_t)round_up(vocabulary, GROUP) * (sizeof(uint64_t) + 2 * sizeof(float));
}

/* Likelier tokens have lower ranks, and so do lower ids among equals. The low half of a rank is the id. */
static inline uint64_t rank_of(float logit, int token) {
    uint32_t bits;
    logit += 0.f; /* -0 ranks as 0 */
    memcpy(&bits, &logit, sizeof bits);
    return (uint64_t)(bits >> 31 ? bits : ~bits & 0x7fffffffu) << 32 | (uint32_t)token;
}

/* Masses are integers, so their sums do not depend on order. */
static inline uint64_t mass_of(const float *weights, uint64_t rank) {
    return weights ? (uint64_t)(int64_t)(weights[(uint32_t)rank] * 0x1p40f) : 1;
}

/* The rank at which the running mass, in rank order, first reaches `goal`; with no weights, each token counts 1.
 * The goal is between 1 and the total. A radix selection, so no sort; it overwrites `ranks`. */
static uint64_t rank_reaching(uint64_t *ranks, int count, const float *weights, uint64_t goal) {
    enum { BITS = 11, BINS = 1 << BITS };
    for (int shift = 64 - BITS; count > 1; shift = greatest(0, shift - BITS)) {
        uint64_t masses[BINS] = {0}, bin = 0;
        for (int i = 0; i < count; i++) masses[ranks[i] >> shift & (BINS - 1)] += mass_of(weights, ranks[i]);
        while (masses[bin] < goal) goal -= masses[bin++];
        int left = 0;
        for (int i = 0; i < count; i++)
            if ((ranks[i] >> shift & (BINS - 1)) == bin) ranks[left++] = ranks[i];
        count = left;
    }
    return ranks[0];
}

static int list_ranks(const Row *row, uint64_t last) {
    int count = 0;
    for (int token = 0; token < row->count; token++) {
        row->ranks[count] = rank_of(row->logits[token], token);
        count += row->ranks[count] <= last;
    }
    return count;
}

/* The last rank that top-k keeps, and then top-p among those. */
static uint64_t last_kept_rank(const Row *row, const SampleSettings *settings, float top, float scale) {
    uint64_t last = UINT64_MAX;
    if (settings->top_k > 0 && settings->top_k < row->count)
        last = rank_reaching(row->ranks, list_ranks(row, last), NULL, (uint64_t)settings->top_k);
    if (settings->top_p < 1) {
        row->isa->exponentiate(row->logits, row->padded, top, scale, row->weights);
        int count = list_ranks(row, last);
        uint64_t total = 0;
        for (int i = 0; i < count; i++) total += mass_of(row->weights, row->ranks[i]);
        uint64_t goal = (uint64_t)ceil(settings->top_p * (double)total);
        last = rank_reaching(row->ranks, count, row->weights, goal < 1 ? 1 : goal > total ? total : goal);
    }
    return last;
}

static double scale_of(const SampleSettings *settings) {
    return settings->temperature > 0 ? fmax(1e-30, fmin(1 / settings->temperature, 1e30)) : 1;
}

/* Afterwards the logits that the filters dropped are minus infinity. */
static void draw(const Row *row, const SampleSettings *settings, float top, SampleResult *result) {
    const double scale = scale_of(settings);
    const double lowest = settings->min_p > 0 ? logarithm(settings->min_p) : -DBL_MAX;
    const uint64_t last = last_kept_rank(row, settings, top, (float)scale);
    const uint64_t key = position_key(settings->seed, (uint64_t)row->position);
    double best = -INFINITY, second = -INFINITY;
    int kept = 0;
    for (int token = 0; token < row->count; token++) {
        double score = ((double)row->logits[token] - top) * scale;
        if (score < lowest || (last != UINT64_MAX && rank_of(row->logits[token], token) > last)) {
            row->logits[token] = -INFINITY;
            continue;
        }
        kept++;
        if (row->trace) row->trace[token] = 1;
        uint64_t bits = token_bits(key, (uint64_t)token);
        if (score + gumbel_ceiling(bits) < second) continue;
        score += gumbel(bits);
        if (score > best) second = best, best = score, result->runner_up = result->token, result->token = token;
        else if (score > second) second = score, result->runner_up = token;
    }
    if (second == -INFINITY) result->runner_up = result->token;
    result->kept = kept;
    result->margin = (float)(best - second);
}

static void take_top(const Row *row, float top, SampleResult *result) {
    int token = 0;
    while (row->logits[token] != top) token++;
    row->logits[token] = -INFINITY;
    result->token = token;
    result->kept = 1;
    const float second = row->isa->maximum(row->logits, row->padded);
    result->margin = top - second;
    for (token = second == -INFINITY ? token : 0; row->logits[token] != second;) token++;
    result->runner_up = token;
    row->logits[result->token] = top;
}

static inline int token_at(const int32_t *token_pages, const int32_t *table, int position) {
    return token_pages[(size_t)table[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS];
}

static void penalise(const Row *row, const SampleSettings *settings, const int32_t *token_pages, const int32_t *table) {
    /* Bit 0: seen and not yet penalised. The rest: occurrences in the output. */
    uint64_t *tally = memset(row->ranks, 0, (size_t)row->count * sizeof *tally);
    for (int i = 0; i < row->position; i++) {
        const int token = token_at(token_pages, table, i);
        tally[token] = (tally[token] | 1) + (i >= settings->prompt_length ? 2 : 0);
    }
    for (int i = 0; i < row->position; i++) {
        const int token = token_at(token_pages, table, i);
        if (!tally[token] || row->logits[token] == -INFINITY) continue;
        double logit = row->logits[token], occurrences = (double)(tally[token] >> 1);
        logit = logit > 0 ? logit / settings->repetition_penalty : logit * settings->repetition_penalty;
        logit -= settings->frequency_penalty * occurrences + (occurrences > 0 ? settings->presence_penalty : 0);
        row->logits[token] = (float)fmax(-FLT_MAX, fmin(logit, FLT_MAX));
        tally[token] = 0;
    }
}

/* Most words are full or empty. */
static void apply_mask(const Row *row, const uint32_t *mask) {
    for (int first = 0; first < row->count; first += 32) {
        const uint32_t word = mask[first / 32];
        for (int bit = 0, bits = word == UINT32_MAX ? 0 : least(32, row->count - first); bit < bits; bit++)
            row->logits[first + bit] = word & 1u << bit ? row->logits[first + bit] : -INFINITY;
    }
}

/* Lists the likeliest tokens, by the softmax of the logits times `scale`. Returns the logarithm of its denominator. */
static float list_top_logprobs(const Row *row, int wanted, float top, float scale, SampleResult *result) {
    const float log_sum = (float)logarithm(row->isa->exponentiate(row->logits, row->padded, top, scale, row->weights));
    int32_t *tokens = result->top_tokens;
    for (int token = 0, count = 0; wanted && token < row->count; token++) {
        if (count == wanted && row->logits[token] <= row->logits[tokens[count - 1]]) continue;
        int slot = count < wanted ? count++ : count - 1;
        for (; slot && row->logits[tokens[slot - 1]] < row->logits[token]; slot--) tokens[slot] = tokens[slot - 1];
        tokens[slot] = token;
    }
    for (int i = 0; i < wanted; i++) result->top_logprobs[i] = (row->logits[tokens[i]] - top) * scale - log_sum;
    return log_sum;
}

static void sample_row(const void *job, int index, int thread) {
    const Run *run = job;
    const Sample *op = run->op;
    const Batch *batch = &op->batch;
    const SampleSettings *settings = &batch->settings[batch->draw_lanes[index]];
    const float *raw = op->logits + (size_t)index * op->logits_stride;
    SampleResult *result = &batch->results[index];
    const int padded = round_up(op->vocabulary, GROUP);
    uint64_t *ranks = private_scratch(run, thread);
    float *logits = (float *)(ranks + padded);
    int32_t *trace = op->trace ? op->trace + (size_t)index * op->vocabulary : NULL;
    const int position = batch->draw_positions[index];
    const Row row = {run->isa, op->vocabulary, padded, position, ranks, logits, logits + padded, trace};

    memcpy(logits, raw, (size_t)row.count * sizeof *raw);
    for (int token = row.count; token < padded; token++) logits[token] = -INFINITY;
    const float raw_top = row.isa->maximum(logits, padded);
    result->token = -1;
    if (!isfinite(raw_top)) return;

    /* Unless they are processed, log-probabilities are the model's own, before any bias, penalty, temperature or filter.
     * They are worked out in fp32, so that trees.py can give any other token's to the same bit. */
    const int wanted = (int)settings->top_logprobs;
    const bool is_processed = wanted >= 0 && settings->processed_logprobs;
    const float log_sum = wanted >= 0 && !is_processed ? list_top_logprobs(&row, wanted, raw_top, 1, result) : 0;

    const int32_t *biased = batch->words + settings->bias_start;
    const float *biases = (const float *)(biased + settings->bias_count);
    const bool masking = settings->masked_from <= position && position < settings->masked_until;
    const bool banning = !masking && position < settings->ban_until, penalising = settings->has_penalties;
    for (int64_t i = 0; i < settings->bias_count; i++) logits[biased[i]] += biases[i];
    for (int i = 0; banning && i < op->ban_count; i++) logits[op->bans[i]] = -INFINITY;
    if (masking) {
        const int64_t start = settings->mask_start + (position - settings->masked_from) * ceil_div(row.count, 32);
        apply_mask(&row, (const uint32_t *)batch->words + start);
    }
    if (penalising) penalise(&row, settings, op->token_pages, batch->words + batch->lanes[batch->wanted[index]]);
    const bool is_adjusted = settings->bias_count || masking || banning || penalising;
    const float top = is_adjusted ? row.isa->maximum(logits, padded) : raw_top;
    if (!isfinite(top)) return;

    if (settings->temperature == 0) take_top(&row, top, result);
    else draw(&row, settings, top, result);
    if (is_processed) {
        const float scale = (float)scale_of(settings);
        result->logprob = (logits[result->token] - top) * scale - list_top_logprobs(&row, wanted, top, scale, result);
    } else {
        result->logprob = raw[result->token] - raw_top - log_sum;
    }
}

void sample(const Run *run) { pool_for(run->pool, run->rows, sample_row, run); }
