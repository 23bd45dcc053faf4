"""Replies end where plain decoding ends them, even inside a window of accepted drafts."""

import pytest

from draftlane import DeadlineExceededError, InvalidRequestError, Message, Request, Sampling
from tests.support.cluster import connect, content, eventually, requests_for, undisturbed
from tests.support.models import EOS, save_scripted_model, some_tokens, spelling


@pytest.fixture
def speller(cluster, tmp_path):
    """After ">", spells "abc", end-of-text, then "defghijkl"."""
    folder = save_scripted_model(tmp_path, spelling(*b">abc", EOS, *b"defghijkl") | spelling(*"#é€!".encode()))
    return cluster.target(folder), cluster.drafter(folder)


async def drafted(pair, request, depth=6):
    """The reply, once it is known to equal plain decoding and its own chunks."""
    async with connect(*pair, depth=depth) as coordinator:
        chunks = [chunk async for chunk in coordinator.stream(request)]
    reply = chunks[-1].reply
    assert [content(reply)] == await undisturbed(pair[0], [request])
    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert sum((chunk.token_ids for chunk in chunks), ()) == reply.token_ids
    assert sum((chunk.logprobs for chunk in chunks), ()) == reply.logprobs
    return reply


async def test_end_of_text_as_the_third_of_six_accepted_drafts_ends_the_reply(speller):
    reply = await drafted(speller, Request(">", max_tokens=20))
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("abc", (*b"abc", EOS), "stop")
    assert (reply.rounds, reply.drafted, reply.accepted, reply.rejected) == (2, 6, 3, 0)


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("fg", "e", b"efg"),
        (["hi", "ghi"], "ef", b"efghi"),
        ("ef", "", b"ef"),
        ("kz", "efghijk", b"efghijk"),
        ("de", "efghijk", b"efghijk"),
    ],
)
async def test_a_stop_string_inside_a_window_cuts_text_tokens_and_logprobs(speller, stop, text, tokens):
    reply = await drafted(speller, Request("d", max_tokens=7, stop=stop, sampling=Sampling(logprobs=1)))
    assert (reply.text, reply.token_ids, len(reply.logprobs)) == (text, tuple(tokens), len(tokens))
    assert reply.finish_reason == ("length" if len(tokens) == 7 else "stop")


async def test_min_tokens_holds_off_stop_strings(speller):
    reply = await drafted(speller, Request("d", stop=["f", "i"], sampling=Sampling(min_tokens=2)))
    assert reply.text == "efgh"


@pytest.mark.parametrize("max_tokens", range(1, 7))
async def test_perfect_drafts_never_overshoot_the_budget(speller, max_tokens):
    reply = await drafted(speller, Request("d", max_tokens=max_tokens), depth=4)
    assert (reply.text, reply.finish_reason) == ("efghijkl"[:max_tokens], "length")


@pytest.mark.parametrize(("max_tokens", "text"), [(6, "é€!"), (3, "é\ufffd")])
async def test_characters_that_span_tokens_arrive_whole(speller, max_tokens, text):
    assert (await drafted(speller, Request("#", max_tokens=max_tokens), depth=1)).text == text


async def test_a_drafter_with_a_shorter_context_just_stops_drafting(cluster, tiny):
    pair = cluster.target(tiny, max_context=128), cluster.drafter(tiny, max_context=64)
    reply = await drafted(pair, Request(some_tokens(60), max_tokens=500, ignore_eos=True))
    assert (len(reply.token_ids), reply.finish_reason, reply.accepted) == (68, "length", 4)


async def test_a_deadline_ends_only_its_own_request(cluster, tiny):
    target = cluster.target(tiny)
    async with connect(target) as coordinator:
        with pytest.raises(DeadlineExceededError):
            await coordinator.generate(Request([1], ignore_eos=True, timeout=0.005))
        assert len((await coordinator.generate(requests_for(1)[0])).token_ids) == 40
        await eventually(lambda: target.is_empty)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": "x" * 64}, "64 tokens.*context of 64"),
        ({"prompt": "x" * 10**7}, "characters, too many"),
        ({"prompt": "caf\udce9"}, "not valid Unicode at character 3"),
        ({"prompt": [259]}, "token 259 is outside"),
        ({"prompt": [-1]}, "token -1 is outside"),
        ({"prompt": [1, Message("user", "x")]}, "must be text"),
        ({"prompt": "x", "sampling": Sampling(logit_bias={300: 1})}, "logit_bias token 300"),
        ({"prompt": "x", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "x", "stop": [""]}, "stop string"),
        ({"prompt": "x", "stop": ["s"] * 17}, "stop strings"),
    ],
)
async def test_a_bad_request_is_refused_before_it_reaches_the_target(cluster, tiny, fields, cause):
    target = cluster.target(tiny, max_context=64)
    async with connect(target) as coordinator:
        target.requests.clear()
        with pytest.raises(InvalidRequestError, match=cause):
            await coordinator.generate(Request(**fields))
    assert not target.requests
