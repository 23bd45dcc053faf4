import asyncio
import time
from unittest.mock import Mock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from draftlane import DraftlaneError
from draftlane_proto.options import channel_options
from draftlane_proto.v1 import model_pb2, model_pb2_grpc, target_pb2, target_pb2_grpc
from draftlane_runtime.errors import DeviceLostError
from tests.support.cluster import entry, eventually

SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


def step_request(node, key="a"):
    window = target_pb2.Window(lane=entry(key, [1, 2]), sample=True)
    return target_pb2.StepRequest(numerics_id=node.model.numerics_id, windows=[window])


def test_reflection_lists_each_roles_services(cluster, tiny):
    for node, own in ((cluster.target(tiny), "TargetService"), (cluster.drafter(tiny), "DrafterService")):
        listed = set(ProtoReflectionDescriptorDatabase(cluster.channel(node)).get_services())
        assert {f"draftlane.v1.{own}", "draftlane.v1.ModelService", "grpc.health.v1.Health"} <= listed


async def test_a_stalled_worker_is_unhealthy_until_it_resumes(cluster, tiny):
    node = cluster.target(tiny, server={"stall_seconds": 0.2})
    channel = cluster.channel(node)
    resume = node.stall()

    def serving():
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
        return reply.status == reply.SERVING

    assert serving()
    call = target_pb2_grpc.TargetServiceStub(channel).Step.future(step_request(node))
    await eventually(lambda: not serving())
    resume.set()
    await eventually(serving)
    assert call.result().verdicts[0].tokens


async def test_a_call_whose_deadline_passed_in_the_queue_is_skipped(cluster, tiny):
    node = cluster.target(tiny)
    stub = target_pb2_grpc.TargetServiceStub(cluster.channel(node))
    resume = node.stall()
    first = stub.Step.future(step_request(node))
    await eventually(lambda: node.service.lock.busy_seconds)
    assert stub.Step.future(step_request(node, "late"), timeout=0.1).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    await asyncio.sleep(0.1)
    resume.set()
    first.result()
    stub.Step(step_request(node))
    assert len(node.service.lanes) == 1


@pytest.mark.parametrize(
    ("server_keepalive_ms", "code"), [(200, grpc.StatusCode.OK), (60_000, grpc.StatusCode.UNAVAILABLE)]
)
@pytest.mark.slow
def test_a_silent_call_survives_many_keepalives_only_if_both_ends_agree(cluster, tiny, server_keepalive_ms, code):
    node = cluster.target(tiny, server={"keepalive_ms": server_keepalive_ms})
    node.intercept = lambda request, context, answer: time.sleep(6) or answer(request, context)
    stub = target_pb2_grpc.TargetServiceStub(cluster.channel(node, channel_options(keepalive_ms=1000)))
    assert stub.Step.future(step_request(node)).code() == code


def test_a_port_in_use_is_refused(cluster, tiny):
    with pytest.raises(DraftlaneError, match="cannot listen on"):
        cluster.target(tiny, listen=cluster.target(tiny).address)


async def test_a_draining_target_refuses_new_lanes_and_waits_for_its_own(cluster, tiny):
    node = cluster.target(tiny)
    channel = cluster.channel(node)
    stub = target_pb2_grpc.TargetServiceStub(channel)
    health = health_pb2_grpc.HealthStub(channel)
    stub.Step(step_request(node, "old"))
    draining = asyncio.create_task(asyncio.to_thread(node.server.drain, 30))
    await eventually(lambda: health.Check(health_pb2.HealthCheckRequest(service="readiness")).status == NOT_SERVING)
    assert health.Check(health_pb2.HealthCheckRequest(service="liveness")).status == SERVING
    assert stub.Step(step_request(node, "new")).verdicts[0].status.outcome == model_pb2.OUTCOME_DRAINING
    assert stub.Step(step_request(node, "old")).verdicts[0].tokens
    assert not draining.done()
    model_pb2_grpc.ModelServiceStub(channel).Release(model_pb2.ReleaseRequest(lane_keys=["old"]))
    await asyncio.wait_for(draining, 10)


async def test_a_service_whose_device_has_failed_is_not_live(cluster, tiny):
    node = cluster.target(tiny, server={"stall_seconds": 0.2})
    channel = cluster.channel(node)
    node.model.runner.stage = Mock(side_effect=DeviceLostError("an uncorrectable memory error"))
    assert (
        target_pb2_grpc.TargetServiceStub(channel).Step.future(step_request(node)).code() == grpc.StatusCode.UNAVAILABLE
    )
    check = health_pb2_grpc.HealthStub(channel).Check
    await eventually(lambda: check(health_pb2.HealthCheckRequest(service="liveness")).status == NOT_SERVING)
