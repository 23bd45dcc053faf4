"""Running ahead in the Step protocol, with no coordinator."""

import queue
import threading

import grpc
import pytest

from draftlane_proto.v1 import model_pb2, model_pb2_grpc, target_pb2, target_pb2_grpc
from tests.support.cluster import entry
from tests.support.models import EOS, edit_weights, save_scripted_model, some_tokens, spelling

PAGE_BYTES = 1 * 2 * 2 * 16 * 32 * 2


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    folder = save_scripted_model(tmp_path_factory.mktemp("counting"), spelling(*range(250), EOS, 0) | {252: 253})
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][253].fill_(float("nan")))
    return folder


def window(key, tokens, position=0, max_length=0, stops_at_eos=False, **fields):
    limits = {"max_length": max_length, "stops_at_eos": stops_at_eos}
    return target_pb2.Window(lane=entry(key, list(tokens), position, **fields), sample=True, **limits)


class Stream:
    def __init__(self, cluster, node):
        self.node = node
        self._requests = queue.SimpleQueue()
        self.channel = cluster.channel(node)
        self.responses = target_pb2_grpc.TargetServiceStub(self.channel).StepStream(iter(self._requests.get, None))

    def send(self, *windows, **fields):
        self._requests.put(target_pb2.StepRequest(numerics_id=self.node.model.numerics_id, windows=windows, **fields))

    def rest(self):
        """The responses until the run ends."""
        responses = [next(self.responses)]
        while responses[-1].running:
            responses.append(next(self.responses))
        return responses

    def run(self, *windows, **fields):
        """Each window's tokens."""
        self.send(*windows, **fields)
        first, *others = self.rest()
        tokens = {each.lane.key: list(verdict.tokens) for each, verdict in zip(windows, first.verdicts, strict=True)}
        for verdict in (verdict for response in others for verdict in response.ahead):
            tokens[verdict.lane_key] += verdict.tokens
        return list(tokens.values())


class Gate:
    """Lets the node's passes end one at a time."""

    def __init__(self, node):
        self.queued = threading.Semaphore(0)
        self._ends = threading.Semaphore(0)
        submit = node.model.backend.submit

        def gated(call):
            wait = submit(call)
            self.queued.release()
            return lambda: self._ends.acquire(timeout=20) and wait()

        node.model.backend.submit = gated

    def wait_until_queued(self, passes):
        assert all(self.queued.acquire(timeout=20) for _ in range(passes))

    def open(self, passes=10_000):
        self._ends.release(passes)


def let_it_arrive(stream):
    """Streams of a channel share a connection, so what was sent before this call is in the server by its end."""
    for _ in range(20):
        model_pb2_grpc.ModelServiceStub(stream.channel).Info(model_pb2.InfoRequest())


def test_a_run_makes_the_passes_allowed_and_each_lane_leaves_at_its_own_limit(cluster, counting):
    stream = Stream(cluster, cluster.target(counting, max_context=32))
    windows = (
        window("allowance", [1]),
        window("length", [7, 50], max_length=5),
        window("end", [247], stops_at_eos=True),
        window("past the end", [247]),
        window("context", range(30)),
        window("refused", [999]),
    )
    assert stream.run(*windows, run_ahead=4) == [
        [2, 3, 4, 5, 6],
        [51, 52, 53],
        [248, 249, EOS],
        [248, 249, EOS, 0, 1],
        [30, 31, 32],
        [],
    ]
    assert stream.run(window("again", [9])) == [[10]]


def test_a_lane_that_is_not_finite_or_has_no_page_leaves_and_harms_no_other(cluster, counting):
    stream = Stream(cluster, cluster.target(counting, cache_bytes=3 * PAGE_BYTES))
    stream.send(window("nan", [252]), window("full", range(15)), window("fine", [100]), run_ahead=4)
    found = [{v.lane_key: (v.status.outcome, *v.tokens) for v in each.ahead} for each in stream.rest()[1:]]
    ok = model_pb2.OUTCOME_OK
    invalid = model_pb2.OUTCOME_INVALID
    assert found[0] == {"nan": (invalid,), "full": (ok, 16), "fine": (ok, 102)}
    assert found[1:] == [{"fine": (ok, token)} for token in (103, 104, 105)]


