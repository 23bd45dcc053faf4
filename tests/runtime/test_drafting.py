"""A whole hold in one call gives what pass after pass would."""

import math

import pytest
import torch

from draftlane_proto.sampling import Sampling
from draftlane_runtime.drafting import DraftInput
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest
from tests.support.models import EOS, edit_weights, load, save_model, save_scripted_model, some_tokens, spelling, table


def stem(index, tokens, depth, min_chance=0.0, **sampling):
    return DraftInput(
        tokens,
        0,
        table(9 - index, index),
        SampleRequest(Sampling(**sampling), len(tokens), len(tokens)),
        depth,
        min_chance,
    )


def pass_by_pass(model, stem):
    tokens = list(stem.tokens)
    drafts = []
    chance = 1.0
    position = 0
    while len(drafts) < stem.depth:
        launches = model.runner.stage([Span(tokens[position:], position, table(20, 21), 1)])
        (choice,) = model.sampler.sample([SampleRequest(stem.draws.sampling, len(tokens), len(stem.tokens))], launches)
        chance *= 1 - 0.7 * math.exp(-0.55 * choice.margin)
        drafts.append((choice.token, pytest.approx(chance, rel=1e-5), choice.runner_up))
        position = len(tokens)
        tokens = [*tokens, choice.token]
    return drafts


def test_lanes_of_every_depth_draft_together_as_each_would_alone(tmp_path, device):
    model = load(save_model(tmp_path, dtype=torch.float16), device=device, max_rows=64)
    stems = [
        stem(0, some_tokens(3), 1),
        stem(1, some_tokens(5), 0),
        stem(2, some_tokens(14, 2), 4, temperature=1, seed=3),
        stem(3, some_tokens(2, 3), 2),
        stem(4, [7], 4, logit_bias={5: 23, 6: 22, EOS: 100}, frequency_penalty=2, presence_penalty=2, min_tokens=3),
    ]
    chains = model.draft_loop.draft(stems)
    assert chains == [pass_by_pass(model, each) for each in stems]
    assert [token == EOS for token, *_ in chains[4]] == [False, False, False, True]
    assert chains[4][0][0] != chains[4][1][0]  # the penalties saw the first draft


def test_a_chain_ends_at_its_first_doubtful_draft_or_before_a_row_that_is_not_finite(tmp_path, device):
    folder = save_scripted_model(tmp_path, spelling(*range(200)) | {100: {101: 0.51, 7: 0.49}})
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][52].fill_(math.nan))
    edit_weights(folder, lambda tensors: tensors.update({name: each.half() for name, each in tensors.items()}))
    chains = load(folder, device=device, max_rows=64).draft_loop.draft(
        [stem(0, [99], 4, min_chance=0.5), stem(1, [50], 4), stem(2, [52], 4), stem(3, [1], 4, min_chance=0.5)]
    )
    assert [[token for token, *_ in chain] for chain in chains] == [[100, 101], [51, 52], [], [2, 3, 4, 5]]
    assert chains[0][1][2] == 7


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3}])
def test_the_runner_up_is_what_would_be_chosen_without_the_draft(tmp_path, device, sampling):
    model = load(save_model(tmp_path, dtype=torch.float16), device=device, max_rows=64)
    [[(token, _, runner_up)]] = model.draft_loop.draft([stem(0, [5, 6], 1, **sampling)])
    without = stem(0, [5, 6], 1, logit_bias={token: -100}, **sampling)
    alone = stem(1, [5], 1, temperature=1, top_k=1)
    [[(second, *_)], [(only, _, none)]] = model.draft_loop.draft([without, alone])
    assert token != runner_up == second
    assert none == only


@pytest.mark.parametrize(("tokens", "depth"), [(30, 4), (1, 65)])
def test_a_chain_past_its_pages_never_reaches_the_kernels(tiny, tokens, depth):
    with pytest.raises(ValueError, match="outside the runner's limits"):
        load(tiny).draft_loop.draft([stem(0, some_tokens(tokens), depth)])
