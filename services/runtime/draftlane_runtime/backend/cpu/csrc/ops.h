/* The operations a program is made of. Each is bound once to preallocated tensors, then run for a number of rows.
 * Activations are fp32 and strides count elements. A change to any result's bits must raise KERNEL_VERSION. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

enum {
    KERNEL_VERSION = 2,
    NOISE_VERSION = 1,
    QUANTIZED_VERSION = 1, /* raised in place of KERNEL_VERSION if only quantized weights give other bits */
    LINE = 64,         /* bytes */
    GROUP = 16,        /* partial sums in a reduction along a row, whatever the vector width */
    PANEL = 2 * GROUP, /* output columns stored together */
    DEPTH_BLOCK = 256, /* a matmul sums this many products from zero, then adds the blocks in order */
    KBLOCK_DEPTH = 32,   /* the inputs that one AMX instruction sums over */
    KBLOCK_WEIGHTS = KBLOCK_DEPTH * PANEL,
    KBLOCK_BYTES = 2 * KBLOCK_WEIGHTS,
    MAX_INTEGER_BLOCK = 128, /* so that 255 * 32767 times this fits 31 bits */
    PREFETCH_BYTES = 4096,
    SERIAL_PACK_ELEMENTS = 16384, /* fewer inputs are not worth waking other threads for */
    MAX_GROUP_PANELS = 8, /* panels that a thread may have in hand */
    PAGE_TOKENS = GROUP,
    TILE_QUERIES = 6,
    TILE_PAGES = 4,
    MAX_BLOCK_QUERIES = 48, /* see attention_blocks.h */
    BLOCK_PAGES = 2,
    STATE_COLUMNS = 64, /* as in cache/spec.py */
    MAX_TOP_LOGPROBS = 20,
    RANK_UNIT = 4, /* this and the next are as in backend/adapters.py, whose INPUT_UNIT is GROUP */
    STRIP_COLUMNS = 64,
};

/* bf16 arithmetic uses KBLOCKS where it is emulated, and otherwise COMPRESSED. The next three are unsigned integers,
 * and the last two are 4-bit floats. */
enum { BF16, F16, F32, FP8, KBLOCKS, COMPRESSED, QUADS, PAIRS8, PAIRS4, MXFP4, NVFP4 };
enum { STORE, ADD, GELU, SQUARED_RELU, SWIGLU, GEGLU, CLAMPED_SWIGLU }; /* the last three are gated */
enum { IDENTITY, SIGMOID, SILU }; /* as Activation in interface.py */

/* In bf16 arithmetic a smaller factor counts as zero. Then no sum is ever denormal, which bf16 instructions flush. */
#define LEAST_FACTOR 0x1p-50f

#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12) && !defined(EMULATE_AVX512)
#define WITH_DOT_SETS
#endif

static inline int element_bytes(int dtype) { return dtype == F32 ? 4 : dtype == FP8 ? 1 : 2; }
static inline int code_bits(int dtype) { return dtype >= PAIRS4 ? 4 : dtype > COMPRESSED ? 8 : 8 * element_bytes(dtype); }
static inline int middle_code(int dtype) { return 1 << (code_bits(dtype) - 1); }
static inline int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
static inline int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }
static inline int least(int a, int b) { return a < b ? a : b; }
static inline int greatest(int a, int b) { return a > b ? a : b; }

/* [panels][depth][PANEL]. In bf16, column c shares a 32-bit word with c + GROUP: a shift and a mask widen both.
 * Integers are [panels][words][PANEL], a word being consecutive inputs of one column. QUADS are in order. In PAIRS the
 * even inputs fill the low half, and the odd ones the high, so a shift and a mask give two neighbours in 16 bits.
 * In FP4 the first four inputs are the low halves of the word's bytes, and the others the high. */
typedef struct {
    void *data;
    int dtype, panels, depth;
    const int64_t *starts; /* if COMPRESSED, where in `data` each panel is */
    int dotted;            /* its inputs are in dot_order */
    int block;             /* inputs that are summed from zero: DEPTH_BLOCK, unless it is quantized */
    /* If it is quantized, a weight is (code - zero) * scale. A group is whole blocks. */
    const void *scales;   /* [panels][groups][PANEL] */
    const uint8_t *zeros; /* likewise, or NULL if all are the middle code */
    const int32_t *order; /* see input_at, or NULL */
    const float *factors; /* [panels][PANEL] in NVFP4 */
    int scale_dtype, group;
    int input_limit; /* the largest whole number that an input may become */
    int rotated;     /* see hadamard */
} Matrix;

