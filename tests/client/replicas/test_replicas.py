"""Names with several addresses, and replicas that come, drain and go."""

import asyncio
import socket

import pytest

from draftlane import Coordinator, DeadlineExceededError, Policy, Request
from draftlane.pricing.prices import side_by_side
from tests.support.cluster import connect, content, eventually, requests_for, together, undisturbed
from tests.support.command import unused_address
from tests.support.gateway import COMPLETIONS, serving

pytestmark = pytest.mark.usefixtures("quick_polls")


class Record:
    """One DNS name, over loopback addresses that share a port."""

    def __init__(self):
        self.port = unused_address().rpartition(":")[2]
        self.hosts = []
        self.outage = False
        self.name = f"service.test:{self.port}"
        self._made = 0

    def add(self, start, folder, **options):
        self._made += 1
        node = start(folder, listen=f"127.0.0.{self._made}:{self.port}", **options)
        self.hosts.append(f"127.0.0.{self._made}")
        return node

    def answer(self):
        if self.outage or not self.hosts:
            raise socket.gaierror(socket.EAI_AGAIN if self.outage else socket.EAI_NONAME, "no answer")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, int(self.port))) for host in self.hosts]


@pytest.fixture
def record(monkeypatch):
    record = Record()
    real = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda h, *a, **k: record.answer() if h == "service.test" else real(h, *a, **k)
    )
    return record


@pytest.mark.slow
async def test_a_drafter_replica_added_under_load_gets_new_lanes_and_old_lanes_keep_their_cache(cluster, tiny, record):
    target = cluster.target(tiny)
    requests = requests_for(8, max_tokens=400)
    expected = await undisturbed(target, requests)
    first = record.add(cluster.drafter, tiny)
    target.slow_down(0.05)
    async with Coordinator.connect(target.address, record.name, policy=Policy("fixed")) as coordinator:
        old = asyncio.create_task(together(coordinator, requests[:4]))
        await eventually(lambda: len(first.lane_keys) == 4)
        second = record.add(cluster.drafter, tiny)
        await eventually(lambda: sum(drafter.ready for drafter in coordinator._engine._router.drafters) == 2)
        new = asyncio.create_task(together(coordinator, requests[4:]))
        await eventually(lambda: len(second.lane_keys) == 4)
        record.hosts.pop(0)  # it has left DNS, and still answers
        await eventually(lambda: not next(iter(coordinator._engine._router.drafters)).listed)
        target.slow_down(0)
        replies = await old + await new
        await eventually(lambda: len(list(coordinator._engine._router.drafters)) == 1)
    assert list(map(content, replies)) == expected
    assert (len(first.lane_keys), len(second.lane_keys)) == (4, 4)
    assert all(reply.accepted == reply.drafted > 300 for reply in replies)


async def test_lanes_leave_a_dead_drafter_replica_for_a_live_one(cluster, tiny):
    target = cluster.target(tiny)
    drafters = [cluster.drafter(tiny), cluster.drafter(tiny)]
    target.slow_down(0.01)
    async with Coordinator.connect(
        target.address, [d.address for d in drafters], policy=Policy("fixed")
    ) as coordinator:
        running = asyncio.create_task(together(coordinator, requests_for(4, max_tokens=400)))
        await eventually(lambda: [len(drafter.lane_keys) for drafter in drafters] == [2, 2])
        drafters[0].kill()
        assert all(reply.accepted > 280 for reply in await running)
    assert len(drafters[1].lane_keys) == 4


async def test_a_far_drafter_replica_does_not_stop_a_near_one_from_paying(cluster, tiny):
    target = cluster.target(tiny)
    near = cluster.drafter(tiny)
    far = cluster.drafter(tiny)
    target.slow_down(0.02), far.slow_down(0.15)
    async with serving([target], [far, near], policy=Policy()) as gateway:
        await gateway.status_until(lambda status: "as slow as another" in status["drafters"][0]["reason"])
        await gateway.post(COMPLETIONS, prompt="Hi", n=2, max_tokens=60, ignore_eos=True, seed=1)
        assert [row["drafts_accepted"] > 40 for row in (await gateway.status())["drafters"]] == [False, True]


