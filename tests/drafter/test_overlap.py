"""Drafting ahead, with no coordinator."""

import pytest

from draftlane_proto.v1 import drafter_pb2, drafter_pb2_grpc, model_pb2
from tests.support.cluster import entry
from tests.support.models import save_scripted_model, some_tokens, spelling


def proposing(cluster, node):
    stub = drafter_pb2_grpc.DrafterServiceStub(cluster.channel(node))
    return lambda *holds: stub.Propose(drafter_pb2.ProposeRequest(holds=holds)).chains


def hold(key, tokens, depth, position=0, drafts=(), guesses=None, **sampling):
    ahead = guesses and drafter_pb2.Ahead(drafts=drafts, guesses=guesses)
    return drafter_pb2.Hold(lane=entry(key, list(tokens), position, **sampling), depth=depth, ahead=ahead)


def endings(chain):
    return sorted((guess.accepted, guess.token, list(guess.tokens)) for guess in chain.guesses)


@pytest.fixture
def scripted(tmp_path):
    return save_scripted_model(tmp_path, spelling(*range(200)) | {1: {2: 0.5, 50: 0.3, 60: 0.2}, 3: {4: 0.6, 70: 0.4}})


def test_guesses_are_the_likeliest_tokens_but_the_rejected_draft(cluster, scripted):
    propose = proposing(cluster, cluster.drafter(scripted))
    plain, chain = propose(hold("b", [9], 2), hold("a", [1], 2, drafts=[2, 3], guesses=[2, 0, 2]))
    assert (list(plain.tokens), list(chain.tokens)) == ([10, 11], [])
    assert [guess.token for guess in chain.guesses if guess.accepted == 0] == [50, 60]
    assert endings(chain) == [(0, 50, [51, 52]), (0, 60, [61, 62]), (2, 4, [5, 6]), (2, 70, [71, 72])]


@pytest.mark.parametrize("length", [1, 13, 16, 31])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 3, "repetition_penalty": 1.3, "top_p": 0.9}])
def test_a_guess_has_the_very_chain_that_a_hold_would_make_and_leaves_the_lane_sound(cluster, tiny, length, sampling):
    node = cluster.drafter(tiny)
    tokens = some_tokens(length)
    drafts = some_tokens(4, seed=1)
    propose = proposing(cluster, node)
    fresh = proposing(cluster, cluster.drafter(tiny, prefix_cache=False))
    (chain,) = propose(hold("a", tokens, 5, drafts=drafts, guesses=[2] * 5, **sampling))
    assert len(chain.guesses) == 10
    assert node.model.pages.total - node.model.pages.free == -(-(length + 4) // 16)
    for index, guess in enumerate(sorted(chain.guesses, key=lambda guess: -guess.accepted)):
        history = [*tokens, *drafts[: guess.accepted], guess.token]
        (expected,) = fresh(hold(str(index), history, 5, **sampling))
        assert (guess.tokens, guess.chances) == (expected.tokens, expected.chances)
        assert propose(hold("a", history, 5, length, **sampling))[0].tokens == expected.tokens


def test_the_first_guess_after_all_drafts_is_the_drafters_own_next_draft(cluster, tiny):
    propose = proposing(cluster, cluster.drafter(tiny))
    sampling = {"temperature": 1.0, "seed": 8}
    tokens = propose(hold("a", [5, 6], 7, **sampling))[0].tokens
    (chain,) = propose(hold("a", [5, 6], 3, 1, tokens[:3], [0, 0, 0, 1], **sampling))
    assert endings(chain) == [(3, tokens[3], tokens[4:])]


def test_chains_end_with_the_context(cluster, scripted):
    propose = proposing(cluster, cluster.drafter(scripted, max_context=16))
    (chain,) = propose(hold("a", range(100, 114), 4, drafts=[9, 115, 116], guesses=[1, 0, 1, 1]))
    assert endings(chain) == [(0, 114, [115, 116])]


@pytest.mark.parametrize(
    ("options", "asked", "most"),
    [
        ({"max_rows": 4}, {"drafts": [2] * 90, "guesses": [4] * 91}, 4),
        ({"cache_bytes": 3 * 4096}, {"drafts": [2], "guesses": [4, 4]}, 7),
        ({}, {"drafts": [2, 10**6, 3], "guesses": [2**31] * 9}, 8),
        ({}, {"drafts": [2, 3], "guesses": [1]}, 1),
    ],
    ids=["few rows", "few pages", "nonsense", "a short list"],
)
def test_what_does_not_fit_is_left_out(cluster, scripted, options, asked, most):
    node = cluster.drafter(scripted, **options)
    (chain,) = proposing(cluster, node)(hold("a", [1], 3, **asked))
    assert chain.status.outcome == model_pb2.OUTCOME_OK
    assert 0 < len(chain.guesses) <= most
    assert node.model.pages.total - node.model.pages.free == 1