/* In bf16 arithmetic a panel is [kblocks][2][KBLOCK_DEPTH / 2][GROUP][2]: each half of a k-block is one AMX tile. */
static inline int kblock_slot(int k, int column) {
    const int tile = k / KBLOCK_DEPTH * 2 + column / GROUP;
    return tile * (KBLOCK_WEIGHTS / 2) + k % KBLOCK_DEPTH / 2 * PANEL + column % GROUP * 2 + k % 2;
}

/* Where input k is stored for bf16_avx512.h. */
static inline int dot_order(int k) { return (k & ~3) | (k & 1) << 1 | !(k & 2); }

static inline int stored_depth(const Matrix *matrix) {
    if (matrix->dtype < KBLOCKS) return matrix->depth;
    return round_up(matrix->depth, matrix->dtype < QUADS ? KBLOCK_DEPTH : matrix->block);
}

/* For all but COMPRESSED. */
static inline const char *panel_data(const Matrix *matrix, int panel) {
    return (const char *)matrix->data + (size_t)panel * stored_depth(matrix) * PANEL * code_bits(matrix->dtype) / 8;
}

/* [outputs][depth] weights into rotated 8-bit codes, with a bf16 scale for each block. `depth` is whole blocks. */
typedef struct {
    const void *weights;
    int dtype, depth, block;
    char *codes;
    uint16_t *scales;
} Quantization;

/* With no `out`, it only puts the size of each panel p in starts[p + 1]. */
typedef struct {
    const Matrix *kblocks;
    int64_t *starts;
    char *out;
} Compression;

static inline int panel_slot(int dtype, int column) {
    return dtype == BF16 ? column % GROUP * 2 + column / GROUP : column;
}

/* [pages][kv_heads][keys, values]: keys as [padded head_dim][PAGE_TOKENS], values as [PAGE_TOKENS][padded head_dim].
 * Both products of attention then run along a vector, and neither needs a sum across one. */
typedef struct {
    char *data;
    int dtype, kv_heads, head_dim;
    const int32_t *page_tables; /* end to end */
    int most_pages;             /* in one of them */
    const int32_t *lanes, *positions; /* [rows]; a lane is where its page table starts */
    const int32_t *extra_pages, *page_lists; /* both may be NULL: see CacheView in interface.py */
} Cache;

typedef struct {
    Matrix weight;
    const float *bias; /* or NULL */
    const float *x;
    float *out;
    int x_stride, out_stride;
    int epilogue; /* if gated, a panel is GROUP gate columns, then GROUP up columns, and gives GROUP outputs */
    const float *changes; /* what an Adapt has made, or NULL */
    const int32_t *row_adapters;
    int changes_stride;
} Matmul;

/* These two are mirrored in backend/adapters.py. */
typedef struct {
    int32_t a_line, b_line, rank, dtype;
    float scale;
} AdapterEntry;

typedef struct {
    int32_t layer, half, first, width, place;
} Strip;

/* Works out what each row's adapter adds to the sums of a matmul, in the order of that matmul's columns. */
typedef struct {
    const char *pool;
    const int32_t *row_adapters, *first_entry;
    const Strip *strips;
    const float *x;
    float *changes;
    int x_stride, changes_stride, inputs, layers, strip_count, max_rank, gated;
} Adapt;

typedef struct {
    Matrix table;
    const int32_t *tokens;
    float *out;
    int out_stride, add;
} Embed;

typedef struct {
    const float *x;
    const int32_t *indices;
    float *out;
    int width, x_stride, out_stride;
} Gather;

typedef struct {
    float *x;
    int width, stride;
    float factor;
} Scale;

typedef struct {
    const float *x, *weight;
    const float *bias; /* NULL for an RMS norm. A layer norm has one, and subtracts the mean first */
    float *out;
    int width, segments, x_stride, out_stride; /* a row is `segments` vectors of `width`, each normalised alone */
    float epsilon;
    int add;           /* to `out`; only without a bias */
    int weight_stride; /* from one segment's weights to the next's, or 0 */
} Norm;

typedef struct {
    const int32_t *positions;
    const float *frequencies;
    float *out; /* [rows][cosines, sines][pairs] */
    int pairs;
    float scale;
} Angles;

/* Rotates a row's queries and keys in place, then writes its keys and values to the cache. */
typedef struct {
    Cache cache;
    float *qkv;
    const float *angles;
    int qkv_stride, heads, pairs;
    const float *query_scales; /* one for each `period` positions, or NULL */
    int period;
    int stores; /* or the row has only queries */
} RotateStore;

