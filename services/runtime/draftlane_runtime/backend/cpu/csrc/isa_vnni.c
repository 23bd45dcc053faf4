/* Integer matmuls on a processor's own instructions for them. */
#include "ops.h"

#if defined(WITH_DOT_SETS)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#define LANES 16
#define TILE_ROWS 12
#define FMA _mm512_fmadd_ps
#define FROM_HALVES(from) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from)))
/* With the intrinsics, GCC copies every sum to another register and back. */
#define DOT(name, dot, codes, inputs) ({ __asm__(name " %2, %1, %0" : "+v"(dot) : "v"(codes), "v"(inputs)); dot; })
#define DOT_QUADS(...) DOT("vpdpbusd", __VA_ARGS__)
#define DOT_PAIRS(...) DOT("vpdpwssd", __VA_ARGS__)

#if defined(__clang__)
#pragma clang attribute push(                                                                                          \
    __attribute__((target("avx512f,avx512dq,avx512vl,fma,avx512bw,avx512vnni,amx-tile,amx-int8"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512vl,fma,avx512bw,avx512vnni,amx-tile,amx-int8")
#endif

#include "integer_amx.h"

void vnni_matmul(const Run *run) { multiply_integers(run, multiply_integer_tiles); }

void amx_integer_matmul(const Run *run) {
    const bool pays = ((const Matmul *)run->op)->weight.dtype == QUADS && run->rows >= LEAST_AMX_ROWS;
    multiply_integers(run, pays ? multiply_integer_amx : multiply_integer_tiles);
}

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
