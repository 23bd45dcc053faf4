import asyncio
import http.server
import json
import signal
import subprocess
import sys
import threading

import pytest

from tests.support.cluster import eventually
from tests.support.command import Command, run, unused_address
from tests.support.models import (
    SMOL,
    byte_characters,
    edit_config,
    save_model,
    save_scripted_model,
    save_tokenizer,
    spelling,
)

pytestmark = pytest.mark.slow

ENDLESS = ["x", "--raw", "--min-tokens=30000", "--max-tokens=30000"]


@pytest.fixture(scope="module")
def long_winded(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=32768)


def test_real_models_stream_a_drafted_reply_that_equals_plain_decoding():
    command = run("generate", "Count to ten.", "--max-tokens=24", "--compare", "--target-model", SMOL)
    assert (command.code, command.processes()) == (0, [])
    assert "Same as plain decoding" in command.stdout
    assert "Speed-up" in command.stdout


def test_json_is_one_object_and_flags_reach_the_sampler(cluster, tiny):
    services = "--target", cluster.target(tiny).address, "--drafter", cluster.drafter(tiny).address
    flags = (
        "generate",
        "[b]hi",
        "--json",
        "--max-tokens=200",
        "--min-tokens=200",
        "--temperature=0.8",
        "--policy=fixed",
        *services,
    )
    first, plain, raw = (
        json.loads(run(*flags, *more).stdout) for more in (["--seed=7"], ["--seed=7", "--no-draft"], ["--raw"])
    )
    assert (first["text"], first["token_ids"]) == (plain["text"], plain["token_ids"])
    assert (plain["finish_reason"], plain["rounds"], plain["drafted"], plain["accepted"]) == ("length", 200, 0, 0)
    assert first["accepted"] == 200 - first["rounds"] > 0
    assert raw["prompt_tokens"] == 5 < first["prompt_tokens"]


def test_the_reply_is_printed_as_it_is(cluster, tmp_path):
    target = cluster.target(save_scripted_model(tmp_path, spelling(*b">[/b]:x!")))
    assert run("generate", ">", "--raw", "--stop=!", "--target", target.address).stdout == "[/b]:x\n"


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_an_unknown_model_is_one_line(tiny):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        command = run("generate", "x", "--target-model=nobody/nothing", "--drafter-model", tiny, env=env)
        hub.shutdown()
    command.assert_clean_failure("nobody/nothing", "no such model")


def test_an_unsupported_architecture_is_one_line(tmp_path):
    edit_config(save_model(tmp_path), model_type="bert", architectures=["BertModel"])
    run("generate", "x", "--target-model", tmp_path, "--no-drafter").assert_clean_failure("BertModel", "not supported")


def test_a_drafter_with_another_tokenizer_is_one_line(cluster, tiny, tmp_path):
    save_tokenizer(save_model(tmp_path), byte_characters()[::-1])
    command = run("generate", "x", "--target", cluster.target(tiny).address, "--drafter-model", tmp_path)
    command.assert_clean_failure("tokenizer", "differs")


def test_a_prompt_longer_than_the_context_is_one_line(tiny):
    command = run("generate", "x" * 70, "--raw", "--target-model", tiny, "--no-drafter", "--max-context=64")
    command.assert_clean_failure("70 tokens", "context of 64")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "x", "--target", unused_address()], "is unreachable"),
        (["generate", "x", "--temperature", "-1"], "temperature must be at least 0"),
        (["generate", "x", "--temperature", "warm"], "--temperature"),
        (["generate", "x", "--target", "nowhere"], "HOST:PORT"),
        (["generate", "x", "--target", "127.0.0.1:1", "--max-rows=4"], "--max-rows"),
        (["generate", "x", "--logit-bias", "five"], "--logit-bias"),
        (["oracle", "--streams", "1,x"], "--streams"),
        (["oracle", "--no-drafter"], "needs a drafter"),
        (["oracle", "--out", "no/such/folder/x.json"], "cannot write"),
        (["target", "--kv-cache-size", "lots"], "not a size"),
    ],
)
def test_bad_arguments_are_one_line(arguments, cause):
    run(*arguments).assert_clean_failure(cause)


@pytest.mark.parametrize("when", ["starting", "streaming"])
async def test_ctrl_c_is_one_line(long_winded, when):
    command = Command("generate", *ENDLESS, "--target-model", long_winded, "--drafter-model", long_winded)
    await eventually(lambda: len(command.services()) == 2)
    if when == "streaming":
        command.process.stdout.buffer.read(1)
    command.process.send_signal(signal.SIGINT)
    command.process.stdout.reconfigure(errors="replace")
    command.finish().assert_clean_failure("interrupted")
    assert command.code == 130


async def test_children_do_not_outlive_a_killed_command(long_winded):
    command = Command("generate", *ENDLESS, "--target-model", long_winded, "--no-drafter")
    command.process.stdout.read(1)
    assert len(command.services()) == 1
    command.process.kill()
    command.finish()
    await eventually(lambda: not command.processes())


async def test_a_drafter_process_killed_mid_reply_changes_no_token(cluster, long_winded):
    target = cluster.target(long_winded)
    flags = (
        "generate",
        "x",
        "--json",
        "--min-tokens=2000",
        "--max-tokens=2000",
        "--policy=fixed",
        "--target",
        target.address,
    )
    command = Command(*flags, "--drafter-model", long_winded)
    await eventually(lambda: sum(bool(call.windows[0].drafts) for call in target.requests[-20:]) > 5, seconds=100)
    (drafter,) = command.services()
    drafter.kill()
    reply = json.loads((await asyncio.to_thread(command.finish)).stdout)
    assert 0 < reply["accepted"] < 1000
    assert reply["token_ids"] == json.loads(run(*flags, "--no-draft").stdout)["token_ids"]


def test_the_coordinator_imports_neither_torch_nor_the_services():
    script = "import sys, draftlane.cli.main; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "grpc" in loaded
    assert not loaded & {"torch", "transformers", "draftlane_runtime", "draftlane_host"}


def test_a_reply_prints_under_a_locale_that_lacks_its_characters(cluster, tmp_path):
    target = cluster.target(save_scripted_model(tmp_path, spelling(*">éx!".encode())))
    assert (
        run("generate", ">", "--raw", "--stop=!", "--target", target.address, env={"PYTHONIOENCODING": "ascii"}).stdout
        == "?x\n"
    )
