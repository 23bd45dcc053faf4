"""A stream that stays open must fail, and end, as separate calls would."""

import asyncio
import time

import pytest

from draftlane.errors import ServiceUnavailableError
from draftlane.lanes.cursor import CacheCursor
from draftlane.replicas.profiler import dummy_entry
from draftlane.rpc import streams
from draftlane.rpc.clients import CallTimedOutError, DrafterClient
from draftlane_proto.messages import Hold
from tests.support.cluster import eventually


class Caller:
    def __init__(self, node):
        self.node = node
        self.client = DrafterClient(node.address)
        self.contexts = []
        self.delay = 0
        node.intercept = self._note

    def _note(self, request, context, answer):
        self.contexts.append(context)
        time.sleep(self.delay)
        return answer(request, context)

    async def drafts(self, depth, timeout=20):
        (chain,), _ = await self.client.propose(
            self.node.service.instance_id, [Hold(dummy_entry(CacheCursor()), depth)], timeout
        )
        return len(chain.tokens)


@pytest.fixture
async def caller(cluster, tiny, monkeypatch):
    monkeypatch.setattr(streams, "_IDLE_SECONDS", 60)
    caller = Caller(cluster.drafter(tiny))
    await caller.client.info()
    yield caller
    await caller.client.close()


async def test_calls_in_turn_share_a_stream_and_calls_side_by_side_get_their_own_answers(caller):
    assert [await caller.drafts(depth) for depth in (1, 2, 3)] == [1, 2, 3]
    assert len(set(caller.contexts)) == 1
    assert await asyncio.gather(*map(caller.drafts, (4, 5, 6))) == [4, 5, 6]
    assert len(set(caller.contexts)) == 3


async def test_a_late_reply_never_answers_the_next_call(caller):
    await caller.drafts(1)
    caller.delay = 0.3
    with pytest.raises(CallTimedOutError):
        await caller.drafts(2, timeout=0.05)
    assert await caller.drafts(3) == 3


async def test_an_idle_stream_gives_its_thread_back(caller, monkeypatch):
    monkeypatch.setattr(streams, "_IDLE_SECONDS", 0.05)
    await caller.drafts(1)
    await eventually(lambda: not caller.contexts[0].is_active(), seconds=5)
    assert await caller.drafts(2) == 2


async def test_a_stream_too_near_its_deadline_is_not_used(caller):
    await caller.drafts(1, timeout=5)
    await caller.drafts(1, timeout=100)
    assert len(set(caller.contexts)) == 2


async def test_a_stopping_service_runs_nothing_more_from_an_open_stream(caller):
    await caller.drafts(1)
    stopping = asyncio.create_task(asyncio.to_thread(caller.node.server.stop, 20))
    await asyncio.sleep(0.2)
    with pytest.raises(ServiceUnavailableError):
        await caller.drafts(2)
    await stopping
    assert len(caller.contexts) == 1
