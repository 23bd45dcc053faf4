from dataclasses import replace

import pytest
import torch

from draftlane_proto.fusion import Features
from draftlane_proto.messages import Hold, Outcome, Window
from draftlane_proto.sampling import Sampling
from tests.support.heads import ARCHITECTURES, BLOCK, KEPT, WIDTH, Pair, part, save_head
from tests.support.models import same_bits, save_model, some_tokens

TOKENS = some_tokens(70)
DEPTH = BLOCK - 1


@pytest.fixture(params=ARCHITECTURES)
def pair(request, tiny, heads):
    return Pair(tiny, heads[request.param])


def drafts(chain):
    return chain.status.outcome, chain.tokens, chain.chances, chain.runners_up


def alone(pair, tokens, depth=DEPTH, features=None):
    (chain,) = pair.head.propose([pair.hold(tokens, depth, features)])
    return chain


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("max_rows", [BLOCK, 11, 256])
def test_a_chain_does_not_depend_on_its_neighbours_or_on_how_rows_are_split(tiny, heads, architecture, max_rows):
    roomy, pair = (Pair(tiny, heads[architecture], max_rows=rows) for rows in (256, max_rows))
    lanes = [(some_tokens(length, seed=length), depth) for length, depth in ((33, 1), (2, 4), (17, 0), (48, 3), (9, 2))]
    chains = pair.head.propose([pair.hold(*lane) for lane in lanes])
    assert [len(chain.tokens) for chain in chains] == [1, 4, 0, 3, 2]
    assert list(map(drafts, chains)) == [drafts(alone(roomy, *lane)) for lane in lanes]


def test_round_by_round_it_drafts_as_from_the_whole_history_and_a_hold_can_be_repeated(pair):
    features = pair.features(TOKENS)
    held = 0
    for length in (14, 15, 16, 17, 18, 22, 32, 33, 38):
        hold = pair.hold(TOKENS[:length], DEPTH, [part(features, max(0, held - 1), length - 1)], position=held, key="a")
        expected = drafts(alone(pair, TOKENS[:length]))
        held = length
        assert [drafts(pair.head.propose([hold])[0]) for _ in range(2)] == [expected] * 2


def test_it_drafts_across_gaps_and_says_what_it_lacks_until_that_has_come_in_any_order(pair):
    features = pair.features(TOKENS)
    chains = []
    logits = []
    for position, ranges in ((0, [(0, 20), (53, 69)]), (69, [(40, 53), (68, 69)]), (69, [(68, 69), (20, 40)])):
        hold = pair.hold(TOKENS, DEPTH, [part(features, *each) for each in ranges], position=position, key="a")
        chains += pair.head.propose([hold])
        logits.append(pair.head.model.runner.own.logits[0].clone())
    assert [(chain.missing, chain.num_missing) for chain in chains] == [
        (range(20, 53), 33),
        (range(20, 40), 20),
        (range(0), 0),
    ]
    assert all(len(chain.tokens) == DEPTH for chain in chains)
    assert drafts(chains[-1]) == drafts(alone(pair, TOKENS))
    assert not same_bits(logits[0], logits[1])


def test_no_other_lanes_keys_show_through_a_gap(pair):
    features = [part(pair.features(TOKENS), *each) for each in ((3, 9), (18, 35), (60, 69))]
    expected = drafts(alone(pair, TOKENS, features=features))
    for layer in pair.head.model.runner.cache.layers:
        layer["keys and values"].fill_(torch.nan)
    assert drafts(alone(pair, TOKENS, features=features)) == expected
    assert len(expected[1]) == DEPTH


def test_only_pages_with_all_their_features_are_shared_and_only_within_a_tenant(pair):
    features = pair.features(TOKENS)
    pair.head.propose([pair.hold(TOKENS, DEPTH, [part(features, 0, 40), part(features, 50, 69)], key="first")])
    same, other = (pair.hold(TOKENS, DEPTH, [part(features, 48, 69)], key=key) for key in ("same", "tenant 2"))
    assert [chain.missing for chain in pair.head.propose([same, other])] == [range(32, 48), range(48)]
    filled = pair.hold(TOKENS, DEPTH, [part(features, 32, 48), part(features, 68, 69)], position=69, key="same")
    assert drafts(pair.head.propose([filled])[0]) == drafts(alone(pair, TOKENS))


def test_a_shared_page_is_never_written(pair):
    tokens = TOKENS[:33]
    cache = pair.head.model.runner.cache
    pair.head.propose([pair.hold(tokens, DEPTH, key="first")])
    pages = pair.head.lanes._lanes["first"].pages[:2]
    layers = [parts["keys and values"] for parts in cache.layers]
    before = [layer[pages].clone() for layer in layers]
    other = [*tokens[:-1], tokens[-1] ^ 1]
    (chain,) = pair.head.propose([pair.hold(other, DEPTH, key="second")])
    assert all(torch.equal(layer[pages], was) for layer, was in zip(layers, before, strict=True))
    assert drafts(chain) == drafts(alone(pair, other))


