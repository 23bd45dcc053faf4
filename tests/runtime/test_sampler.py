import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.select import open_backend
from draftlane_runtime.sampler import Sampler, SampleRequest
from tests.support.sampling import reference


class Lane(NamedTuple):
    """Its last row sees all of `history`."""

    sampling: Sampling
    history: Sequence[int]
    prompt_length: int
    rows: int = 1
    masks: Sequence[bytes] = ()


def sample(device, logits, lanes, eos=()):
    kernels = open_backend(device, 0, 2, None)
    rows = sum(lane.rows for lane in lanes)
    buffer = kernels.activations(rows, len(logits))
    buffer[:] = torch.as_tensor(logits)
    before = buffer.clone()
    history = list(lanes[0].history)[:512]
    pages = kernels.vector(
        torch.tensor(history + [0] * (512 - len(history)), dtype=torch.int32).view(32, 16).flip(0).flatten()
    )
    sampler = Sampler(
        inputs := InputBatch(kernels, rows, 512, None, 2**16), buffer, token_pages=pages, eos_token_ids=eos
    )
    inputs.fill("lanes", [inputs.append(list(reversed(range(32))))])  # every row has the first lane's history
    choices = sampler.sample([SampleRequest(each.sampling, len(each.history), *each[2:]) for each in lanes])
    assert torch.equal(buffer.nan_to_num(), before.nan_to_num())
    return choices


def one(device, logits, history=(0,), prompt_length=1, eos=(), **settings):
    return sample(device, logits, [Lane(Sampling(**settings), history, prompt_length)], eos)[0]


@given(
    seed=st.integers(-(2**63), 2**64 - 1),
    size=st.sampled_from([10, 700]),
    ties=st.booleans(),
    history=st.lists(st.integers(0, 9), min_size=4, max_size=20),
    settings=st.fixed_dictionaries(
        {"temperature": st.sampled_from([0, 0.3, 1, 2.5])},
        optional={
            "top_k": st.integers(0, 800),
            "top_p": st.sampled_from([0.013, 0.517, 0.953]),
            "min_p": st.sampled_from([0.01, 0.3, 1]),
            "repetition_penalty": st.sampled_from([0.5, 1.3]),
            "presence_penalty": st.sampled_from([-1.5, 0.5]),
            "frequency_penalty": st.sampled_from([-0.75, 2]),
            "logit_bias": st.dictionaries(st.integers(0, 9), st.sampled_from([-100, 3.5])),
        },
    ),
)
def test_each_row_follows_the_specification_and_sees_only_the_tokens_before_it(
    device, seed, size, ties, history, settings
):
    logits = np.random.RandomState(seed % 2**32).normal(0, 2, size).astype(np.float32)
    logits = logits.round() if ties else logits
    sampling = Sampling(seed=seed, **settings)
    choices = sample(device, logits, [Lane(sampling, history, 2, rows=3)])
    expected = [reference(logits, sampling, history[: len(history) - back], 2) for back in (2, 1, 0)]
    assert [(choice.token, choice.kept) for choice in choices] == expected


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_samples_follow_the_distribution(vary):
    probabilities = np.array([0.1, 0.6, 0.29, 0.01])
    lanes = [
        Lane(Sampling(temperature=1, seed=index if vary == "seed" else 3), range(1 if vary == "seed" else index + 1), 1)
        for index in range(20_000)
    ]
    counts = np.bincount([choice.token for choice in sample("cpu", np.log(probabilities), lanes)])
    assert chisquare(counts, probabilities * 20_000).pvalue > 0.01


@pytest.mark.parametrize("huge", [1e9, 1e9 / 0.6, 3e38])
@pytest.mark.parametrize("token", [13, 154_842])
def test_a_huge_logit_is_chosen_under_top_p(device, huge, token):
    logits = np.random.RandomState(0).normal(0, 3, 154_856).astype(np.float32)
    logits[token] = huge
    choice = one(device, logits, temperature=0.6, top_p=0.95, logprobs=1)
    assert (choice.token, choice.kept, choice.logprob) == (token, 1, 0)


@pytest.mark.parametrize(
    "settings", [{"temperature": 5e-324}, {"temperature": 1e308, "top_p": 1e-300}, {"temperature": 9, "min_p": 1}]
)
def test_extreme_settings_keep_the_top_token(device, settings):
    assert one(device, [1.0, -math.inf, 3.0, 2.0], **settings).token == 2


def test_ties_go_to_the_lower_id(device):
    assert one(device, [0.0, 2.0, 2.0]).token == one(device, [0.0, 2.0, 2.0], temperature=1, top_k=1).token == 1


@pytest.mark.parametrize("logits", [[1, math.nan, 2], [1, math.inf, 2], [-math.inf] * 3])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(device, logits, temperature):
    assert one(device, logits, temperature=temperature) is None


def test_end_of_text_waits_for_min_tokens_whatever_its_bias(device):
    lane = Lane(Sampling(min_tokens=2, logit_bias={0: 100}), [1, 1, 1, 1, 1], prompt_length=2, rows=4)
    assert [choice.token for choice in sample(device, [5.0, 1.0, 4.0], [lane], eos=[0, 2])] == [1, 1, 0, 0]


