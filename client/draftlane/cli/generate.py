"""`draftlane generate`."""

import asyncio
import dataclasses
import json
import sys
import time
from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from draftlane.bench.oracle import first_difference
from draftlane.chat.messages import Message
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.policy_options import DraftingOptions
from draftlane.coordinator import Coordinator
from draftlane.engine.trace import Trace
from draftlane.errors import GenerationError
from draftlane.policy import PLAIN
from draftlane.request import Reply, Request, fresh_salt
from draftlane_proto.sampling import Sampling


@dataclass(frozen=True)
class SamplingOptions:
    temperature: Annotated[float, Option(help="The sampling temperature. 0 is greedy.")] = 0.0
    seed: Annotated[int | None, Option(help="The sampling seed. [default: drawn at random, and shown by --json]")] = (
        None
    )
    top_k: Annotated[int, Option(help="Keep only this many of the likeliest tokens. 0 keeps all.")] = 0
    top_p: Annotated[float, Option(help="Keep the likeliest tokens that add up to this probability.")] = 1.0
    min_p: Annotated[float, Option(help="Drop tokens under this share of the likeliest one's probability.")] = 0.0
    repetition_penalty: Annotated[float, Option(help="Over 1, penalise tokens of the prompt and the reply.")] = 1.0
    presence_penalty: Annotated[float, Option(help="Lower the logits of tokens that the reply has.")] = 0.0
    frequency_penalty: Annotated[float, Option(help="Lower a token's logit for each time the reply has it.")] = 0.0
    min_tokens: Annotated[int, Option(help="Do not end the reply before this many tokens.")] = 0
    logprobs: Annotated[int | None, Option(help="With --json, give log-probabilities and this many alternatives.")] = (
        None
    )
    logit_bias: Annotated[
        list[str] | None, Option(metavar="TOKEN=BIAS", help="Add to a token's logit. May be repeated.")
    ] = None

    def sampling(self) -> Sampling:
        pairs = [pair.partition("=") for pair in self.logit_bias or ()]
        try:
            biases = {int(token): float(bias) for token, _, bias in pairs}
        except ValueError:
            raise BadParameter(
                "each must be a token id and a number, such as 42=-5", param_hint="'--logit-bias'"
            ) from None
        return Sampling(**{**dataclasses.asdict(self), "logit_bias": biases})


@dataclass(frozen=True)
class _TimedReply:
    reply: Reply
    first_token_seconds: float
    seconds: float

    @property
    def decode_seconds(self) -> float:
        return self.seconds - self.first_token_seconds


def generate(
    prompt: Annotated[str, Argument(help="A user's message, or with --raw the text to continue.")],
    sampling: SamplingOptions,
    services: DeploymentOptions,
    drafting: DraftingOptions,
    max_tokens: Annotated[int, Option(help="The most tokens in the reply.")] = 256,
    stop: Annotated[list[str] | None, Option(help="End the reply before this text. May be repeated.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False,
    no_draft: Annotated[bool, Option("--no-draft", help="Decode plainly: no drafter and no copies.")] = False,
    compare: Annotated[bool, Option("--compare", help="Then decode plainly too, and compare bits and speed.")] = False,
    timeout: Annotated[float | None, Option(help="Seconds allowed for the reply.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object in place of the stream.")] = False,
) -> None:
    """Stream one reply."""
    if raw and system is not None:
        raise BadParameter("--system needs the chat template, which --raw skips")
    messages = [*([Message("system", system)] if system is not None else []), Message("user", prompt)]
    request = Request(
        prompt if raw else messages,
        max_tokens=max_tokens,
        sampling=sampling.sampling(),
        stop=stop or (),
        draft=not no_draft,
        timeout=timeout,
        logits_digests=compare,
        cache_salt=fresh_salt() if compare else "",
    )
    if no_draft:
        services = services.without_drafters()
    with drafting.tracing() as trace:
        asyncio.run(_generate(request, services, drafting, trace, compare=compare, as_json=as_json))


async def _generate(
    request: Request,
    services: DeploymentOptions,
    drafting: DraftingOptions,
    trace: Trace | None,
    *,
    compare: bool,
    as_json: bool,
) -> None:
    policy = drafting.as_policy() if request.draft else replace(PLAIN, run_ahead=drafting.run_ahead)
    async with (
        deploy(services) as at,
        Coordinator.connect(
            at.targets, at.drafters, policy=policy, calibration=drafting.calibration, trace=trace, tls=at.tls
        ) as coordinator,
    ):
        run = await _stream(coordinator, request, show=not as_json)
        plain = None
        if compare:
            if not as_json:
                print("\nDecoding the same request plainly, to compare...", file=sys.stderr)
            same_seed = dataclasses.replace(request.sampling, seed=run.reply.seed)
            again = dataclasses.replace(request, draft=False, sampling=same_seed, cache_salt=fresh_salt())
            plain = await _stream(coordinator, again, show=False)
    if plain and (difference := first_difference(run.reply, plain.reply)):
        raise GenerationError(f"drafted and plain decoding first differ at output position {difference['position']}")
    if as_json:
        print(json.dumps(_as_json(run, plain)))
    elif plain:
        _print_comparison(run, plain)


async def _stream(coordinator: Coordinator, request: Request, *, show: bool) -> _TimedReply:
    started = time.monotonic()
    arrivals = []
    replies = []
    try:
        async for chunk in coordinator.stream(request):
            arrivals.append(time.monotonic() - started)
            if chunk.reply:
                replies.append(chunk.reply)
            if show:
                print(chunk.text, end="", flush=True)
    finally:
        if show and arrivals:
            print(flush=True)
    return _TimedReply(replies[0], arrivals[0], arrivals[-1])


def _as_json(run: _TimedReply, plain: _TimedReply | None) -> dict[str, Any]:
    fields = dataclasses.asdict(run.reply) | {"first_token_seconds": run.first_token_seconds, "seconds": run.seconds}
    del fields["logits_digests"]
    return fields | ({"equals_plain": True, "plain_seconds": plain.seconds} if plain else {})


def _print_comparison(run: _TimedReply, plain: _TimedReply) -> None:
    reply = run.reply
    tokens = len(run.reply.token_ids)
    print(f"Same as plain decoding: all {tokens} tokens, and their logits bit for bit.")
    print(f"Drafted: {run.seconds:6.2f} s, {reply.rounds} rounds, {reply.accepted} of {reply.drafted} drafts accepted")
    print(f"Plain:   {plain.seconds:6.2f} s, {plain.reply.rounds} rounds")
    decoding = f"; {plain.decode_seconds / run.decode_seconds:.2f}x after the first token" if run.decode_seconds else ""
    print(f"Speed-up: {plain.seconds / run.seconds:.2f}x{decoding}")
