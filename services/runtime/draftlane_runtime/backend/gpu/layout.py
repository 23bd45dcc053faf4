"""Where each field lies in the tables that the host fills: see batch.py and sampler.py."""

from draftlane_proto.fusion import TapNorm
from draftlane_proto.sampling import MAX_TOP_LOGPROBS
from draftlane_runtime.backend.batch import CHAIN, RESULT, SETTINGS, TAP_SLOT
from draftlane_runtime.backend.gpu.launch import tl
from draftlane_runtime.cache import pages

PAGE_TOKENS = tl.constexpr(pages.PAGE_TOKENS)

# In 64-bit words.
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, SEED = map(tl.constexpr, range(7))
TOP_K, PROMPT_LENGTH, HAS_PENALTIES, BIAS_START, BIAS_COUNT, BAN_UNTIL, TOP_LOGPROBS = map(tl.constexpr, range(7, 14))
MASK_START, MASKED_FROM, MASKED_UNTIL, PROCESSED_LOGPROBS = map(tl.constexpr, range(14, 18))
SETTINGS_SIZE = tl.constexpr(SETTINGS.size // 8)

# In 32-bit words.
TOKEN, KEPT, MARGIN, LOGPROB, TOP_TOKENS = map(tl.constexpr, range(5))
TOP_VALUES = tl.constexpr(4 + MAX_TOP_LOGPROBS)
RUNNER_UP = tl.constexpr(4 + 2 * MAX_TOP_LOGPROBS)
RESULT_SIZE = tl.constexpr(RESULT.itemsize // 4)
SLOT, LAST_SLOT, CHANCE, MIN_CHANCE = map(tl.constexpr, range(4))
CHAIN_SIZE = tl.constexpr(CHAIN.size // 4)
TAP_LAYER, TAP_FUSION, TAP_NORM, TAP_EPSILON, TAP_COUNT = map(tl.constexpr, range(5))
TAP_SLOT_SIZE = tl.constexpr(TAP_SLOT.size // 4)
NORM_EACH = tl.constexpr(int(TapNorm.EACH))
NORM_TOGETHER = tl.constexpr(int(TapNorm.TOGETHER))
