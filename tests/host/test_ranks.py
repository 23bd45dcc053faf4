"""A target of several ranks, as the command starts it, and as torchrun does."""

import json
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from draftlane import Coordinator, InvalidRequestError, Policy, StructuredOutput
from draftlane.request import salt_of
from draftlane_proto.v1 import target_pb2, target_pb2_grpc
from tests.support.adapters import POOL, save_adapter, save_next_version
from tests.support.cluster import connect, content, eventually, requests_for, together, undisturbed
from tests.support.command import DRAFTLANE, run, unused_address
from tests.support.families import family_settings
from tests.support.formats import CITY
from tests.support.gateway import run_beside
from tests.support.heads import three_tokens
from tests.support.models import edit_weights, save_model
from tests.support.mtp import save_with_mtp
from tests.support.ranks import save_family
from tests.support.tiers import long_requests, page_files

SMALL = "--threads=1", "--kv-cache-size=8MiB"
REQUESTS = requests_for(6)
REQUESTS[3] = replace(REQUESTS[3], structured_output=StructuredOutput(json=CITY), ignore_eos=False)


def start(daemon, folder, *flags):
    return daemon("target", f"--model={folder}", "--listen=127.0.0.1:0", "--tensor-parallel-size=2", *SMALL, *flags)


def logged(target, event):
    return [json.loads(line) for line in target.lines if f'"event": "{event}"' in line]


def is_serving(address, service):
    with grpc.insecure_channel(address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=5)
    return answer.status == answer.SERVING


async def replies(address, drafter=None, **policy):
    async with Coordinator.connect(address, drafter and drafter.address, policy=Policy("fixed", **policy)) as at:
        return await together(at, REQUESTS)


@pytest.mark.slow
async def test_it_is_one_target_that_listens_on_nothing_else_outside_and_drains(daemon, cluster, tiny, similar, heads):
    target = start(daemon, tiny, "--listen=0.0.0.0:0")
    alone = cluster.target(tiny)
    expected = await undisturbed(alone, REQUESTS)
    ready = await target.ready()
    assert ready["numerics_id"] == alone.model.numerics_id
    address = f"127.0.0.1:{(port := int(ready['address'].rpartition(':')[2]))}"

    assert list(map(content, await replies(address, depth=0, run_ahead="on"))) == expected
    for drafter in (cluster.drafter(similar), *(cluster.head(heads[name], tiny) for name in ("eagle3", "dflash2"))):
        drafted = await replies(address, drafter, depth=3, trees="on")
        assert list(map(content, drafted)) == expected
        assert sum(each.drafted for each in drafted)

    sockets = [each for process in target.processes() for each in process.net_connections("inet")]
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert [each.port for each in listening if not each.ip.endswith("127.0.0.1")] == [port]
    assert len(listening) > 1

    async with Coordinator.connect(address) as coordinator:
        chunks = coordinator.stream(replace(REQUESTS[0], max_tokens=480))
        first = await anext(chunks)
        target.process.terminate()
        tokens = [*first.token_ids, *[token async for chunk in chunks for token in chunk.token_ids]]
    assert len(tokens) == 480
    assert await target.exit_code() == 0
    await eventually(lambda: not target.processes())


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGKILL), (0, signal.SIGSTOP), (1, signal.SIGSTOP)])
async def test_a_lost_rank_ends_an_idle_target_and_shows_in_its_health(daemon, tiny, rank, number):
    target = start(daemon, tiny, "--rank-timeout=2", "--health-listen=127.0.0.1:0")
    health = (await target.ready())["health_address"]
    assert is_serving(health, "liveness")
    os.kill(logged(target, "ranks started")[0]["pids"][rank], number)
    began = time.monotonic()
    if rank:
        await eventually(lambda: not is_serving(health, "liveness"))
    assert await target.exit_code() == 1
    await eventually(lambda: not target.processes())
    print(f"all gone after {time.monotonic() - began:.1f} s")
    assert logged(target, "rank lost")[0]["rank"] == 1 - rank


@pytest.mark.slow
async def test_no_rank_outlives_the_command(daemon, tiny):
    await (target := start(daemon, tiny)).ready()
    assert len(target.processes()) > 2
    target.kill()
    await eventually(lambda: not target.processes())


@pytest.mark.slow
def test_a_size_that_the_model_cannot_take_is_refused_with_those_that_it_can(tmp_path):
    folder = save_model(tmp_path, num_attention_heads=2)
    refusal = run("target", f"--model={folder}", "--tensor-parallel-size=3")
    assert (refusal.code, "tensor-parallel size is 1 to 2, and not 3" in refusal.stderr) == (1, True)
    assert "Traceback" not in refusal.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "lfm2_moe"])
async def test_it_passes_the_oracle(tmp_path, name):
    shape = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 144, "head_dim": 24}
    folder = save_model(tmp_path / "model", **({} if name == "llama" else family_settings(name)) | shape)
    models = f"--target-model={folder}", f"--drafter-model={folder}", "--tensor-parallel-size=2"
    command = await run_beside("oracle", *models, "--tokens=30", "--workload=code,json", "--streams=1,4", cwd=tmp_path)
    assert command.code == 0, command.stderr
    receipt = json.loads((tmp_path / "oracle.json").read_text())
    assert (receipt["summary"]["exactness_failures"], receipt["summary"]["any_draft_rejected"]) == (0, True)
    assert "on each of 2 ranks" in json.dumps(receipt["metadata"])


