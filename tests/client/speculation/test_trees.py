"""The drafter's second choices, verified beside its first."""

import pytest

from benchmarks.simulated_pricing import rate
from draftlane import Policy, Request
from draftlane_proto.v1 import target_pb2, target_pb2_grpc
from draftlane_testing.world import MACHINES, World
from tests.support.cluster import connect, content, entry, eventually, requests_for, together, undisturbed
from tests.support.models import save_scripted_model, spelling

FORCED = Policy("fixed", trees="on")


def leaves_sent(target):
    return sum(len(window.leaves) for call in target.requests for window in call.windows)


@pytest.mark.parametrize("options", [{}, {"max_rows": 13}, {"cache_bytes": 24 * 8192}, {"max_context": 160}], ids=str)
async def test_leaves_change_no_token_and_no_logit_and_save_rounds(cluster, tiny, similar, options):
    target = cluster.target(tiny, **options)
    drafter = cluster.drafter(similar)
    requests = requests_for(2 if options else 6, max_tokens=150, frequency_penalty=0.5, logprobs=2)
    rounds = []
    expected = await undisturbed(target, requests)
    for policy in (Policy("fixed"), FORCED):
        async with connect(target, drafter, policy=policy) as coordinator:
            replies = await together(coordinator, requests)
        assert list(map(content, replies)) == expected
        assert bool(leaves_sent(target)) == (policy is FORCED)
        rounds.append(sum(reply.rounds for reply in replies))
        await eventually(lambda: target.is_empty)
    assert rounds[1] < rounds[0]


async def test_a_leaf_counts_as_a_draft(cluster, tmp_path):
    target = cluster.target(save_scripted_model(tmp_path / "t", spelling(1, 2, 3, 4, 5, 6, 7)))
    wrong = spelling(*range(99)) | {3: {50: 0.6, 4: 0.4}, 50: 5}
    async with connect(
        target, cluster.drafter(save_scripted_model(tmp_path / "d", wrong)), policy=FORCED
    ) as coordinator:
        reply = await coordinator.generate(Request([1], max_tokens=5))
    assert [list(call.windows[0].drafts) for call in target.requests] == [[], [3, 50, 5], []]
    assert (reply.token_ids, reply.drafted, reply.accepted, reply.rejected) == ((2, 3, 4, 5, 6), 6, 2, 1)


def test_leaves_that_make_no_sense_are_ignored(cluster, tmp_path):
    node = cluster.target(save_scripted_model(tmp_path, spelling(*range(99))))
    leaves = [target_pb2.Leaf(accepted=at, token=token) for at, token in ((2, 4), (1, 10**6), (0, 2), (1, 3), (1, 3))]
    window = target_pb2.Window(lane=entry("a", [1]), sample=True, drafts=[2, 9], leaves=leaves)
    request = target_pb2.StepRequest(numerics_id=node.model.numerics_id, windows=[window])
    assert target_pb2_grpc.TargetServiceStub(cluster.channel(node)).Step(request).verdicts[0].tokens == [2, 3, 4]
    assert node.model.pages.total - node.model.pages.free == 1


@pytest.mark.parametrize(("machine", "streams", "least"), [("gpu", 1, 1.04), ("cpu", 1, 1), ("cpu", 4, 0.99)])
def test_priced_leaves_gain_where_rows_are_free_and_lose_nothing_elsewhere(machine, streams, least):
    trees, chains = (
        rate(World(MACHINES[machine], 0.65, names_runners_up=on), Policy(), streams) for on in (True, False)
    )
    assert trees >= least * chains
