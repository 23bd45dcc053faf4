/* The Python binding. Tensors arrive as addresses: kernels.py checks their shapes and keeps them alive. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fenv.h>

#include "program.h"

static int address(PyObject *number, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static int handle(PyObject *capsule, void *pointer) {
    return !!(*(void **)pointer = PyCapsule_GetPointer(capsule, NULL));
}

static int matrix(PyObject *tuple, void *pointer) {
    Matrix *m = pointer;
    return PyArg_ParseTuple(tuple, "O&iiiO&iiO&O&O&O&iiii", address, &m->data, &m->dtype, &m->panels, &m->depth, address,
                            &m->starts, &m->dotted, &m->block, address, &m->scales, address, &m->zeros, address,
                            &m->order, address, &m->factors, &m->scale_dtype, &m->group, &m->input_limit, &m->rotated);
}

static int cache(PyObject *tuple, void *pointer) {
    Cache *c = pointer;
    return PyArg_ParseTuple(tuple, "O&iiiO&iO&O&O&O&", address, &c->data, &c->dtype, &c->kv_heads, &c->head_dim, address,
                            &c->page_tables, &c->most_pages, address, &c->lanes, address, &c->positions, address,
                            &c->extra_pages, address, &c->page_lists);
}

static int batch(PyObject *tuple, void *pointer) {
    Batch *b = pointer;
    return PyArg_ParseTuple(tuple, "O&O&O&O&O&O&O&O&O&O&O&O&O&O&", address, &b->row_count, address, &b->logit_count,
                            address, &b->draw_count, address, &b->tokens, address, &b->lanes, address, &b->positions,
                            address, &b->extra_pages, address, &b->wanted, address, &b->draw_lanes, address,
                            &b->draw_positions, address, &b->settings, address, &b->chains, address, &b->results,
                            address, &b->words);
}

static int taps(PyObject *tuple, void *pointer) {
    Taps *t = pointer;
    return PyArg_ParseTuple(tuple, "O&O&O&O&O&O&iiiii", address, &t->count, address, &t->row_fusions, address, &t->slots,
                            address, &t->inputs, address, &t->sums, address, &t->mean_squares, &t->slot_count,
                            &t->max_rows, &t->width, &t->stride, &t->squares_stride);
}

static void drop_pool(PyObject *capsule) { pool_destroy(PyCapsule_GetPointer(capsule, NULL)); }

static void drop_program(PyObject *capsule) {
    Program *program = PyCapsule_GetPointer(capsule, NULL);
    program_clear(program);
    free(program);
}

#define FUNCTION(name) static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)
#define PARSE(...) if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL

FUNCTION(instruction_sets) {
    PARSE("");
    PyObject *names = PyList_New(0);
    for (int index = 0; names && supported_isa(index); index++) {
        PyObject *name = PyUnicode_FromString(supported_isa(index)->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

FUNCTION(create_pool) {
    int threads;
    PARSE("i", &threads);
    Pool *pool = threads > 0 ? pool_create(threads) : NULL;
    if (!pool) return PyErr_Format(PyExc_OSError, "cannot start %d threads", threads);
    return PyCapsule_New(pool, NULL, drop_pool);
}

FUNCTION(create_program) {
    Program fields = {0};
    int isa;
    PARSE("O&iiO&", handle, &fields.pool, &isa, &fields.max_rows, address, &fields.rows);
    if (!(fields.isa = supported_isa(isa))) return PyErr_Format(PyExc_ValueError, "no instruction set %d", isa);
    Program *program = malloc(sizeof *program);
    if (!program) return PyErr_NoMemory();
    *program = fields;
    return PyCapsule_New(program, NULL, drop_program);
}

/* The GIL is released once for the whole call, so that no Python thread can come between two of its programs. */
FUNCTION(run) {
    PyObject *programs;
    void *destination;
    Py_buffer upload;
    PARSE("O!O&y*", &PyTuple_Type, &programs, address, &destination, &upload);
    memcpy(destination, upload.buf, upload.len);
    PyBuffer_Release(&upload);
    const Py_ssize_t count = PyTuple_GET_SIZE(programs);
    Program *list[count + 1];
    for (Py_ssize_t index = 0; index < count; index++)
        if (!handle(PyTuple_GET_ITEM(programs, index), &list[index])) return NULL;
    Py_ssize_t done = 0;
    struct timespec start, end;
    Py_BEGIN_ALLOW_THREADS
    clock_gettime(CLOCK_MONOTONIC, &start);
    while (done < count && program_run(list[done])) done++;
    clock_gettime(CLOCK_MONOTONIC, &end);
    Py_END_ALLOW_THREADS
    if (done < count)
        return PyErr_Format(PyExc_ValueError, "%d rows, in a program for at most %d", *list[done]->rows,
                            list[done]->max_rows);
    return PyFloat_FromDouble((end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6);
}

FUNCTION(pack) {
    Pool *pool;
    Matrix packed;
    void *source;
    int columns;
    PARSE("O&O&O&i", handle, &pool, matrix, &packed, address, &source, &columns);
    Py_BEGIN_ALLOW_THREADS
    pack_matrix(pool, &packed, source, columns);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

FUNCTION(quantize) {
    Pool *pool;
    Quantization job;
    int isa, outputs;
    PARSE("O&iO&iiiiO&O&", handle, &pool, &isa, address, &job.weights, &job.dtype, &outputs, &job.depth, &job.block,
          address, &job.codes, address, &job.scales);
    if (!supported_isa(isa)) return PyErr_Format(PyExc_ValueError, "no instruction set %d", isa);
    Py_BEGIN_ALLOW_THREADS
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    pool_for(pool, outputs, supported_isa(isa)->quantize, &job);
    fesetenv(&callers);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

FUNCTION(compress) {
    Pool *pool;
    Matrix kblocks;
    Compression job = {.kblocks = &kblocks};
    PARSE("O&O&O&O&", handle, &pool, matrix, &kblocks, address, &job.starts, address, &job.out);
#if defined(WITH_DOT_SETS)
    Py_BEGIN_ALLOW_THREADS
    compress(pool, &job);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
#else
    return PyErr_Format(PyExc_NotImplementedError, "these kernels were built without bf16 instructions");
#endif
}

FUNCTION(noise_bits) {
    unsigned long long seed, position, token;
    PARSE("KKK", &seed, &position, &token);
    return PyLong_FromUnsignedLongLong(noise_bits(seed, position, token));
}

FUNCTION(gumbel) {
    unsigned long long bits;
    PARSE("K", &bits);
    return PyFloat_FromDouble(gumbel(bits));
}

/* Each of the following parses a program and one operation's fields, and appends that operation. */
#define PARSE_OP(name, format, ...)                                                                                    \
    Program *program;                                                                                                  \
    Step step;                                                                                                         \
    typeof(step.op.name) *op = &step.op.name;                                                                          \
    PARSE("O&" format, handle, &program, __VA_ARGS__)

static PyObject *append(Program *program, Step *step, Kernel kernel, size_t shared_bytes, size_t private_bytes) {
    step->kernel = kernel;
    return program_add(program, step, shared_bytes, private_bytes) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

FUNCTION(copy_words) {
    PARSE_OP(copy_words, "O&", address, &op->words);
    return append(program, &step, copy_words, 0, 0);
}

FUNCTION(copy_pages) {
    PARSE_OP(copy_pages, "O&O&iii", address, &op->data, address, &op->pairs, &op->layers, &op->pages, &op->page_bytes);
    return append(program, &step, copy_pages, 0, 0);
}

FUNCTION(store_tokens) {
    PARSE_OP(store_tokens, "O&O&", batch, &op->batch, address, &op->token_pages);
    return append(program, &step, store_tokens, 0, 0);
}

FUNCTION(matmul) {
    PARSE_OP(matmul, "O&O&O&iO&iiO&O&i", matrix, &op->weight, address, &op->bias, address, &op->x, &op->x_stride,
             address, &op->out, &op->out_stride, &op->epilogue, address, &op->row_adapters, address, &op->changes,
             &op->changes_stride);
    size_t column_bytes = round_up(program->max_rows + GROUP, GROUP) * sizeof(float); /* tiles may pad the rows */
    const Isa *isa = program->isa;
    const int dtype = op->weight.dtype;
    Kernel kernel = dtype < COMPRESSED ? isa->matmul : isa->compressed_matmul;
    if (dtype >= QUADS) kernel = dtype < MXFP4 ? isa->integer_matmul : isa->fp4_matmul;
    return append(program, &step, kernel, stored_depth(&op->weight) * column_bytes,
                  MAX_GROUP_PANELS * PANEL * column_bytes);
}

FUNCTION(adapt) {
    PARSE_OP(adapt, "O&O&O&O&O&iO&iiiiii", address, &op->pool, address, &op->row_adapters, address, &op->first_entry,
             address, &op->strips, address, &op->x, &op->x_stride, address, &op->changes, &op->changes_stride,
             &op->inputs, &op->layers, &op->strip_count, &op->max_rank, &op->gated);
    const size_t low_bytes = (size_t)program->max_rows * op->layers * op->max_rank * sizeof(float);
    return append(program, &step, program->isa->adapt, low_bytes, round_up(op->inputs, GROUP) * sizeof(float));
}

FUNCTION(embed) {
    PARSE_OP(embed, "O&O&O&ii", matrix, &op->table, address, &op->tokens, address, &op->out, &op->out_stride, &op->add);
    const Isa *isa = program->isa;
    const Kernel whole = op->table.dtype == COMPRESSED ? isa->embed_compressed : isa->embed;
    return append(program, &step, op->table.scales ? isa->embed_quantized : whole, 0, 0);
}

FUNCTION(gather) {
    PARSE_OP(gather, "O&iO&O&ii", address, &op->x, &op->x_stride, address, &op->indices, address, &op->out,
             &op->out_stride, &op->width);
    return append(program, &step, gather, 0, 0);
}

FUNCTION(scale) {
    PARSE_OP(scale, "O&iif", address, &op->x, &op->stride, &op->width, &op->factor);
    return append(program, &step, scale_rows, 0, 0);
}

FUNCTION(norm) {
    PARSE_OP(norm, "O&iO&O&O&iiifii", address, &op->x, &op->x_stride, address, &op->weight, address, &op->bias, address,
             &op->out, &op->out_stride, &op->width, &op->segments, &op->epsilon, &op->add, &op->weight_stride);
    return append(program, &step, program->isa->norm, 0, 0);
}

FUNCTION(angles) {
    PARSE_OP(angles, "O&O&O&if", address, &op->positions, address, &op->frequencies, address, &op->out, &op->pairs,
             &op->scale);
    return append(program, &step, angles, 0, 0);
}

FUNCTION(rotate_store) {
    PARSE_OP(rotate_store, "O&O&iO&iiO&ii", cache, &op->cache, address, &op->qkv, &op->qkv_stride, address, &op->angles,
             &op->heads, &op->pairs, address, &op->query_scales, &op->period, &op->stores);
    return append(program, &step, program->isa->rotate_store, 0, 0);
}

FUNCTION(attention) {
    PARSE_OP(attention, "O&O&iO&iiifO&", cache, &op->cache, address, &op->qkv, &op->qkv_stride, address, &op->out,
             &op->out_stride, &op->heads, &op->window, &op->scale, address, &op->sinks);
    size_t tiles = (size_t)program->max_rows * ceil_div(op->heads / op->cache.kv_heads, TILE_QUERIES);
    /* A block's queries, sums and scores, and the pages that it has widened. A tile needs less. */
    const size_t dim = round_up(op->cache.head_dim, GROUP);
    const size_t floats = MAX_BLOCK_QUERIES * (2 * dim + score_stride(op)) + BLOCK_PAGES * PAGE_TOKENS * dim;
    return append(program, &step, program->isa->attention, tiles * sizeof(QueryTile), floats * sizeof(float));
}

FUNCTION(rotate) {
    PARSE_OP(rotate, "O&iO&O&iiii", address, &op->x, &op->x_stride, address, &op->angles, address, &op->out,
             &op->out_stride, &op->width, &op->pairs, &op->interleaved);
    return append(program, &step, program->isa->rotate_rows, 0, 0);
}

FUNCTION(latent_attention) {
    PARSE_OP(latent_attention, "O&iO&iO&iO&iiiif", cache, &op->cache, &op->stride, address, &op->queries,
             &op->queries_stride, address, &op->rotary_queries, &op->rotary_stride, address, &op->out, &op->out_stride,
             &op->heads, &op->latent_dim, &op->rotary_dim, &op->scale);
    /* GROUP heads' queries, sums and scores, and one page in fp32. */
    const size_t floats = GROUP * (3 * (size_t)op->stride + (size_t)op->cache.most_pages * PAGE_TOKENS);
    return append(program, &step, program->isa->latent_attention, 0, floats * sizeof(float));
}

FUNCTION(gate) {
    PARSE_OP(gate, "O&iO&iO&iiii", address, &op->x, &op->x_stride, address, &op->gates, &op->gates_stride, address,
             &op->out, &op->out_stride, &op->width, &op->activation, &op->has_one_gate);
    return append(program, &step, program->isa->gate, 0, 0);
}

FUNCTION(soft_cap) {
    PARSE_OP(scale, "O&iif", address, &op->x, &op->stride, &op->width, &op->factor);
    return append(program, &step, program->isa->soft_cap, 0, 0);
}

FUNCTION(store_rows) {
    PARSE_OP(store_rows, "O&iO&ii", cache, &op->cache, &op->stride, address, &op->x, &op->x_stride, &op->width);
    return append(program, &step, program->isa->store_rows, 0, round_up(op->width, GROUP) * sizeof(uint16_t));
}

FUNCTION(convolve) {
    PARSE_OP(convolve, "O&iO&iO&O&O&iiii", cache, &op->cache, &op->stride, address, &op->x, &op->x_stride, address,
             &op->weight, address, &op->bias, address, &op->out, &op->out_stride, &op->taps, &op->width, &op->silu);
    return append(program, &step, program->isa->convolve, 0, 0);
}

FUNCTION(delta_gates) {
    PARSE_OP(delta_gates, "O&iO&O&O&iii", address, &op->x, &op->x_stride, address, &op->rates, address, &op->biases,
             address, &op->out, &op->out_stride, &op->heads, &op->has_strengths);
    return append(program, &step, program->isa->delta_gates, 0, 0);
}

FUNCTION(delta_rule) {
    PARSE_OP(delta_rule, "O&iO&iO&O&iO&iiiiiiiO&", cache, &op->cache, &op->stride, address, &op->gates, &op->gates_stride,
             address, &op->states, address, &op->x, &op->x_stride, address, &op->out, &op->out_stride, &op->key_heads,
             &op->value_heads, &op->key_dim, &op->value_dim, &op->padded_dim, &op->erases, address, &op->skips);
    /* A head's state, and a chunk's changes, keys and transposed keys. */
    const size_t floats = (size_t)op->key_dim * op->padded_dim + PAGE_TOKENS * (op->padded_dim + 2 * op->key_dim);
    return append(program, &step, program->isa->delta_rule, 0, floats * sizeof(float));
}

FUNCTION(route) {
    PARSE_OP(route, "O&iO&O&O&O&iiiifii", address, &op->logits, &op->logits_stride, address, &op->biases, address,
             &op->scales, address, &op->chosen, address, &op->weights, &op->experts, &op->per_row, &op->sigmoid,
             &op->normalise, &op->epsilon, &op->groups, &op->kept_groups);
    return append(program, &step, program->isa->route, 0, 2 * round_up(op->experts, GROUP) * sizeof(float));
}

FUNCTION(group_rows) {
    PARSE_OP(group_rows, "O&O&O&O&iii", address, &op->chosen, address, &op->counts, address, &op->rows, address,
             &op->slots, &op->experts, &op->per_row, &op->max_rows);
    return append(program, &step, group_rows, 0, 0);
}

FUNCTION(section) {
    PARSE_OP(section, "O&i", address, &op->rows, &op->steps);
    return append(program, &step, NULL, 0, 0);
}

FUNCTION(move_pairs) {
    PARSE_OP(move_pairs, "O&iO&iO&O&iii", address, &op->own, &op->own_stride, address, &op->all, &op->all_stride, address,
             &op->rows, address, &op->slots, &op->width, &op->slot_width, &op->back);
    return append(program, &step, move_pairs, 0, 0);
}

FUNCTION(own_tokens) {
    PARSE_OP(own_tokens, "O&O&ii", address, &op->tokens, address, &op->out, &op->start, &op->stop);
    return append(program, &step, own_tokens, 0, 0);
}

FUNCTION(assemble) {
    PARSE_OP(assemble, "O&iO&O&O&iiii", address, &op->received, &op->stride, address, &op->bounds, address, &op->tokens,
             address, &op->out, &op->out_stride, &op->width, &op->ranks, &op->add);
    return append(program, &step, assemble, 0, 0);
}

FUNCTION(count_steps) {
    Program *program;
    PARSE("O&", handle, &program);
    return PyLong_FromLong(program->count);
}

/* For a program with collectives between its steps. Returns the row count. */
FUNCTION(run_steps) {
    Program *program;
    int first, end;
    PARSE("O&ii", handle, &program, &first, &end);
    if (first < 0 || first > end || end > program->count) return PyErr_Format(PyExc_ValueError, "no such steps");
    Program part = *program;
    part.steps += first, part.count = end - first;
    bool has_run;
    Py_BEGIN_ALLOW_THREADS
    has_run = program_run(&part);
    Py_END_ALLOW_THREADS
    return has_run ? PyLong_FromLong(*part.rows) : PyErr_Format(PyExc_ValueError, "too many rows");
}

FUNCTION(mix) {
    PARSE_OP(mix, "O&iO&O&iiii", address, &op->x, &op->x_stride, address, &op->weights, address, &op->out,
             &op->out_stride, &op->width, &op->per_row, &op->add);
    return append(program, &step, mix_experts, 0, op->width * sizeof(float));
}

FUNCTION(sample) {
    PARSE_OP(sample, "O&O&iiO&O&iO&", batch, &op->batch, address, &op->logits, &op->logits_stride, &op->vocabulary,
             address, &op->token_pages, address, &op->bans, &op->ban_count, address, &op->trace);
    return append(program, &step, sample, 0, sample_scratch_bytes(op->vocabulary));
}

FUNCTION(advance) {
    PARSE_OP(advance, "O&O&ffO&iO&i", batch, &op->batch, address, &op->drafts, &op->doubt, &op->decay, address,
             &op->confidences, &op->confidences_stride, address, &op->carried, &op->max_rows);
    return append(program, &step, advance, 0, 0);
}

FUNCTION(tap) {
    PARSE_OP(tap, "O&O&ii", taps, &op->taps, address, &op->x, &op->x_stride, &op->layer);
    return append(program, &step, tap, 0, 0);
}

FUNCTION(narrow) {
    PARSE_OP(narrow, "O&O&", taps, &op->taps, address, &op->out);
    return append(program, &step, narrow_features, 0, 0);
}

FUNCTION(widen) {
    PARSE_OP(widen, "O&O&O&ii", address, &op->words, address, &op->start, address, &op->out, &op->out_stride, &op->width);
    return append(program, &step, widen_features, 0, 0);
}

FUNCTION(expand) {
    PARSE_OP(expand, "O&iO&O&ii", address, &op->x, &op->x_stride, address, &op->columns, address, &op->out,
             &op->out_stride, &op->width);
    return append(program, &step, expand, 0, 0);
}

FUNCTION(convolve_blocks) {
    PARSE_OP(convolve_blocks, "O&iO&iO&iO&iiiip", address, &op->x, &op->x_stride, address, &op->changes,
             &op->changes_stride, address, &op->out, &op->out_stride, address, &op->bases, &op->width, &op->taps,
             &op->group, &op->block_size, &op->add);
    return append(program, &step, convolve_blocks, 0, 0);
}

FUNCTION(keep_best) {
    PARSE_OP(keep_best, "O&iii", address, &op->x, &op->stride, &op->width, &op->count);
    return append(program, &step, keep_best, op->count * sizeof(float), 0);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(instruction_sets), METHOD(create_pool), METHOD(create_program), METHOD(run),      METHOD(pack),
    METHOD(noise_bits),       METHOD(gumbel),      METHOD(matmul),         METHOD(embed),    METHOD(gather),
    METHOD(norm),             METHOD(angles),      METHOD(rotate_store),   METHOD(attention), METHOD(sample),
    METHOD(advance),          METHOD(compress),    METHOD(copy_words),     METHOD(copy_pages),
    METHOD(store_tokens),     METHOD(tap),         METHOD(narrow),         METHOD(widen),    METHOD(expand),
    METHOD(quantize),         METHOD(scale),       METHOD(gate),           METHOD(soft_cap), METHOD(store_rows),
    METHOD(convolve),         METHOD(delta_gates), METHOD(delta_rule),     METHOD(route),    METHOD(group_rows),
    METHOD(section),          METHOD(move_pairs),  METHOD(mix),            METHOD(assemble), METHOD(own_tokens),
    METHOD(count_steps),      METHOD(run_steps),   METHOD(rotate),         METHOD(latent_attention),
    METHOD(convolve_blocks),  METHOD(keep_best),   METHOD(adapt),
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};

#define CONSTANT(name) PyModule_AddIntConstant(module, #name, name)

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (CONSTANT(KERNEL_VERSION) || CONSTANT(NOISE_VERSION) || CONSTANT(GROUP) || CONSTANT(PANEL) ||
                   CONSTANT(BF16) || CONSTANT(F16) || CONSTANT(F32) || CONSTANT(STORE) || CONSTANT(ADD) ||
                   CONSTANT(FP8) || CONSTANT(SWIGLU) || CONSTANT(GELU) || CONSTANT(KBLOCK_DEPTH) || CONSTANT(KBLOCKS) ||
                   CONSTANT(COMPRESSED) || CONSTANT(QUADS) || CONSTANT(PAIRS8) || CONSTANT(PAIRS4) ||
                   CONSTANT(DEPTH_BLOCK) || CONSTANT(MAX_INTEGER_BLOCK) || CONSTANT(QUANTIZED_VERSION) ||
                   CONSTANT(GEGLU) || CONSTANT(SQUARED_RELU) || CONSTANT(CLAMPED_SWIGLU) || CONSTANT(MXFP4) ||
                   CONSTANT(NVFP4)))
        Py_CLEAR(module);
    return module;
}