@pytest.mark.slow
async def test_a_hybrid_with_experts_passes_the_oracle_with_its_own_mtp_layer(tmp_path):
    edit_weights(
        folder := save_with_mtp(tmp_path / "model", "qwen3_next", num_attention_heads=4, num_key_value_heads=2),
        three_tokens,
    )
    flags = f"--target-model={folder}", "--tensor-parallel-size=2", "--tokens=16", "--workload=code", "--streams=4"
    command = await run_beside("oracle", *flags, "--overlap=on", cwd=tmp_path)
    assert command.code == 0, command.stderr


def start_nodes(daemon, folder, *second_env):
    meeting = f"--master-port={unused_address().partition(':')[2]}", "--master-addr=127.0.0.1", "--nnodes=2"
    healths = unused_address(), unused_address()
    flags = f"--model={folder}", "--listen=127.0.0.1:0", "--tensor-parallel-size=2", *SMALL
    return healths, [
        daemon(
            *(*meeting, f"--node-rank={node}", "--no-python", DRAFTLANE, "target", *flags, f"--health-listen={health}"),
            program=Path(sys.executable).with_name("torchrun"),
            env={"GLOO_SOCKET_IFNAME": "lo", **dict(second_env * node)},
        )
        for node, health in enumerate(healths)
    ]


@pytest.mark.slow
async def test_two_torchrun_nodes_serve_one_target_and_either_stops_both(daemon, cluster, tiny):
    healths, (first, second) = start_nodes(daemon, tiny)
    expected = await undisturbed(cluster.target(tiny), REQUESTS)
    assert list(map(content, await replies((await first.ready())["address"], depth=0))) == expected
    assert all(is_serving(each, "readiness") for each in healths)
    second.process.terminate()
    await eventually(lambda: logged(first, "stopped"))
    await second.exit_code()
    await first.exit_code()
    assert not first.processes() + second.processes()
    assert not logged(first, "rank lost") + logged(second, "rank lost")


@pytest.mark.slow
async def test_nodes_with_different_versions_refuse_to_start(daemon, tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import draftlane.version\ndraftlane.version.VERSION = '99'\n")
    _, nodes = start_nodes(daemon, tiny, ("PYTHONPATH", str(tmp_path)))
    assert [await node.exit_code() for node in nodes] == [1, 1]
    assert all("ranks 0 and 1 differ in draftlane" in logged(node, "failed")[0]["cause"] for node in nodes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_text", "lfm2", "qwen3_5_text", "nemotron_h", "deepseek_v3"])
async def test_its_files_are_those_of_one_rank_and_it_reads_them(daemon, cluster, tmp_path, name):
    folder = save_family(tmp_path, name)
    written, unseen = long_requests(2)
    alone = cluster.target(folder, disk_cache=str(tmp_path / "alone"), cache_bytes=2**23)
    async with connect(alone, depth=0) as coordinator:
        expected = await together(coordinator, [written, unseen])
    alone.kill()
    originals = {path.relative_to(tmp_path / "alone"): path.read_bytes() for path in page_files(tmp_path / "alone")}

    target = start(daemon, folder, f"--disk-cache={tmp_path / 'ranks'}", "--tensor-parallel-size=3")
    address = (await target.ready())["address"]
    async with Coordinator.connect(address, policy=Policy("fixed", 0)) as coordinator:
        await coordinator.generate(written)
        await eventually(lambda: len(page_files(tmp_path / "ranks")) >= len(originals) // 2)
        own = {path.relative_to(tmp_path / "ranks"): path.read_bytes() for path in page_files(tmp_path / "ranks")}
        assert [path for path, data in own.items() if originals[path] != data] == []
        shutil.copytree(tmp_path / "alone", tmp_path / "ranks", dirs_exist_ok=True)
        # On a busy machine the target may give up on the disk for a while.
        with grpc.insecure_channel(address) as channel:
            restore = target_pb2_grpc.TargetServiceStub(channel).Restore
            text = {"numerics_id": alone.model.numerics_id, "cache_salt": salt_of(""), "tokens": unseen.prompt}
            await eventually(lambda: restore(target_pb2.RestoreRequest(**text)).held_length == 144, 120)
        reply = await coordinator.generate(unseen)
    assert (reply.cached_tokens, content(reply)) == (144, content(expected[1]))


@pytest.mark.slow
async def test_adapters_and_new_weights_have_the_same_bits_as_on_one_rank(daemon, cluster, similar, tmp_path):
    first = save_family(tmp_path, "qwen3_5_text")
    later = save_next_version(tmp_path / "later", first)
    damaged = save_next_version(tmp_path / "damaged", first)
    edit_weights(damaged, lambda tensors: tensors["lm_head.weight"][-1].fill_(float("nan")))  # in rank 1's rows
    adapters = [save_adapter(tmp_path / str(seed), first, seed) for seed in range(2)]
    requests = [replace(each, model=["0", "1", None][index % 3]) for index, each in enumerate(REQUESTS)]

    async def served_by(coordinator):
        for folder in adapters:
            await coordinator.load_adapter(folder.name, folder)
        return [(content(each), each.system_fingerprint) for each in await together(coordinator, requests)]

    async def on_one_rank(folder):
        async with connect(cluster.target(folder, **POOL), depth=0) as coordinator:
            return await served_by(coordinator)

    address = (await start(daemon, first, f"--weights-dir={tmp_path}").ready())["address"]
    async with Coordinator.connect(address, cluster.drafter(similar).address, policy=Policy("fixed")) as coordinator:
        with pytest.raises(InvalidRequestError, match="not finite"):
            await coordinator.update_weights(damaged)
        assert await served_by(coordinator) == await on_one_rank(first)
        await coordinator.update_weights(later)
        assert await served_by(coordinator) == await on_one_rank(later)
