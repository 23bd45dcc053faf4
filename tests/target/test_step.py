"""The Step protocol, with no coordinator."""

import grpc
import pytest

from draftlane_proto.v1 import model_pb2, model_pb2_grpc, target_pb2, target_pb2_grpc
from tests.support.cluster import entry
from tests.support.models import edit_weights, save_model, save_scripted_model, spelling

OK = model_pb2.OUTCOME_OK
MISSING = model_pb2.OUTCOME_HISTORY_MISSING
NO_ROOM = model_pb2.OUTCOME_NO_ROOM
INVALID = model_pb2.OUTCOME_INVALID
PAGE_BYTES = 1 * 2 * 2 * 16 * 32 * 2


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    return save_scripted_model(tmp_path_factory.mktemp("counting"), spelling(*range(200)))


class Target:
    def __init__(self, cluster, folder, **options):
        self.node = cluster.target(folder, **options)
        self.channel = cluster.channel(self.node)

    def step(self, *windows, numerics_id=None):
        request = target_pb2.StepRequest(numerics_id=numerics_id or self.node.model.numerics_id, windows=windows)
        self.reply = target_pb2_grpc.TargetServiceStub(self.channel).Step(request)
        return [(verdict.status.outcome, list(verdict.tokens)) for verdict in self.reply.verdicts]


def window(key, tokens, position=0, drafts=(), sample=True, **fields):
    return target_pb2.Window(lane=entry(key, list(tokens), position, **fields), drafts=drafts, sample=sample)


def test_one_pass_takes_chunks_plain_rows_and_drafts(cluster, counting):
    target = Target(cluster, counting)
    windows = (
        window("a", [9, 9], sample=False),
        window("b", [5]),
        window("c", [1], drafts=[2, 3, 9, 10]),
        window("d", [7], drafts=[8]),
    )
    assert target.step(*windows) == [(OK, []), (OK, [6]), (OK, [2, 3, 4]), (OK, [8, 9])]
    assert target.reply.report.free_pages == target.node.model.pages.total - 4
    assert target.reply.report.compute_ms > 0


def test_a_repeated_call_gives_the_same_answer(cluster, tiny):
    target = Target(cluster, tiny)
    target.step(window("a", [1, 2, 3]))
    again = window("a", [1, 2, 3, 4], 3, [5, 6], sequence=2, temperature=1, seed=3, frequency_penalty=1, logprobs=2)
    again.want_logits_digests = True
    first = target.step(again), target.reply.verdicts[0]
    assert (target.step(again), target.reply.verdicts[0]) == first


def test_a_late_duplicate_undoes_nothing_and_revives_nothing(cluster, counting):
    target = Target(cluster, counting)
    first = window("a", [1, 2])
    target.step(first)
    target.step(window("a", [1, 2, 3], 2, [4], sequence=2))
    assert target.step(first) == [(INVALID, [])]
    assert target.step(window("a", [1, 2, 3, 4, 5], 4, sequence=3)) == [(OK, [6])]
    model_pb2_grpc.ModelServiceStub(target.channel).Release(model_pb2.ReleaseRequest(lane_keys=["a", "unseen"]))
    assert target.step(first, window("unseen", [1])) == [(INVALID, [])] * 2
    assert target.node.is_empty


def test_missing_history_says_how_much_is_held(cluster, counting):
    target = Target(cluster, counting)
    target.step(window("a", [1, 2], drafts=[3, 9]), window("b", [1, 2]))
    assert (
        target.step(window("a", range(1, 9), 7), window("b", [7, 7, 7], 2), window("c", [1, 2], 1))
        == [(MISSING, [])] * 3
    )
    assert [verdict.status.held_length for verdict in target.reply.verdicts] == [3, 0, 0]


@pytest.mark.parametrize(
    "bad",
    [window("b", [259]), window("b", []), window("", [1]), window("b", [1] * 33), window("b", [1], temperature=-1)],
)
def test_an_invalid_lane_harms_no_other(cluster, counting, bad):
    target = Target(cluster, counting, max_context=32)
    assert target.step(bad, window("a", [1])) == [(INVALID, []), (OK, [2])]
    assert target.reply.verdicts[0].status.detail


def test_drafts_give_way_to_the_vocabulary_the_context_and_other_lanes(cluster, counting):
    target = Target(cluster, counting, max_context=32, cache_bytes=5 * PAGE_BYTES)
    windows = (
        window("a", [1], drafts=[2, 9999]),
        window("b", range(31), drafts=[31, 32]),
        window("c", range(16), drafts=[16]),
    )
    assert target.step(*windows, window("d", [1]), window("e", [1])) == [
        (OK, [2, 3]),
        (OK, [31, 32]),
        (OK, [16]),
        (OK, [2]),
        (NO_ROOM, []),
    ]


def test_a_lane_fails_on_nan_only_where_plain_decoding_would(cluster, tmp_path):
    folder = save_model(tmp_path)
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(float("nan")))
    target = Target(cluster, folder)
    windows = (
        window("a", [9]),
        window("b", [1], drafts=[9, 9], logit_bias={9: 100}),
        window("c", [1], drafts=[9], logit_bias={4: 100}),
    )
    assert target.step(*windows) == [(INVALID, []), (OK, [9]), (OK, [4])]


@pytest.mark.parametrize(
    ("windows", "numerics_id", "code"),
    [
        ([window("a", [1])], "other", grpc.StatusCode.FAILED_PRECONDITION),
        ([window("a", [1] * 5, drafts=[1] * 4)], None, grpc.StatusCode.INVALID_ARGUMENT),
        ([window("a", [1]), window("a", [1])], None, grpc.StatusCode.INVALID_ARGUMENT),
    ],
)
def test_a_malformed_call_is_refused_whole(cluster, counting, windows, numerics_id, code):
    target = Target(cluster, counting, max_rows=8)
    with pytest.raises(grpc.RpcError) as refusal:
        target.step(*windows, numerics_id=numerics_id)
    assert refusal.value.code() == code
    assert target.node.is_empty