def test_bad_features_fail_their_own_lane_and_with_no_latest_one_there_is_no_draft(pair):
    features = pair.features(TOKENS)
    vector = bytes(2 * WIDTH)
    given = [Features(0, vector[1:])], [Features(69, vector)], [Features(0, b"")], [part(features, 0, 68)], [], features
    chains = pair.head.propose([pair.hold(TOKENS, DEPTH, each) for each in given])
    assert [chain.status.outcome for chain in chains] == [Outcome.INVALID] * 3 + [Outcome.OK] * 3
    assert [len(chain.tokens) for chain in chains] == [0] * 5 + [DEPTH]
    assert alone(pair, TOKENS, features=[Features(68, b"\xff" * len(vector))]).tokens == []
    assert not alone(pair, TOKENS[:1], features=[]).tokens


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_at_the_end_of_its_context_it_drafts_what_fits(tiny, heads, architecture):
    pair = Pair(tiny, heads[architecture], max_context=40)
    lengths = [len(alone(pair, TOKENS[:length]).tokens) for length in (36, 37, 38, 40)]
    assert lengths == ([4, 4, 3, 1] if architecture == "eagle3" else [4, 0, 0, 0])


def test_a_chain_ends_with_the_first_draft_below_the_least_chance(pair):
    whole = alone(pair, TOKENS)
    holds = [pair.hold(TOKENS, DEPTH) for _ in range(2)]
    short, long = pair.head.propose([replace(holds[0], min_chance=whole.chances[0]), holds[1]])
    assert (short.tokens, drafts(long)) == (whole.tokens[:2], drafts(whole))


def test_it_samples_with_the_targets_noise_by_the_targets_ids(pair):
    """So hot that only the noise decides, among the tokens that a reduced vocabulary has."""
    bias = dict.fromkeys(sorted(set(range(259)) - set(KEPT.tolist())), -100)
    for seed in range(4):
        sampling = Sampling(temperature=1e6, seed=seed, top_k=len(KEPT), logit_bias=bias)
        tokens = TOKENS[:20]
        (chain,) = pair.head.propose(
            [Hold(replace(pair.entry(tokens), sampling=sampling), DEPTH, features=pair.features(tokens))]
        )
        window = Window(replace(pair.entry(tokens), sampling=sampling), True, chain.tokens)
        assert pair.target.verifier.step([window])[0][0].tokens[:-1] == chain.tokens


def test_penalties_see_the_whole_history_and_the_drafts_though_features_are_missing(pair):
    likely = KEPT[:12].tolist()
    sampling = Sampling(logit_bias=dict.fromkeys(likely, 100), repetition_penalty=1000)
    tokens = [*likely[:8], *[1] * 40]
    hold = pair.hold(tokens, DEPTH, [part(pair.features(tokens), 40, 47)])
    (chain,) = pair.head.propose([replace(hold, entry=replace(hold.entry, sampling=sampling))])
    assert sorted(chain.tokens) == likely[8:]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_int8_is_close(tiny, heads, architecture):
    exact, rough = (
        Pair(tiny, heads[architecture], quantize=kind).chain_with_logits(TOKENS, 1)[1] for kind in (None, "int8")
    )
    assert 0 < (exact - rough)[exact.isfinite()].norm() < 0.05 * exact[exact.isfinite()].norm()


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 19}


@pytest.mark.triton
@pytest.mark.parametrize(
    ("architecture", "options", "length"),
    [
        ("dflash", {"layer": SLIDING}, 40),
        ("dspark", {"reduced": True, "layer": SLIDING, "sliding_window_non_causal": True}, 254),  # a block spans splits
        ("eagle3", {"reduced": True, "norm_output": True, "norm_before_residual": True}, 40),
        ("dflash2", {"final_logit_softcapping": 3.0}, 40),
    ],
)
def test_the_gpu_kernels_draft_as_the_cpus_do(tmp_path, architecture, options, length):
    target = save_model(tmp_path / "target")
    head = save_head(tmp_path / "head", architecture, **options)
    cpu, gpu = (Pair(target, head, {"device": "cpu"}, device=device) for device in ("cpu", "cuda"))
    tokens = some_tokens(length)
    found = []
    features = [part(cpu.features(tokens), *each) for each in ((0, 16), (length - 6, length - 1))]
    for pair in (cpu, gpu):
        holds = [pair.hold(TOKENS[:5], 1), pair.hold(tokens, 3, features), pair.hold(tokens, 3)]
        found.append((pair.head.propose(holds), pair.head.model.runner.own.logits[:2].cpu()))
    (expected, expected_logits), (chains, logits) = found
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)
    for chain, wanted in zip(chains, expected, strict=True):
        assert (chain.tokens, chain.runners_up) == (wanted.tokens, wanted.runners_up)
        assert chain.chances == pytest.approx(wanted.chances, abs=1e-3)


@pytest.mark.triton
@pytest.mark.parametrize("architecture", ["dspark", "eagle3"])
def test_a_16_bit_head_in_int8_is_close_on_the_gpu(tmp_path, architecture):
    target = save_model(tmp_path / "target")
    head = save_head(tmp_path / "head", architecture, dtype=torch.bfloat16)
    pairs = (
        Pair(target, head),
        Pair(target, head, {"device": "cpu"}, device="cuda", quantize="int8", cache_dtype="fp16"),
    )
    exact, rough = (pair.chain_with_logits(TOKENS[:9], 1)[1] for pair in pairs)
    assert (exact - rough).norm() < 0.06 * exact.norm()
