"""What a target gives for training: its raw taps, and its top choices."""

from dataclasses import replace

import numpy as np
import torch

from draftlane_proto.fusion import Fusion
from draftlane_proto.messages import Outcome, Window
from draftlane_proto.sampling import Sampling
from draftlane_runtime.heads.weights import with_weights
from draftlane_target.service import TargetService
from tests.support.cluster import plain_entry
from tests.support.heads import WIDTH, as_floats
from tests.support.models import load, some_tokens

TOKENS = some_tokens(21)
TAPS = 2, 0, 1


def test_raw_taps_are_what_a_fusion_of_each_alone_gives_in_the_same_pass(tiny, device):
    verifier = TargetService(load(tiny, device=device, head_bytes=None, max_rows=128)).verifier
    raw = Fusion(hidden_size=WIDTH, num_layers=2, taps=TAPS).as_raw()
    fusions = [*(with_weights(replace(raw, taps=(tap,), is_raw=False), torch.eye(WIDTH)) for tap in TAPS), (raw, b"")]
    for fusion, weights in fusions:
        verifier.fusions.put(fusion, [weights])
    windows = [
        Window(plain_entry(str(index), TOKENS, salt=bytes([index])), True, fusion_digest=digest, want_digests=True)
        for index, digest in enumerate([*(fusion.digest for fusion, _ in fusions), ""])
    ]
    *alone, together, plain = verifier.step(windows)[0]
    expected = torch.cat([as_floats(each.features).view(len(TOKENS), WIDTH) for each in alone], 1)
    assert torch.equal(as_floats(together.features), expected.flatten())
    assert (together.digests, bool(expected.any())) == (plain.digests, True)


def test_choices_are_the_top_logprobs_and_change_nothing_that_the_lane_asked_for(tiny, device):
    verifier = TargetService(load(tiny, device=device)).verifier

    def verdict(key, choices, drafts=(), **sampling):
        entry = replace(plain_entry(key, TOKENS), sampling=Sampling(temperature=1, seed=5, **sampling))
        return verifier.step([Window(entry, True, drafts, choices=choices)])[0][0]

    drafts = verdict("a", 0).tokens
    expected = verdict("b", 0, drafts, logprobs=16)
    for key, logprobs in (("c", None), ("d", 2), ("e", 20)):
        found = verdict(key, 16, drafts, logprobs=logprobs)
        words = np.frombuffer(found.choices, np.int32).reshape(2, 2, 16)
        rows = [tuple(zip(ids.tolist(), each.view(np.float32).tolist(), strict=True)) for ids, each in words]
        assert rows == [each.top for each in expected.logprobs]
        assert replace(found, choices=b"") == verdict(key * 2, 0, drafts, logprobs=logprobs)
    assert verdict("f", 21).status.outcome is Outcome.INVALID
