"""One arm's run against a deployed gateway, where only what a client can see is known."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any

from draftlane.bench.run import Load, Run, keep_streams_busy
from draftlane.errors import InvalidRequestError, ServiceUnavailableError
from draftlane.gateway.client import GatewayClient
from draftlane.request import Message, Request

_STREAM_OPTIONS = {"include_usage": True, "continuous_usage_stats": True, "include_draft_time": True}


def targets_of(model: str | None, status: dict[str, Any]) -> list[dict[str, Any]]:
    names = sorted({row["served_model_name"] for row in status["targets"] if "served_model_name" in row})
    if (model and names and model not in names) or (not model and names[1:]):
        raise InvalidRequestError(f"--model must be one of the gateway's: {', '.join(names)}")
    return [row for row in status["targets"] if not model or row.get("served_model_name", model) == model]


def describe_gateway(status: dict[str, Any], url: str) -> dict[str, Any]:
    """As `describe_run` does, from the first target."""
    if not (target := next((row for row in status["targets"] if row["in_use"]), None)):
        raise ServiceUnavailableError(f"the gateway at {url} is not ready: {status['targets'][0]['reason']}")

    def describe(row: dict[str, Any]) -> dict[str, Any]:
        return {"model": row["model"], "revision": row["revision"] or None, "hardware": row["hardware"]}

    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "version": status["version"],
        "gateway": url,
        **{name: target[name] for name in ("numerics_id", "inexact", "hardware")},
        "target": describe(target),
        "drafters": [describe(row) for row in status["drafters"] if row["attached"]],
    }


class _Width:
    """Counts time and tokens while every stream is between its first token and its last."""

    def __init__(self, run: Run) -> None:
        self.decoding = 0
        self._run, self._last = run, 0.0

    def count(self, tokens: int) -> None:
        now = asyncio.get_running_loop().time()
        if self.decoding == self._run.load.streams:
            self._run.totals.update({"tokens": tokens, "ms": (now - self._last) * 1000})
        self._last = now


async def run_http_arm(
    gateway: GatewayClient,
    load: Load,
    first_prompt: int,
    on_tokens: Callable[[int], None],
    *,
    draft: bool,
    model: str | None,
) -> Run:
    run, finished = Run(load), asyncio.Event()
    width = _Width(run)

    async def tokens_of(request: Request) -> AsyncIterator[Sequence[int]]:
        messages = [message.as_dict() for message in request.prompt if isinstance(message, Message)]
        body = {
            **({"messages": messages} if messages else {"prompt": request.prompt}),
            **{"cache_salt": request.cache_salt, "model": model},
            **{"max_tokens": request.max_tokens, "temperature": load.temperature, "seed": request.sampling.seed},
            **{"draft": draft, "return_token_ids": True, "stream_options": _STREAM_OPTIONS},
        }
        before: dict[str, Any] = {}
        async with aclosing(gateway.events(body)) as events:
            async for event in events:
                if finished.is_set() or not event["choices"]:
                    continue
                choice, drafts = event["choices"][0], event["usage"]["drafts"]
                width.count(1)
                width.decoding += (not before) - bool(choice["finish_reason"])
                for total, name in (("drafted", "drafted"), ("accepted", "accepted"), ("ms", "hidden_hold_ms")):
                    run.totals[total] += drafts[name] - before.get(name, 0)
                before = drafts
                run.produced += 1
                on_tokens(1)
                yield choice["token_ids"]
                if run.tokens_to_go <= 0:
                    finished.set()

    return await keep_streams_busy(run, finished, tokens_of, first_prompt)
