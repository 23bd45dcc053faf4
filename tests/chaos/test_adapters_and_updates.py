"""Sixteen streams run while adapters come and go, the weights are replaced, and targets are killed meanwhile."""

import asyncio
import itertools
from collections import defaultdict
from dataclasses import replace

import pytest

from tests.support.adapters import POOL, save_adapter, save_next_version
from tests.support.cluster import connect, eventually, requests_for
from tests.support.command import unused_address
from tests.support.gateway import COMPLETIONS, Client

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(900)]

STREAMS = 16
REQUESTS = requests_for(7, max_tokens=60, logprobs=0)
MODELS = None, "steady", "replaced", "passing"


class Load:
    def __init__(self, client):
        self.replies = defaultdict(set)  # by fingerprint and request
        self._client = client
        self._finished = [0] * STREAMS
        self._is_stopping = False
        self._turns = zip(itertools.cycle(enumerate(REQUESTS)), itertools.cycle(MODELS))
        self._tasks = [asyncio.create_task(self._stream(number)) for number in range(STREAMS)]

    async def _stream(self, number):
        while not self._is_stopping:
            (index, request), model = next(self._turns)
            body = {"model": model, "prompt": request.prompt, "max_tokens": request.max_tokens, "ignore_eos": True}
            body |= {"temperature": request.sampling.temperature, "seed": request.sampling.seed, "user": "one"}
            body |= {"return_token_ids": True, "logprobs": 0}
            status, reply = await self._client.call("POST", COMPLETIONS, json=body)
            if (status, model) == (404, "passing"):
                continue
            assert status == 200, reply
            (choice,) = reply["choices"]
            said = tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"])
            self.replies[reply["system_fingerprint"], index].add(said)
            self._finished[number] += 1

    async def every_stream_finishes_two_replies(self):
        wanted = [count + 2 for count in self._finished]
        ended = lambda: [task.result() for task in self._tasks if task.done()]  # noqa: E731
        await eventually(lambda: ended() or all(map(int.__ge__, self._finished, wanted)), 120)

    async def stop(self):
        self._is_stopping = True
        await asyncio.gather(*self._tasks)


async def plain_decoding(cluster, versions, adapters, wanted):
    """The wanted replies, each alone on a target that was started on its weights."""
    expected = {}
    for weights in versions:
        async with connect(target := cluster.target(weights, **POOL), depth=0) as coordinator:
            models = {await coordinator.load_adapter(each.name, each): each.name for each in adapters}
            for fingerprint, model in (models | {target.model.numerics_id: None}).items():
                for index in (index for each, index in wanted if each == fingerprint):
                    reply = await coordinator.generate(replace(REQUESTS[index], model=model))
                    expected[fingerprint, index] = {(reply.token_ids, tuple(each.logprob for each in reply.logprobs))}
    return expected


async def test_each_reply_equals_its_own_versions_plain_decoding(daemon, cluster, tiny, similar, tmp_path):
    adapters = [save_adapter(tmp_path / f"adapter-{seed}", tiny, seed, size=0.04) for seed in range(6)]
    versions = [tiny, *(save_next_version(tmp_path / f"step-{step}", tiny, step) for step in range(1, 7))]
    small = "--threads=1", "--kv-cache-size=32MiB"
    flags = f"--model={tiny}", *small, f"--weights-dir={tmp_path}", "--lora-memory=200KiB"
    addresses = [unused_address() for _ in range(2)]
    targets = [daemon("target", *flags, f"--listen={address}") for address in addresses]
    drafter = daemon("drafter", f"--model={similar}", *small, "--listen=127.0.0.1:0")
    await asyncio.gather(*(each.ready() for each in targets))
    services = *(f"--target={address}" for address in addresses), f"--drafter={(await drafter.ready())['address']}"
    modules = f"--lora-modules=steady={adapters[0]}", f"--lora-modules=replaced={adapters[1]}"
    folders = f"--lora-dir={tmp_path}", f"--weights-dir={tmp_path}"
    gateway = daemon("serve", "--port=0", "--policy=fixed", *services, *modules, *folders)

    async def change(path, **body):
        reply = await client.post(path, **body)
        await load.every_stream_finishes_two_replies()
        return reply

    def has_logged(event):
        return any(event in line for line in targets[0].lines)

    async def restart(index, numerics_id):
        targets[index] = daemon("target", *flags, f"--listen={addresses[index]}")
        await targets[index].ready()
        rows = lambda status: [(row["attached"], row.get("numerics_id")) for row in status["targets"]]  # noqa: E731
        await client.status_until(lambda status: rows(status) == [(True, numerics_id)] * 2, 90)
        await load.every_stream_finishes_two_replies()

    async with Client((await gateway.ready())["url"]) as client:
        load = Load(client)
        await load.every_stream_finishes_two_replies()

        print("load, replace and unload adapters")
        for passing, replacement in (adapters[2:4], adapters[4:]):
            await change("/v1/load_lora_adapter", lora_name="passing", lora_path=str(passing))
            await change("/load_lora_adapter", lora_name="replaced", lora_path=str(replacement))
            await change("/v1/unload_lora_adapter", lora_name="passing")

        print("update as prime-rl does, and then lose a replica")
        await client.post("/pause")
        updated = await client.post("/update_weights", weight_dir=str(versions[1]))
        await change("/resume")
        targets[1].kill()
        await restart(1, updated["system_fingerprint"])

        print("kill a target during an update")
        for folder in versions[2:]:  # a busy machine may let the update end first
            targets[0].lines.clear()
            updating = asyncio.create_task(change("/update_weights", weight_dir=str(folder)))
            await eventually(lambda: has_logged("updating weights"), 120)
            targets[0].kill()
            await targets[0].exit_code()
            has_finished = has_logged("weights updated")
            await restart(0, (await updating)["system_fingerprint"])
            if not has_finished:
                break
        assert not has_finished

        print("leave only the one that was brought up to date")
        targets[1].kill()
        await load.every_stream_finishes_two_replies()
        await load.stop()
        assert await client.metric("vllm:spec_decode_num_accepted_tokens_total")

    assert len({fingerprint for fingerprint, _ in load.replies}) >= 13
    assert load.replies == await plain_decoding(cluster, versions, adapters, load.replies)