def test_replicas_that_hold_side_by_side_cost_what_the_slowest_share_does():
    quick, slow = ([[0, step * lanes] for lanes in range(5)] for step in (10, 25))
    assert [row[1] for row in side_by_side([(3, quick), (1, slow)])] == [0, 25, 25, 30, 30]


async def test_targets_follow_dns(cluster, tiny, record):
    body = {"prompt": "Hi", "max_tokens": 400, "ignore_eos": True, "seed": 1}
    async with serving([record.name]) as gateway:
        assert "no address" in (await gateway.health_until(503))["reason"]
        early = asyncio.create_task(gateway.post(COMPLETIONS, **body))
        first = record.add(cluster.target, tiny)
        first.slow_down(0.02)
        await eventually(lambda: first.requests)
        second = record.add(cluster.target, tiny)
        record.hosts.pop(0)
        await gateway.status_until(lambda status: [row["in_use"] for row in status["targets"]] == [False, True])
        record.outage = True
        late = await gateway.post(COMPLETIONS, **body, n=3)
        first.slow_down(0)
        assert (await early)["choices"] == late["choices"][:1]
        assert (await gateway.status_until(lambda status: len(status["targets"]) == 1))["ready"]
    assert (len(first.lane_keys), len(second.lane_keys)) == (1, 3)


@pytest.mark.parametrize("other", ["same numerics", "other numerics", "none"])
async def test_a_draining_targets_lanes_move_if_they_can_and_finish_there_if_not(cluster, tiny, other):
    first = cluster.target(tiny)
    requests = requests_for(4, max_tokens=200)
    expected = await undisturbed(first, requests)
    second = cluster.target(tiny, cache_dtype="fp32" if other == "other numerics" else "fp16")
    second.kill()
    async with serving([first, second], patience=5) as gateway:
        first.slow_down(0.02)
        bodies = [
            {"prompt": r.prompt, "temperature": r.sampling.temperature, "seed": r.sampling.seed} for r in requests
        ]
        fields = {"max_tokens": 200, "ignore_eos": True, "return_token_ids": True}
        running = asyncio.gather(*(gateway.events(COMPLETIONS, **body, **fields) for body in bodies))
        await eventually(lambda: len(first.service.lanes) == 4)
        if other != "none":
            second.start()
            await gateway.status_until(lambda status: all(row["in_use"] for row in status["targets"]))
        draining = asyncio.create_task(asyncio.to_thread(first.server.drain, 60))
        await gateway.status_until(lambda status: "draining" in (status["targets"][0]["reason"] or ""))
        first.slow_down(0)
        await draining
        first.kill()
        replies = [tuple(event["choices"][0]["token_ids"][0] for event in events) for events in await running]
        assert replies == [each[0] for each in expected]
        assert (
            await gateway.metric("draftlane_failovers_total") == len(second.lane_keys) == 4 * (other == "same numerics")
        )


async def test_waiting_lanes_go_to_a_replica_that_appears(cluster, tiny, record):
    first = record.add(cluster.target, tiny, cache_bytes=8 * 8192)
    requests = requests_for(8, max_tokens=80)
    expected = await undisturbed(first, requests)
    first.slow_down(0.02)
    async with Coordinator.connect(record.name, policy=Policy("fixed")) as coordinator:
        running = asyncio.create_task(together(coordinator, requests))
        await eventually(lambda: first.requests)
        second = record.add(cluster.target, tiny)
        await eventually(lambda: len(second.lane_keys) >= 3)
        first.slow_down(0)
        assert list(map(content, await running)) == expected


async def test_lanes_leave_a_stalled_target_in_the_middle_of_a_call(cluster, tiny):
    first = cluster.target(tiny, server={"stall_seconds": 0.2})
    second = cluster.target(tiny)
    expected = await undisturbed(second, requests := requests_for(4))
    async with connect([first, second]) as coordinator:
        resume = first.stall()
        assert list(map(content, await asyncio.wait_for(together(coordinator, requests), 20))) == expected
        resume.set()


async def test_a_timeout_holds_while_there_is_no_target(cluster, tiny):
    async with connect(target := cluster.target(tiny)) as coordinator:
        target.kill()
        await eventually(lambda: not coordinator._engine._router.open_loops)
        with pytest.raises(DeadlineExceededError):
            await coordinator.generate(Request("x", timeout=0.05))