typedef struct {
    Cache cache;
    const float *qkv;
    float *out;
    int qkv_stride, out_stride, heads;
    int window; /* keys a row may see, its own included; 0 for all */
    float scale;
    const float *sinks; /* or NULL */
} Attention;

typedef struct {
    const float *x, *angles;
    float *out;
    int x_stride, out_stride, width, pairs, interleaved;
} Rotate;

/* The cache is [pages][PAGE_TOKENS][stride]. */
typedef struct {
    Cache cache;
    const float *queries, *rotary_queries;
    float *out;
    int stride, queries_stride, rotary_stride, out_stride, heads, latent_dim, rotary_dim;
    float scale;
} LatentAttention;

typedef struct {
    const float *x, *gates;
    float *out;
    int x_stride, gates_stride, out_stride, width, activation, has_one_gate;
} Gate;

/* In these three, the cache is [places][PAGE_TOKENS][stride], and its page tables hold places or -1. */
typedef struct {
    Cache cache;
    float *x;
    int stride, x_stride, width;
} StoreRows;

typedef struct {
    Cache cache;
    const float *x;
    const float *weight, *bias; /* [taps][width], and [width] or NULL */
    float *out;
    int stride, x_stride, out_stride, width, taps, silu;
} Convolve;

typedef struct {
    Cache cache; /* of the keys and values */
    const float *x, *gates;
    float *states, *out;
    int stride, gates_stride, x_stride, out_stride, key_heads, value_heads, key_dim, value_dim, padded_dim, erases;
    const float *skips; /* or NULL */
} DeltaRule;

typedef struct {
    const float *x, *rates, *biases;
    float *out;
    int x_stride, out_stride, heads, has_strengths;
} DeltaGates;

/* See Routing in interface.py. */
typedef struct {
    const float *logits, *biases, *scales;
    int32_t *chosen; /* [rows][per_row], as are the weights */
    float *weights;
    int logits_stride, experts, per_row, sigmoid, normalise;
    float epsilon;
    int groups, kept_groups;
} Route;

typedef struct {
    const int32_t *chosen;
    int32_t *counts, *rows, *slots; /* [experts], and then two of [experts][max_rows] */
    int experts, per_row, max_rows;
} GroupRows;

/* One expert's rows, into a matrix of their own or back. On the other side, slots are `slot_width` apart. */
typedef struct {
    float *own, *all;
    const int32_t *rows, *slots;
    int own_stride, all_stride, width, slot_width, back;
} MovePairs;

typedef struct {
    const float *x, *weights;
    float *out;
    int x_stride, out_stride, width, per_row, add;
} Mix;

typedef struct {
    const int32_t *tokens;
    int32_t *out;
    int start, stop;
} OwnTokens;

typedef struct {
    const float *received; /* [ranks][the rows of this run][stride] */
    const int32_t *bounds, *tokens;
    float *out;
    int stride, out_stride, width, ranks, add;
} Assemble;

/* These four are mirrored, field for field, in batch.py, sampler.py and drafting.py. Starts are places in the words. */
typedef struct {
    double temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    uint64_t seed;
    int64_t top_k, prompt_length;
    int64_t has_penalties;
    int64_t bias_start, bias_count; /* that many tokens, then as many floats */
    int64_t ban_until;              /* the first position at which a reply may end */
    int64_t top_logprobs;           /* -1 for no log-probabilities at all */
    /* Each position from masked_from up to masked_until has a mask: a bit for each token, in whole words. It stands in
     * for any ban. */
    int64_t mask_start, masked_from, masked_until;
    int64_t processed_logprobs;
} SampleSettings;

typedef struct {
    int32_t token; /* -1 if the logits are not usable */
    int32_t kept;
    float margin, logprob;
    int32_t top_tokens[MAX_TOP_LOGPROBS];
    float top_logprobs[MAX_TOP_LOGPROBS];
    int32_t runner_up;
} SampleResult;

typedef struct {
    int32_t slot, last_slot; /* in the drafts */
    float chance, min_chance;
} Chain;

typedef struct {
    int32_t token;
    float chance;
    int32_t runner_up;
} Draft;

/* See InputBatch in batch.py. */
typedef struct {
    int32_t *row_count, *logit_count, *draw_count, *tokens, *lanes, *positions, *extra_pages;
    int32_t *wanted, *draw_lanes, *draw_positions;
    const SampleSettings *settings;
    Chain *chains;
    SampleResult *results;
    const int32_t *words;
} Batch;

typedef struct {
    int32_t *words;
} CopyWords;

