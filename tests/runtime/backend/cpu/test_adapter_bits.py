import hashlib

import torch

from draftlane_runtime.backend.cpu.kernels import instruction_sets
from tests.support.adapters import POOL, adapted_logits, place_adapters, save_adapter
from tests.support.models import load, some_tokens

# If this changes, so must the fingerprints of adapters.
PINNED = "8019543ce7ad90ae"


def test_every_instruction_set_and_thread_count_gives_the_pinned_bits(tmp_path, tiny):
    dtypes = torch.bfloat16, torch.float16, torch.float32
    folders = [save_adapter(tmp_path / str(seed), tiny, seed, dtype=dtype) for seed, dtype in enumerate(dtypes)]
    for number, name in enumerate(instruction_sets()):
        model = load(tiny, instruction_set=name, threads=1 + number % 3, cpu_arithmetic="fp32", **POOL)
        logits = torch.cat([adapted_logits(model, some_tokens(20), each) for each in place_adapters(model, *folders)])
        assert hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:16] == PINNED, name
