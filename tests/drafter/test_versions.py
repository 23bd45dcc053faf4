"""A head's versions: each drafts as a head with those weights would, and changes nothing for any other."""

import gc
import hashlib
import weakref
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from draftlane_drafter.versions import Versions
from draftlane_host.service import NotNowError
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.messages import Outcome
from tests.support.heads import Pair, head_tensors, save_head, speculators_config, write_head
from tests.support.learning import as_version
from tests.support.models import load_head, some_tokens

TOKENS = some_tokens(40)
FIXED = "fc.weight", "embed_tokens.weight", "t2d"


def other_weights(architecture="dspark", seed=1):
    tensors = head_tensors(architecture, 2, reduced=True, seed=seed)
    return {name: each for name, each in tensors.items() if name not in FIXED}


def put(versions, tensors):
    digest, content = as_version(tensors)
    versions.put(digest, [content[:1000], content[1000:]], nullcontext)
    return digest


@pytest.mark.parametrize("architecture", ["dspark", "eagle3"])
def test_a_version_drafts_as_its_own_head_would_beside_the_first_and_shares_no_page(
    architecture, device, tiny, tmp_path
):
    changed = other_weights(architecture)
    changed["d2t"] = changed["d2t"].index_fill(0, torch.tensor([0]), 1)
    whole = head_tensors(architecture, 2, reduced=True) | changed
    alone = Pair(
        tiny,
        write_head(tmp_path / "whole", speculators_config(architecture, (0, 1), reduced=True), whole),
        device=device,
    )
    pair = Pair(tiny, save_head(tmp_path / "first", architecture, reduced=True), device=device)
    features = pair.features(TOKENS)
    expected = [each.head.propose([each.hold(TOKENS, 3, features, key="a")])[0] for each in (alone, pair)]
    digest = put(pair.head.versions, changed)
    learnt, first, missing = pair.head.propose(
        [
            replace(pair.hold(TOKENS, 3, features, key=key), version=v)
            for key, v in zip("bcd", (digest, "", "0" * 64), strict=True)
        ]
    )
    assert expected[0].tokens != expected[1].tokens
    assert [(each.tokens, each.chances) for each in (learnt, first)] == [
        (each.tokens, each.chances) for each in expected
    ]
    assert [pair.head.lanes._lanes[key].cached_tokens for key in "bc"] == [0, 32]
    assert missing.status.outcome is Outcome.VERSION_MISSING


def test_a_corrupt_version_is_refused_with_its_cause(tiny, heads):
    versions = Versions(load_head(heads["dspark"], tiny), float)
    good = other_weights()
    for change, cause in (
        ({"norm.weight": good["norm.weight"] * torch.nan}, "norm.weight is not finite"),
        ({"norm.weight": torch.ones(3)}, "has shape"),
        ({"fc.weight": torch.ones(72, 144)}, "fc.weight, which no version"),
        ({"d2t": good["d2t"] + 500}, "distinct tokens"),
        ({"padding": torch.ones(2**22)}, "far larger"),
    ):
        with pytest.raises(InvalidRequestError, match=cause):
            put(versions, good | change)
    digest, content = as_version(good)
    with pytest.raises(InvalidRequestError, match="does not match its digest"):
        versions.put(digest, [content[:-1]], nullcontext)
    with pytest.raises(InvalidRequestError, match="does not suit"):
        versions.put(hashlib.sha256(b"text").hexdigest(), [b"text"], nullcontext)
    assert versions.digests == []


def test_only_an_idle_version_gives_way_and_its_memory_is_freed(tiny, heads):
    now = [0.0]
    versions = Versions(load_head(heads["dspark"], tiny, max_versions=2), lambda: now[0])
    used, idle = (put(versions, other_weights(seed=seed)) for seed in (1, 2))
    program = weakref.ref(versions.use(idle).first_step)
    with pytest.raises(NotNowError, match="--max-versions"):
        put(versions, other_weights(seed=3))
    now[0] = 60
    versions.use(used)
    later = put(versions, other_weights(seed=3))
    gc.collect()
    assert (versions.digests, program()) == ([used, later], None)