typedef struct {
    char *data; /* [layers][pages][page_bytes] */
    const int32_t *pairs;
    int layers, pages, page_bytes;
} CopyPages;

typedef struct {
    Batch batch;
    int32_t *token_pages;
} StoreTokens;

typedef struct {
    Batch batch;
    const float *logits;
    int logits_stride, vocabulary;
    const int32_t *token_pages, *bans;
    int ban_count;
    int32_t *trace; /* [rows][vocabulary], or NULL */
} Sample;

typedef struct {
    Batch batch;
    Draft *drafts;
    float doubt, decay;
    const float *confidences; /* or NULL */
    int confidences_stride;
    int32_t *carried; /* [3][max_rows], or NULL */
    int max_rows;
} Advance;

/* See TapTensors in interface.py. */
enum { NORM_NONE, NORM_EACH, NORM_TOGETHER };

typedef struct {
    int32_t layer, fusion, norm;
    float epsilon;
    int32_t taps;
} TapSlot;

typedef struct {
    const int32_t *count, *row_fusions;
    const TapSlot *slots;
    float *inputs, *sums, *mean_squares;
    int slot_count, max_rows, width, stride, squares_stride;
} Taps;

typedef struct {
    Taps taps;
    const float *x;
    int x_stride, layer;
} Tap;

typedef struct {
    Taps taps;
    uint16_t *out;
} Narrow;

typedef struct {
    const int32_t *words, *start;
    float *out;
    int out_stride, width;
} Widen;

typedef struct {
    const float *x;
    const int32_t *columns;
    float *out;
    int x_stride, out_stride, width;
} Expand;

typedef struct {
    const float *x, *changes, *bases;
    float *out;
    int x_stride, changes_stride, out_stride, width, taps, group, block_size, add;
} ConvolveBlocks;

typedef struct {
    float *x;
    int stride, width, count;
} KeepBest;

typedef struct Isa Isa;

/* What one run of one operation sees. */
typedef struct {
    const void *op;
    const Isa *isa;
    Pool *pool;
    int rows;
    char *shared;  /* scratch for all threads */
    char *private; /* scratch of `private_bytes` for each thread */
    size_t private_bytes;
} Run;

typedef void (*Kernel)(const Run *run);

static inline void *private_scratch(const Run *run, int thread) { return run->private + thread * run->private_bytes; }

/* The kernels that are compiled once for each instruction set. */
struct Isa {
    const char *name;
    Kernel matmul, embed, embed_quantized, norm, rotate_store, attention;
    Kernel gate, soft_cap, store_rows, convolve, delta_gates, delta_rule, route;
    Kernel rotate_rows, latent_attention, fp4_matmul, adapt;
    Task quantize; /* of a Quantization */
    /* `count` is a multiple of GROUP in both. */
    float (*maximum)(const float *x, int count); /* NaN if any element is */
    float (*exponentiate)(const float *x, int count, float shift, float scale, float *out); /* returns the sum */
    Kernel integer_matmul, compressed_matmul, embed_compressed;
};

/* Whether this processor reads memory fastest with prefetches into L1, as Zen 5 does. It changes no bit. */
extern bool prefers_l1;

extern const Isa isa_amx, isa_dots, isa_vnni, isa_avx512, isa_avx2, isa_portable;

typedef struct {
    int first_row, first_query, queries;
} QueryTile;

static inline int score_stride(const Attention *op) { return (op->cache.most_pages + TILE_PAGES) * PAGE_TOKENS; }

void pack_matrix(Pool *pool, const Matrix *matrix, const void *source, int columns);
/* These three only WITH_DOT_SETS. */
void compress(Pool *pool, const Compression *job);
void vnni_matmul(const Run *run);
void amx_integer_matmul(const Run *run);

void copy_words(const Run *run);
void copy_pages(const Run *run);
void store_tokens(const Run *run);
void gather(const Run *run);
void scale_rows(const Run *run);
void group_rows(const Run *run);
void move_pairs(const Run *run);
void own_tokens(const Run *run);
void assemble(const Run *run);
void mix_experts(const Run *run);
void angles(const Run *run);
void sample(const Run *run);
void advance(const Run *run);
void tap(const Run *run);
void narrow_features(const Run *run);
void widen_features(const Run *run);
void expand(const Run *run);
void convolve_blocks(const Run *run);
void keep_best(const Run *run);
size_t sample_scratch_bytes(int vocabulary);
uint64_t noise_bits(uint64_t seed, uint64_t position, uint64_t token);
double gumbel(uint64_t bits);
