#define ISA isa_portable
#define ISA_NAME "portable"
#define LANES 4
#define TILE_ROWS 6

#include "isa.h"
