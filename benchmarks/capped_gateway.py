"""A real gateway with 1 GiB, for a tiny random model that has the default pair's tokenizer and context."""

import asyncio
import json
import os
import resource
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from benchmarks.hostile_clients import CHAT, HELLO, Sender
from draftlane.cli.services import DEFAULT_DRAFTER

MEMORY_CAP_BYTES = 2**30


@dataclass(frozen=True)
class Gateway:
    url: str
    process: psutil.Process
    sender: Sender

    @property
    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    @property
    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def reset_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")


def save_model(folder: str) -> None:
    import transformers

    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model("llama", vocab_size=49152, max_position_embeddings=8192, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(DEFAULT_DRAFTER).save_pretrained(folder)


@asynccontextmanager
async def capped_gateway(target: str, *flags: str, keys: Mapping[str, str] | None = None) -> AsyncIterator[Gateway]:
    """Runs a gateway with default settings, and a cap on its data segment, so that an allocation past it fails.

    `keys` are by name, and the gateway's sender has the first.
    """
    listed = {"DRAFTLANE_API_KEYS": "\n".join(f"{name}={key}" for name, key in keys.items())} if keys else {}
    headers = {"Authorization": f"Bearer {next(iter(keys.values()))}"} if keys else {}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "draftlane", "serve", "--port=0", f"--target={target}", *flags),
        env=os.environ | listed,
        stderr=asyncio.subprocess.PIPE,
        preexec_fn=partial(resource.setrlimit, resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES)),
    )
    assert process.stderr
    try:
        while (record := json.loads(await process.stderr.readline()))["event"] != "ready":
            pass
        log = asyncio.create_task(process.stderr.read())
        timeout = aiohttp.ClientTimeout(total=900)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(record["url"], connector=connector, timeout=timeout, headers=headers) as http:
            await (sender := Sender(http, record["url"])).post(CHAT, {"messages": HELLO, "max_tokens": 8})
            yield Gateway(record["url"], psutil.Process(process.pid), sender)
    finally:
        process.kill()
        await process.wait()
    if errors := [
        line for line in (await log).splitlines() if b'"level": "error"' in line and b"/dev/full" not in line
    ]:
        print(f"The gateway logged {len(errors)} errors. The first: {errors[0][:300]!r}")
