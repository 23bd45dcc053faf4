"""Real processes learn from 16 streams, while the learner is frozen and killed, and its versions are corrupted."""

import asyncio
import itertools
import signal

import grpc
import pytest

from draftlane_proto.v1 import drafter_pb2, drafter_pb2_grpc
from tests.support.cluster import eventually
from tests.support.command import unused_address
from tests.support.gateway import COMPLETIONS, Client
from tests.support.learning import save_reciting_model
from tests.support.tiers import flip_a_byte

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(900)]

PROMPTS = [f"question {number}?" for number in range(160)]
BODY = {"max_tokens": 24, "temperature": 0, "logprobs": 1}


async def test_no_stream_fails_and_no_reply_changes(daemon, heads, tmp_path):
    tiny = save_reciting_model(tmp_path / "model")
    small = "--threads=1", "--kv-cache-size=8MiB"
    head = f"--model={heads['dspark']}", f"--target-model={tiny}", *small
    addresses = {role: unused_address() for role in ("target", "drafter", "learner")}
    own = {
        "target": (f"--model={tiny}", *small),
        "drafter": head,
        "learner": (*head, f"--store={tmp_path / 'store'}", "--session-tokens=256"),
    }

    def start(role):
        return daemon(role, *own[role], f"--listen={addresses[role]}")

    services = {role: start(role) for role in addresses}
    for each in services.values():
        await each.ready()
    flags = [f"--{role}={address}" for role, address in addresses.items()]
    gateway = daemon("serve", "--port=0", "--policy=fixed", "--learning-scope=team", "--learning-share=1", *flags)
    prompts = itertools.cycle(PROMPTS)
    num_replies = 0

    async def reply(prompt, **more):
        return (await client.post(COMPLETIONS, prompt=prompt, **BODY, **more))["choices"]

    async def stream():
        nonlocal num_replies
        for prompt in prompts:
            assert await reply(prompt) == expected[prompt]
            num_replies += 1
            await asyncio.sleep(0.2)  # which leaves the learner a core

    async def more_replies():
        goal = num_replies + 48
        await eventually(lambda: num_replies > goal, 120)

    async def until(condition):
        status = await client.status_until(lambda status: condition(status["learning"]), 400)
        return status["learning"]

    def version_in(learning):
        return next((each["version"] for each in learning["scopes"]), "first")

    async with Client((await gateway.ready())["url"]) as client, asyncio.TaskGroup() as group:
        expected = dict(
            zip(PROMPTS, await asyncio.gather(*(reply(each, draft=False) for each in PROMPTS)), strict=True)
        )
        streams = [group.create_task(stream()) for _ in range(16)]
        await until(lambda learning: version_in(learning) != "first")

        print("freeze the learner")
        services["learner"].process.send_signal(signal.SIGSTOP)
        await until(lambda learning: not learning["attached"])
        await more_replies()
        services["learner"].process.send_signal(signal.SIGCONT)
        await until(lambda learning: learning["attached"])

        print("kill it, and feed the drafter a corrupt version")
        services["learner"].kill()
        version = version_in(await until(lambda learning: not learning["attached"]))
        content = next((tmp_path / "store").rglob(f"{version}.safetensors")).read_bytes()
        async with grpc.aio.insecure_channel(addresses["drafter"]) as channel:
            corrupt = drafter_pb2.PutVersionRequest(digest="0" * 64, weights=content)
            with pytest.raises(grpc.RpcError, match="does not match its digest"):
                await drafter_pb2_grpc.DrafterServiceStub(channel).PutVersion(iter([corrupt]))
        await more_replies()

        print("damage its files, and start it again beside a new drafter")
        for path in (tmp_path / "store").rglob("*.safetensors"):
            flip_a_byte(path)
        services["drafter"].kill()
        services |= {role: start(role) for role in ("drafter", "learner")}
        await until(lambda learning: "damaged" in [each["kind"] for each in learning["scopes"][0]["history"]])
        await more_replies()
        for each in streams:
            each.cancel()