def test_log_probabilities_are_the_models_own(device):
    logits = torch.from_numpy(np.random.RandomState(1).normal(0, 3, 1000).astype(np.float32))
    expected = logits.double().log_softmax(0)
    choice = one(device, logits, temperature=0.5, logit_bias={7: 100}, logprobs=20)
    assert (choice.token, choice.logprob) == (7, pytest.approx(expected[7].item(), abs=1e-5))
    assert [token for token, _ in choice.top] == expected.topk(20).indices.tolist()
    assert [logprob for _, logprob in choice.top] == pytest.approx(expected.topk(20).values.tolist(), abs=1e-5)


@pytest.mark.parametrize("settings", [{"temperature": 0.7, "top_k": 3}, {"temperature": 1.5}, {"temperature": 0}])
def test_processed_log_probabilities_are_of_the_distribution_that_was_drawn_from(device, settings):
    logits = torch.from_numpy(np.random.RandomState(1).normal(0, 3, 5000).astype(np.float32))
    settings = {"logit_bias": {7: 12}, "seed": 2, "logprobs": 5, **settings}
    biased = logits.double().index_add(0, torch.tensor([7]), torch.tensor([12.0]).double())
    biased[biased < biased.topk(settings.get("top_k", 5000)).values[-1]] = -math.inf
    expected = (biased / (settings["temperature"] or 1)).log_softmax(0)
    choice = one(device, logits, processed_logprobs=True, **settings)
    assert choice.token == one(device, logits, **settings).token
    assert choice.logprob == pytest.approx(expected[choice.token].item(), abs=1e-5)
    assert [token for token, _ in choice.top[:3]] == expected.topk(3).indices.tolist()
    assert [logprob for _, logprob in choice.top] == pytest.approx(expected.topk(5).values.tolist(), abs=1e-5)


def test_a_long_history_and_many_biases_over_a_vocabulary_of_several_blocks(device):
    random = np.random.RandomState(2)
    logits = random.normal(0, 2, 9000).astype(np.float32)
    history = random.randint(8990, 9000, 400).tolist()
    logits[8990:] += 40
    biases = {int(token): float(random.normal(0, 2)) for token in random.choice(9000, 300, replace=False)}
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 1, "presence_penalty": 0.5, "logit_bias": biases}
    lanes = [Lane(Sampling(temperature=1.5, top_p=0.517, seed=seed, **penalties), history, 130) for seed in range(3)]
    lanes.append(Lane(Sampling(temperature=20, top_k=5000, seed=1), history, 130))
    expected = [reference(logits, lane.sampling, history, 130) for lane in lanes]
    together = sample(device, logits, lanes)
    assert [(choice.token, choice.kept) for choice in together] == expected
    assert together[2:3] == sample(device, logits, lanes[2:3])


@pytest.mark.parametrize(("spread", "ties"), [(0.01, False), (3, False), (3, True), (60, False)])
def test_filters_and_log_probabilities_over_several_blocks_however_flat_or_tied(device, spread, ties):
    logits = np.random.RandomState(3).normal(0, spread, 9000).astype(np.float32)
    logits = logits.round() if ties else logits
    filters = {"top_p": 0.517}, {"top_k": 4321}, {"top_k": 70, "top_p": 0.953}, {"top_p": 0.013, "logprobs": 20}
    lanes = [Lane(Sampling(temperature=1.3, seed=4, **each), [0], 1) for each in filters]
    choices = sample(device, logits, lanes)
    assert [(each.token, each.kept) for each in choices] == [reference(logits, lane.sampling, [0], 1) for lane in lanes]
    assert [token for token, _ in choices[-1].top] == np.argsort(-logits, kind="stable")[:20].tolist()


@pytest.mark.parametrize("size", [31, 4100])
def test_a_mask_gives_what_leaving_out_its_tokens_would(device, size):
    generator = np.random.RandomState(size)
    logits = generator.randint(-1024, 1025, size).astype(np.float32) / 256
    allowed = [generator.rand(size) < share for share in (0.2, 0.97, 0)]
    allowed[0][[0, -1]] = True
    masks = [np.packbits(np.pad(each, (0, -size % 32)), bitorder="little").tobytes() for each in allowed]
    for settings in ({}, {"temperature": 1, "top_k": 5, "top_p": 0.8, "seed": 3, "logit_bias": {size - 1: 3}}):
        sampling = Sampling(**settings, logprobs=2)
        *masked, empty, free = sample(device, logits, [Lane(sampling, [1] * 5, 1, 4, masks)])
        assert (empty, free) == (None, sample(device, logits, [Lane(sampling, [1] * 5, 1)])[0])
        for position, (choice, kept) in enumerate(zip(masked, allowed, strict=False), 2):
            (expected,) = sample(device, np.where(kept, logits, -np.inf), [Lane(sampling, [1] * position, 1)])
            assert (choice.token, choice.kept, choice.top) == (expected.token, expected.kept, free.top)