def test_a_run_has_the_bits_of_single_steps_and_a_repeat_or_a_rollback_is_harmless(cluster, tiny, device):
    node = cluster.target(tiny, device=device, max_rows=32)
    length = 40 if device == "cpu" else 5
    stream = Stream(cluster, node)
    tokens = some_tokens(13)
    steps = []

    def lane(key, tokens, position=0):
        settings = {"temperature": 1, "seed": 5, "frequency_penalty": 1.5, "logprobs": 2, "prompt_length": 13}
        (message := window(key, tokens, position, **settings)).want_logits_digests = True
        return message

    def contents(responses):
        verdicts = [verdict for each in responses for verdict in (*each.verdicts, *each.ahead)]
        return [(list(each.tokens), list(each.logprobs), list(each.logits_digests)) for each in verdicts]

    for index in range(length):
        stream.send(lane("steps", tokens, (len(tokens) - 1) * bool(index)))
        steps += contents(stream.rest())
        tokens += steps[-1][0]
    for done in (0, 0, 2):
        stream.send(lane("run", tokens[: 13 + done], 14 * bool(done)), run_ahead=length - 1 - done)
        assert contents(stream.rest()) == steps[done:]


def test_requests_join_the_first_pass_that_is_not_yet_queued(cluster, counting):
    node = cluster.target(counting)
    stream = Stream(cluster, node)
    gate = Gate(node)
    stream.send(window("a", [1]), window("b", [50]), run_ahead=100)
    gate.wait_until_queued(2)
    stream.send(window("c", [100]), run_ahead=100, leaving=["b"])
    stream.send(window("d", [150]), run_ahead=1)
    let_it_arrive(stream)
    gate.open()
    assert [(each.answered, [v.tokens[0] for v in (*each.verdicts, *each.ahead)]) for each in stream.rest()] == [
        (1, [2, 51]),
        (0, [3, 52]),
        (2, [101, 151, 4]),
        (0, [102, 152, 5]),
    ]


@pytest.mark.parametrize("how", ["a stop", "a release", "hanging up", "a repeat on another stream"])
def test_a_run_ends_within_a_pass_of(cluster, counting, how):
    node = cluster.target(counting)
    stream = Stream(cluster, node)
    gate = Gate(node)
    release = lambda: model_pb2_grpc.ModelServiceStub(stream.channel).Release(model_pb2.ReleaseRequest(lane_keys=["a"]))  # noqa: E731
    stream.send(window("a", range(16)), run_ahead=100)
    gate.wait_until_queued(2)
    if how == "a stop":
        stream.send()
    elif how == "a release":
        release()
    elif how == "hanging up":
        stream.responses.cancel()
    else:
        reply = target_pb2_grpc.TargetServiceStub(stream.channel).Step(
            target_pb2.StepRequest(numerics_id=node.model.numerics_id, windows=[window("a", range(16))])
        )
        assert reply.verdicts[0].tokens == [16]
    let_it_arrive(stream)
    gate.open()
    if how != "hanging up":
        assert [v.tokens[0] for each in stream.rest() for v in (*each.verdicts, *each.ahead)] in ([16], [16, 17])
    release()
    assert node.is_empty
    assert not gate.queued.acquire(timeout=0.1)


def test_two_runs_take_turns_and_keep_their_own_tokens(cluster, counting):
    node = cluster.target(counting)
    one = Stream(cluster, node)
    other = Stream(cluster, node)
    one.send(window("a", [0]), run_ahead=99)
    other.send(window("b", [120]), run_ahead=99)
    for stream, first in ((one, 1), (other, 121)):
        tokens = [v.tokens[0] for each in stream.rest() for v in (*each.verdicts, *each.ahead)]
        assert tokens == list(range(first, first + 100))


def test_the_compute_counter_has_the_passes_and_nothing_else(cluster, counting):
    stream = Stream(cluster, node := cluster.target(counting))
    before = node.service.busy_seconds
    stream.send(window("a", [1]), run_ahead=20)
    reports = [each.report for each in stream.rest()]
    model_pb2_grpc.ModelServiceStub(stream.channel).Release(model_pb2.ReleaseRequest(lane_keys=["a"]))
    assert (node.service.busy_seconds - before) * 1000 == pytest.approx(sum(each.device_ms for each in reports))
    assert all(0 < each.device_ms < each.compute_ms for each in reports)


def test_a_pass_of_a_run_that_hangs_counts_as_a_stall(cluster, counting):
    node = cluster.target(counting)
    stream = Stream(cluster, node)
    gate = Gate(node)
    stream.send(window("a", [1]), run_ahead=5)
    gate.wait_until_queued(2)
    threading.Event().wait(0.2)
    assert node.service.lock.busy_seconds > 0.1
    gate.open()
    stream.rest()


def test_too_long_a_run_is_refused(cluster, counting):
    stream = Stream(cluster, node := cluster.target(counting))
    stream.send(window("a", [1]), run_ahead=1025)
    with pytest.raises(grpc.RpcError, match="at most 1024") as refusal:
        stream.rest()
    assert (refusal.value.code(), node.is_empty) == (grpc.StatusCode.INVALID_ARGUMENT, True)
