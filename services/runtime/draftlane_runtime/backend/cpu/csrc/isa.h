/* The body that every instruction set shares. Its includer defines ISA, ISA_NAME, LANES and TILE_ROWS. */
#include "adapters.h"
#include "attention.h"
#include "latent_attention.h"
#include "matmul.h"
#include "matmul_fp4.h"
#include "matmul_integer.h"
#include "norm.h"
#include "quantized_rows.h"
#include "recurrent.h"
#include "routing.h"

static void integer_matmul(const Run *run) { multiply_integers(run, multiply_integer_tiles); }

#define COMMON_KERNELS                                                                                                 \
    matmul, embed, embed_quantized, norm, rotate_store, attention, gate, soft_cap, store_rows, convolve, delta_gates,   \
        delta_rule, route, rotate_rows, latent_attention, fp4_matmul, adapt, quantize_weights, maximum, exponentiate

const Isa ISA = {ISA_NAME, COMMON_KERNELS, integer_matmul};
