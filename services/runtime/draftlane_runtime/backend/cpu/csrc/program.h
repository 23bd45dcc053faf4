/* A recorded list of operations, replayed in one call: the CPU's counterpart of a CUDA graph. */
#pragma once

#include <stdbool.h>

#include "ops.h"

/* The next steps have a row count of their own, which is no more than the program's. */
typedef struct {
    const int32_t *rows;
    int steps;
} Section;

typedef struct {
    Kernel kernel; /* NULL for a section */
    union {
        Section section;
        CopyWords copy_words;
        CopyPages copy_pages;
        StoreTokens store_tokens;
        Matmul matmul;
        Adapt adapt;
        Embed embed;
        Gather gather;
        Scale scale;
        Norm norm;
        Angles angles;
        RotateStore rotate_store;
        Attention attention;
        Rotate rotate;
        LatentAttention latent_attention;
        Gate gate;
        StoreRows store_rows;
        Convolve convolve;
        DeltaGates delta_gates;
        DeltaRule delta_rule;
        Route route;
        GroupRows group_rows;
        MovePairs move_pairs;
        OwnTokens own_tokens;
        Assemble assemble;
        Mix mix;
        Sample sample;
        Advance advance;
        Tap tap;
        Narrow narrow;
        Widen widen;
        Expand expand;
        ConvolveBlocks convolve_blocks;
        KeepBest keep_best;
    } op;
} Step;

typedef struct {
    const Isa *isa;
    Pool *pool;
    const int32_t *rows; /* read when it runs */
    int max_rows, count;
    Step *steps;
    char *scratch;
    size_t shared_bytes, private_bytes;
} Program;

/* The instruction sets that this processor runs, best first; NULL past the last. */
const Isa *supported_isa(int index);

/* Appends a step that needs this much scratch. Returns false if memory runs out. */
bool program_add(Program *program, const Step *step, size_t shared_bytes, size_t private_bytes);
/* Returns false, and does nothing, if it is asked for more rows than it has room for. */
bool program_run(const Program *program);
void program_clear(Program *program);
