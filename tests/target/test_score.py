import grpc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane_host.lane_table import NoRoomError
from draftlane_host.model_service import lanes_for
from draftlane_proto.trees import Branch, count_rows
from draftlane_proto.v1 import model_pb2, target_pb2, target_pb2_grpc
from draftlane_target.scorer import score
from tests.support.cluster import entry, plain_entry
from tests.support.models import empty_the_cache, load, logits_in_chunks, same_bits, save_model, some_tokens

PATHS = st.lists(
    st.tuples(st.sampled_from([0, 1, 14, 17]), st.lists(st.integers(0, 2), min_size=1, max_size=4)),
    min_size=1,
    max_size=6,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory, device):

    return load(save_model(tmp_path_factory.mktemp("tree"), dtype=torch.float16), device=device, max_rows=128)


def send(model, lanes, tokens, position, branches):
    return score(
        model,
        lanes,
        plain_entry("a", tokens, position),
        branches,
    )[0]


def test_each_branch_has_the_bits_of_a_lane_alone_and_shared_tokens_have_one_row(model, device):
    @settings(max_examples=60 if device == "cpu" else 4)
    @given(st.sampled_from([1, 15, 16, 21]), st.sampled_from([1, 3, 21]), PATHS)
    def check(length, fresh, paths):
        empty_the_cache(model)
        trunk = some_tokens(length)
        lanes = lanes_for(model)
        position = max(0, length - fresh)
        branches = [Branch((7,) * stem + tuple(end), len(end)) for stem, end in paths]
        if position:
            send(model, lanes, trunk[:position], 0, [Branch((9,), 1)])
        scores = send(model, lanes, trunk, position, branches)
        nodes = {branch.tokens[:end] for branch in branches for end in range(1, len(branch.tokens))}
        assert model.runner.inputs.on_device.row_count[0] == length - position + len(nodes)
        assert count_rows(branches) == len(nodes)
        ours = model.runner.logits.to("cpu", copy=True)
        for branch, rows, logprobs in zip(branches, scores.logit_rows, scores.logprobs, strict=True):
            alone = logits_in_chunks(model, [*trunk, *branch.tokens[:-1]], [128])[-branch.scored :]
            assert same_bits(ours[rows], alone)
            expected = alone.double().log_softmax(1)[range(branch.scored), branch.tokens[-branch.scored :]]
            assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        lanes.release(["a"])
        assert model.pages.free == model.pages.total

    check()


def test_branches_that_do_not_fit_leave_no_page_taken(tiny):
    model = load(tiny, cache_bytes=2**15)
    with pytest.raises(NoRoomError):
        send(model, lanes := lanes_for(model), [1], 0, [Branch((token, 1), 1) for token in range(9)])
    lanes.release(["a"])
    assert model.pages.free == model.pages.total


def test_a_score_is_the_log_probability_of_a_step_and_bad_branches_are_refused(cluster, tiny):
    stub = target_pb2_grpc.TargetServiceStub(cluster.channel(node := cluster.target(tiny)))
    prompt = some_tokens(20)
    common = {"numerics_id": node.model.numerics_id}

    def call(*branches):
        wire = [{"tokens": tokens, "scored": scored} for tokens, scored in branches]
        return stub.Score(target_pb2.ScoreRequest(lane=entry("b", prompt), branches=wire, **common))

    window = {"lane": entry("a", prompt, logprobs=20), "sample": True}
    (top,) = stub.Step(target_pb2.StepRequest(windows=[window], **common)).verdicts[0].logprobs
    assert [each.logprobs[0] for each in call(*(([t], 1) for t in top.top_tokens)).scores] == list(top.top_logprobs)
    for branch in (([], 0), ([1], 0), ([1], 2), ([999], 1)):
        assert call(branch).status.outcome == model_pb2.OUTCOME_INVALID
    for branches in ([], [([1] * 300, 1)], [([1], 1)] * 1025):
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            call(*branches)
