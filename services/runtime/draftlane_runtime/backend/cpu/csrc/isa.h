/* The body that every instruction set shares. Its includer defines ISA, ISA_NAME, LANES and TILE_ROWS. */
#include "attention.h"
#include "matmul.h"
#include "norm.h"

const Isa ISA = {ISA_NAME, matmul, embed, norm, rotate_store, attention, maximum, exponentiate};
