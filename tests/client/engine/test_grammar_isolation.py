"""Whatever a grammar does, it stays inside its request."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from draftlane import GenerationError, Request, Sampling, StructuredOutput
from tests.support.cluster import connect, content, eventually, requests_for, together, undisturbed
from tests.support.models import build_model, byte_characters

LONG_FORCED_TEXT = "start: /[0-9]{{60}}/ c{{{}}}\nc: /(ab ){{1000}}/"


def held_to(max_tokens, **fields):
    return Request([1], max_tokens=max_tokens, structured_output=StructuredOutput(**fields))


def grammar_workers():
    launchers = [each for each in psutil.Process().children() if "grammars" in " ".join(each.cmdline())]
    return [worker for each in launchers for worker in each.children() if worker.status() != psutil.STATUS_ZOMBIE]


def own_bytes(processes):
    with suppress(psutil.Error):  # one has just been ended
        return sum(each.memory_full_info().uss for each in processes)
    return 0


@pytest.fixture
def wordy(tmp_path):
    """A model with long tokens, so that each mask walks far ahead in a grammar, as with a real vocabulary."""
    pieces = [*byte_characters(), "<s>", "</s>", *("a" * length for length in range(2, 24))]
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(280), strict=True)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    build_model(vocab_size=280, max_position_embeddings=2048).save_pretrained(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
async def test_a_reply_goes_on_when_earlier_ones_have_filled_its_grammars_cache_of_states(cluster, wordy):
    """Each letter leads to states of its own. One reply's fit in the cache, and two replies' do not."""
    request = held_to(1500, regex="|".join(f"{letter}a{{0,40000}}{letter}" for letter in "xy"))
    async with connect(cluster.target(wordy), depth=0) as coordinator:
        for letter in "xy":
            reply = await coordinator.generate(
                replace(request, sampling=Sampling(logit_bias={ord(letter): 50, 279: 100}))
            )
            assert reply.text == letter + "a" * 23 * 1499


async def test_what_a_grammar_grows_by_after_it_is_compiled_counts_towards_the_limit(cluster, tiny, monkeypatch):
    limit = 32 * 2**20
    monkeypatch.setattr("draftlane_host.grammars.store.MAX_CACHED_BYTES", limit)
    others = set(grammar_workers())
    async with connect(target := cluster.target(tiny), depth=0) as coordinator:
        for number in range(8):
            reply = await coordinator.generate(held_to(50, regex=f"[0-9]{{50}}a{{{120_000 + number}}}"))
            assert len(reply.text) == 50
            assert 2 * 2**20 < target.service.grammars.size_bytes <= limit
        await eventually(lambda: 0 < own_bytes(set(grammar_workers()) - others) < 1.2 * limit)


@pytest.mark.parametrize("repeats", [2000, 9000])
async def test_a_grammar_that_explodes_mid_reply_fails_that_reply_alone(cluster, tiny, similar, repeats):
    target = cluster.target(tiny)
    requests = requests_for(2, max_tokens=100)
    requests.append(held_to(100, regex="[0-9]{99}"))
    expected = await undisturbed(target, requests)
    async with connect(target, cluster.drafter(similar)) as coordinator:
        exploding = asyncio.create_task(coordinator.generate(held_to(100, grammar=LONG_FORCED_TEXT.format(repeats))))
        while not exploding.done():
            assert list(map(content, await together(coordinator, requests))) == expected
        with pytest.raises(GenerationError, match="too complex"):
            await exploding
        assert all(reply.accepted for reply in await together(coordinator, requests))


async def test_a_reply_outlives_its_grammars_worker(cluster, tiny):
    target = cluster.target(tiny)
    request = held_to(200, regex="[a-z]{199}")
    (expected,) = await undisturbed(target, [request])
    target.slow_down(0.005)
    async with connect(target) as coordinator:
        running = asyncio.create_task(coordinator.generate(request))
        await eventually(lambda: len(target.requests) > 20)
        workers = grammar_workers()
        for worker in workers:
            worker.kill()
        assert (bool(workers), running.done()) == (True, False)
        assert content(await running) == expected
