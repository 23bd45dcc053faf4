"""`serve`, `status`, `swap-drafter` and `bench --gateway`, as a user runs them."""

import asyncio
import json
import signal
import socket

import pytest

from draftlane.cli.main import with_variables
from tests.support.cluster import eventually
from tests.support.command import run, unused_address
from tests.support.gateway import CHAT, COMPLETIONS, Client, run_beside, serving
from tests.support.models import SMOL, byte_characters, save_model, save_tokenizer

pytestmark = pytest.mark.slow

LONG = {"prompt": "a private prompt", "max_tokens": 100, "ignore_eos": True}


async def test_serve_starts_a_real_model_and_stops_it_again(daemon):
    gateway = daemon("serve", "--port=0", "--target-model", SMOL, "--no-drafter", "--policy=fixed")
    async with Client((await gateway.ready())["url"]) as client, client.openai() as openai:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = await openai.chat.completions.create(model=SMOL, messages=messages, temperature=0, logprobs=True)
    assert "Paris" in reply.choices[0].message.content
    assert " Paris" in [each.token for each in reply.choices[0].logprobs.content]
    gateway.process.terminate()
    assert (await gateway.exit_code(), gateway.processes()) == (0, [])


@pytest.mark.parametrize("drain_timeout", [30, 0])
async def test_sigterm_drains_then_exits_0_and_the_log_holds_no_secret(cluster, tiny, daemon, tmp_path, drain_timeout):
    target = cluster.target(tiny)
    target.slow_down(0.01)
    (key_file := tmp_path / "key").write_bytes("secret-1\r\n".encode("utf-8-sig"))
    settings = {"PORT": "0", "TARGET": f"{target.address} {unused_address()}", "POLICY": "fixed"}
    settings |= {"API_KEY_FILE": str(key_file), "DRAIN_TIMEOUT": str(drain_timeout)}
    env = {f"DRAFTLANE_SERVE_{name}": value for name, value in settings.items()}
    gateway = daemon(
        "serve", env=env | {"DRAFTLANE_ADMIN_KEY": "secret-2", "DRAFTLANE_SERVE_SERVICE_HOST": "127.0.0.1"}
    )
    async with Client((await gateway.ready())["url"]) as client:
        assert (await client.call("POST", COMPLETIONS, json=LONG))[0] == 401
        client.http.headers["Authorization"] = "Bearer secret-1"
        streaming = asyncio.create_task(client.events(COMPLETIONS, **LONG))
        await eventually(lambda: len(target.requests) > 3)
        gateway.process.terminate()
        events = await streaming
    assert len(events) == 100 if drain_timeout else events[-1]["error"]["code"] == "target_unavailable"
    assert await gateway.exit_code() == 0
    assert target.is_empty
    assert [json.loads(line)["event"] for line in gateway.lines][-3:] == ["draining", "request", "stopped"]
    assert not [line for line in gateway.lines if "secret" in line or "private" in line]


async def test_ctrl_c_ends_serve_with_130(cluster, tiny, daemon):
    gateway = daemon("serve", "--port=0", "--target", cluster.target(tiny).address, "--policy=fixed")
    await gateway.ready()
    gateway.process.send_signal(signal.SIGINT)
    assert await gateway.exit_code() == 130
    assert "Traceback" not in "".join(gateway.lines)


async def test_swap_drafter_and_status(cluster, tiny, similar, tmp_path):
    save_tokenizer(save_model(tmp_path), byte_characters()[::-1])
    first, second, wrong = map(cluster.drafter, (tiny, similar, tmp_path))
    async with serving([cluster.target(tiny)], [first], admin_key="k") as gateway:
        at = f"--gateway={gateway.url}/v1/"
        env = {"DRAFTLANE_ADMIN_KEY": "k"}
        (await run_beside("swap-drafter", second.address, at)).assert_clean_failure("401", "admin key")
        assert str(similar) in (await run_beside("swap-drafter", second.address, at, env=env)).stdout
        refused = await run_beside("swap-drafter", wrong.address, at, env=env)
        refused.assert_clean_failure("tokenizer", "differs", "nothing changed")
        assert (await gateway.post(CHAT, messages=[{"role": "user", "content": "x"}], ignore_eos=True))["usage"][
            "drafts"
        ]["accepted"]
        assert (bool(first.requests), bool(second.requests)) == (False, True)
        shown = (await run_beside("status", at)).stdout
        assert f"drafter {second.address}: not in use: no request is running" in shown
        assert json.loads((await run_beside("swap-drafter", "none", at, "--json", env=env)).stdout)["drafters"] == []


async def test_bench_load_tests_a_gateway(cluster, tiny, tmp_path):
    target = cluster.target(tiny)
    target.slow_down(0.005)  # or a reply could end before the next one's request has arrived
    async with serving([target], [cluster.drafter(tiny)], keys={"k": "default"}) as gateway:
        flags = "--tokens=96", "--rounds=2", "--streams=1,3", "--temperature=1", "--out", tmp_path
        command = await run_beside("bench", "--gateway", gateway.url, *flags, env={"DRAFTLANE_API_KEY": "k"})
    assert (command.code, command.stderr) == (0, "")
    cells = json.loads((tmp_path / "report.json").read_text())["cells"]
    assert [(cell["arm"], cell["acceptance"]) for cell in cells[::2]] == [("plain", None)] * 4
    assert [(cell["arm"], cell["acceptance"] > 0.9) for cell in cells[1::2]] == [("fixed", True)] * 4
    assert all(cell["method"] == "blocks" and cell["ratio_interval"] for cell in cells[1::2])
    assert all(cell["tokens_equal"] and cell["tokens_compared"] > 40 and cell["tokens_per_second"] for cell in cells)
    assert gateway.url in (tmp_path / "report.html").read_text()


def test_mistakes_are_one_line(tmp_path):
    (tmp_path / "empty").touch()
    nobody = f"http://{unused_address()}"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            (["serve", f"--port={taken.getsockname()[1]}"], "cannot listen"),
            (["serve", "--api-key-file", tmp_path / "empty"], "must hold one key"),
            (["status", "--gateway", nobody], "unreachable"),
            (["swap-drafter", "nowhere", "--gateway", nobody], "HOST:PORT"),
            (["bench", "--gateway", nobody, "--policy=fixed"], "takes no flag"),
        ):
            run(*arguments).assert_clean_failure(cause)


def test_every_flag_has_a_variable_of_its_own():
    commands = with_variables().commands.values()
    variables = [option.envvar for command in commands for option in command.params if option.opts[0][0] == "-"]
    assert len(set(variables)) == len(variables)
    assert {"DRAFTLANE_TARGET_MODEL", "DRAFTLANE_SWAP_DRAFTER_GATEWAY", "DRAFTLANE_GENERATE_JSON"} < set(variables)
