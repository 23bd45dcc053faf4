"""Inputs that could let one client hurt the others. Each gives the status of every request that it made."""

import asyncio
import io
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
_WIDE = {"messages": HELLO, "n": 128, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
_DEAF_SECONDS = 20
_TRIES = 120


def _encoded(body: dict[str, Any]) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Sender:
    http: aiohttp.ClientSession
    url: str

    async def post(
        self, path: str, body: dict[str, Any] | bytes, *, read_after: float = 0, read: bool = True, tries: int = _TRIES
    ) -> int:
        """Posts a body, and tries again after a 429, so that no input escapes the test by being refused."""
        for _ in range(tries):
            data = io.BytesIO(body if isinstance(body, bytes) else _encoded(body))
            async with self.http.post(path, data=data) as response:
                if response.status != 429:
                    await asyncio.sleep(read_after)
                    while read and await response.content.readany():
                        pass
                    break
            await asyncio.sleep(1)
        return response.status


async def _send(path: str, body: bytes, count: int, sender: Sender) -> list[int]:
    return list(
        await asyncio.gather(*(sender.post(path, body, tries=_TRIES if count < 100 else 3) for _ in range(count)))
    )


async def _in_a_row(sender: Sender) -> list[int]:
    return [await sender.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1}) for _ in range(40)]


async def _slow_readers(sender: Sender) -> list[int]:
    body = _WIDE | {"stream": True, "max_tokens": 200}
    return list(
        await asyncio.gather(*(sender.post(CHAT, body, read_after=_DEAF_SECONDS, read=r) for r in (True, False)))
    )


def _inputs() -> dict[str, Callable[[Sender], Awaitable[list[int]]]]:
    def send(body: dict[str, Any], count: int = 1, size: int = 0) -> Callable[[Sender], Awaitable[list[int]]]:
        return partial(_send, CHAT if "messages" in body else COMPLETIONS, _encoded(body).ljust(size), count)

    many = {"messages": HELLO, "n": 128, "max_tokens": 50, "ignore_eos": True}
    return {
        "340,000 invalid biases": send({"messages": HELLO, "logit_bias": {f"x{n}": 0 for n in range(340_000)}}),
        "260,000 content parts": send({"messages": [{"role": "user", "content": [{"type": "text"}] * 260_000}]}),
        "a million prompts": send({"prompt": [[1]] * 10**6}),
        "two million token ids": send({"prompt": [1] * 2 * 10**6}),
        "40 requests on a kept connection": _in_a_row,
        "a whole reply of 128 x 1,000 tokens x 20 alternatives": send(_WIDE | {"max_tokens": 1000}),
        "520 bodies of 4 MiB": send({"prompt": "Hello", "max_tokens": 1}, 520, 4 * 2**20),
        "two wide streams, read late or never": _slow_readers,
        "60 prompts of 600,000 characters": send({"prompt": "lorem ipsum " * 50_000}, 60),
        "128 choices, 16 long stop strings": send(many | {"stop": [f" {c}" * 128 for c in "abcdefghijklmnop"]}),
        "128 choices, 1,024 biases": send(many | {"logit_bias": dict.fromkeys(map(str, range(1024)), 0.5)}),
        "128 choices of 8,000 tokens of prompt": send(
            many | {"messages": [{"role": "user", "content": " a b" * 4000}], "stream": True}
        ),
    }


INPUTS = _inputs()
