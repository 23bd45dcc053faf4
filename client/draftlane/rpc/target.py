"""The calls that only a target answers."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from draftlane.protocol import RunReply, Timing, TokenizerFiles
from draftlane.rpc.clients import NO_DEMAND, ConnectionLostError, ServiceClient, retry_lost_connection
from draftlane.rpc.streams import CallStreams, deadline, try_write, upload
from draftlane_proto.fusion import Features, Fusion
from draftlane_proto.messages import Demand, Entry, Outcome, Status, Verdict, WeightsVersion, Window
from draftlane_proto.splicing import taken_features
from draftlane_proto.trees import Branch
from draftlane_proto.v1 import model_pb2, target_pb2, target_pb2_grpc
from draftlane_proto.wire import (
    add_drafts,
    decode_step_response,
    demand_to_wire,
    entry_to_wire,
    fusion_to_wire,
    share_from_wire,
    status_from_wire,
    undrafted_window_to_wire,
    verdict_from_wire,
    weights_to_wire,
    window_to_wire,
)

STEP_TIMEOUT = 120.0
_TOKENIZER_TIMEOUT = 60.0
_ADAPTER_TIMEOUT = 600.0  # like the next, it covers a wait for other lanes to end
_UPDATE_TIMEOUT = 3600.0

StepSender = Callable[[float], Awaitable[tuple[list[Verdict], Timing]]]
"""Sends a Step, with a timeout."""


class TargetClient(ServiceClient):
    role = "target"

    def _open_channel(self) -> None:
        super()._open_channel()
        self._target: Any = target_pb2_grpc.TargetServiceStub(self._channel)
        self._steps = CallStreams(self._channel, "/draftlane.v1.TargetService/Step")
        self._take_features: Any = self._channel.unary_unary("/draftlane.v1.TargetService/TakeFeatures")

    @retry_lost_connection
    async def tokenizer(self) -> TokenizerFiles:
        with self.errors():
            call = self._model.GetTokenizer(model_pb2.GetTokenizerRequest(), timeout=_TOKENIZER_TIMEOUT)
            pieces = [piece async for piece in call]
        first = pieces[0]
        whole = b"".join(piece.tokenizer_json for piece in pieces)
        return TokenizerFiles(
            tokenizer_json=whole,
            chat_template=first.chat_template,
            special_tokens=dict(first.special_tokens),
            eos_token_ids=frozenset(first.eos_token_ids),
            control_tokens=tuple(first.control_tokens),
            defaults=dict(first.defaults),
            tool_chat_template=first.tool_chat_template,
        )

    async def put_fusion(self, fusion: Fusion, weights: AsyncIterator[bytes], timeout: float) -> None:
        """Uploads a head's fusion. The target may answer before it has all the weights."""
        with self.errors():
            first = target_pb2.PutFusionRequest(fusion=fusion_to_wire(fusion))
            await upload(self._target.PutFusion(timeout=timeout), first, weights)

    async def put_adapter(self, digest: str, config: bytes, weights: AsyncIterator[bytes], *, only_check: bool) -> None:
        with self.refusals():
            first = target_pb2.PutAdapterRequest(digest=digest, config=config, only_check=only_check)
            await upload(self._target.PutAdapter(timeout=_ADAPTER_TIMEOUT), first, weights)

    async def update_weights(self, version: WeightsVersion) -> None:
        request = target_pb2.UpdateWeightsRequest(version=weights_to_wire(version))
        with self.refusals():
            await self._target.UpdateWeights(request, timeout=_UPDATE_TIMEOUT)

    async def reset_prefix_cache(self) -> None:
        with self.errors():
            await self._target.ResetPrefixCache(target_pb2.ResetPrefixCacheRequest(), timeout=STEP_TIMEOUT)

    async def take_features(self, ticket: int, timeout: float) -> list[Features]:
        with self.errors():
            request = target_pb2.TakeFeaturesRequest(ticket=ticket).SerializeToString()
            return taken_features(await self._take_features(request, timeout=timeout))

    async def restore(self, numerics_id: str, salt: bytes, adapter_digest: str, tokens: Sequence[int]) -> int:
        """Has the target bring these tokens' pages in from its tiers. Returns how many of the tokens it then has."""
        request = target_pb2.RestoreRequest(
            numerics_id=numerics_id, cache_salt=salt, adapter_digest=adapter_digest, tokens=tokens
        )
        with self.errors():
            reply = await self._target.Restore(request, timeout=STEP_TIMEOUT)
        return min(int(reply.held_length), len(tokens))

    def step_request(
        self, numerics_id: str, windows: Sequence[Window], demand: Demand, passes: int = 0, leaving: Sequence[str] = ()
    ) -> target_pb2.StepRequest:
        return target_pb2.StepRequest(
            numerics_id=numerics_id,
            windows=[window_to_wire(window, self._sampling_of(window.entry)) for window in windows],
            demand=demand_to_wire(demand),
            run_ahead=passes,
            leaving=leaving,
        )

    def open_run(self, timeout: float) -> "RunStream":
        return RunStream(self, self._steps, timeout)

    async def step(
        self, numerics_id: str, windows: Sequence[Window], timeout: float, demand: Demand = NO_DEMAND
    ) -> tuple[list[Verdict], Timing]:
        """Has the target make one pass.

        A failed Step is not retried here, since only the caller knows whether it may have crashed the target.
        """
        return await self.prepare_step(numerics_id, windows, demand)(timeout)

    def prepare_step(self, numerics_id: str, windows: Sequence[Window], demand: Demand) -> StepSender:
        """Converts a Step, and returns what sends it. Until that is called, the windows may still be given drafts."""
        request = target_pb2.StepRequest(
            numerics_id=numerics_id,
            windows=[undrafted_window_to_wire(window, self._sampling_of(window.entry)) for window in windows],
            demand=demand_to_wire(demand),
        )
        messages = list(request.windows)

        async def send(timeout: float) -> tuple[list[Verdict], Timing]:
            started = time.monotonic()
            for message, window in zip(messages, windows, strict=True):
                add_drafts(message, window)
            has_features = any(window.fusion_digest for window in windows)
            with self.errors():
                encoded = await self._steps(request.SerializeToString(), timeout=timeout)
                reply, verdicts = decode_step_response(encoded, has_features=has_features)
            self._require_all_answered(len(windows), len(verdicts))
            share = share_from_wire(reply.share) if demand.coordinator_id else None
            return verdicts, self.take_report(reply.report, started, share)

        return send

    async def score(
        self, numerics_id: str, entry: Entry, branches: Sequence[Branch], timeout: float
    ) -> tuple[Status, list[list[float]], Timing]:
        started = time.monotonic()
        lane = entry_to_wire(entry, self._sampling_of(entry))
        request = target_pb2.ScoreRequest(numerics_id=numerics_id, lane=lane)
        for branch in branches:
            request.branches.add(tokens=branch.tokens, scored=branch.scored)
        with self.errors():
            reply = await self._target.Score(request, timeout=timeout)
        status = status_from_wire(reply.status)
        asked = len(branches) if status.outcome is Outcome.OK else 0
        self._require_all_answered(asked, len(reply.scores))
        timing = self.take_report(reply.report, started)
        return status, [list(each.logprobs) for each in reply.scores], timing


class RunStream:
    """One run's requests and replies. One task may send while another receives."""

    def __init__(self, client: TargetClient, streams: CallStreams, timeout: float) -> None:
        self._client = client
        self._streams = streams
        self._timeout = timeout
        self._stream = streams.take(timeout)
        self._started = time.monotonic()
        self._first: bytes | None = None  # until it is answered
        self._num_sent = 0
        self._is_broken = False

    @property
    def is_old(self) -> bool:
        """Whether the stream's deadline is so near that the run must end."""
        return bool(self._stream.time_remaining() < self._timeout)

    async def send(
        self, numerics_id: str, windows: Sequence[Window], demand: Demand, passes: int, leaving: Sequence[str]
    ) -> None:
        """Adds the windows' lanes to the run, takes out those that are `leaving`, and allows it `passes` more."""
        request = self._client.step_request(numerics_id, windows, demand, passes, leaving).SerializeToString()
        if not self._num_sent:
            self._first = request
        self._num_sent += 1
        if not await try_write(self._stream, request):
            self._is_broken = True

    async def receive(self) -> RunReply:
        """Waits for the next pass. If the stream fails before its first reply, the request is tried as a unary Step."""
        client = self._client
        first = self._first
        with client.errors():
            async with deadline(self._timeout):
                encoded = None if self._is_broken else await self._stream.read()
                if not isinstance(encoded, bytes):
                    if not first or self._num_sent > 1:
                        raise ConnectionLostError(f"the target at {client.address} has closed its stream")
                    encoded = await self._streams.unary(first, timeout=self._timeout)
                    self._is_broken = True
            reply = target_pb2.StepResponse.FromString(encoded)
        share = share_from_wire(reply.share) if reply.answered else None
        timing = client.take_report(reply.report, self._started, share)
        self._first = None
        if not first:
            timing.total_ms = timing.queue_ms + timing.compute_ms
        return RunReply(
            num_answered=reply.answered,
            verdicts=list(map(verdict_from_wire, reply.verdicts)),
            ahead=list(map(verdict_from_wire, reply.ahead)),
            is_running=reply.running,
            timing=timing,
        )

    def close(self, *, is_quiet: bool) -> None:
        self._streams.put_back(self._stream, is_quiet=is_quiet and not self._is_broken)
