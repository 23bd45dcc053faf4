"""Has a target write the replies that `train-head` trains on, each with its raw taps and top choices."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from draftlane.chat.messages import Message
from draftlane.coordinator import Coordinator, running
from draftlane.engine.engine import Engine
from draftlane.engine.router import EngineOptions
from draftlane.errors import IncompatibleServiceError, PromptTooLongError
from draftlane.lanes.lane import Lane
from draftlane.policy import Policy
from draftlane.replicas.drafter import DrafterReplica
from draftlane.replicas.sample_sink import CollectionLimits
from draftlane.replicas.target import TargetReplica
from draftlane.request import Request, fresh_salt
from draftlane.rpc.transport import Transport
from draftlane.tasks import cancel
from draftlane_proto.fusion import Fusion
from draftlane_proto.samples import Sample


class Teacher:
    limits = CollectionLimits(share=1.0, sample_bytes=2**28, total_bytes=2**33)

    def __init__(self, fusion: Fusion, tokenizer_fingerprint: str, keep: Callable[[str, Sample], None]) -> None:
        """`keep` is given each request's id, with its sample."""
        self.num_too_long = 0
        self._fusion = fusion
        self._tokenizer_fingerprint = tokenizer_fingerprint
        self._keep = keep
        self._error: OSError | None = None
        self._putting = asyncio.Lock()
        # Its own, so that every prefix which the target skips has its taps in one of these replies.
        self._salt = fresh_salt()

    async def teach(
        self, transport: Transport, targets: Sequence[str], requests: Iterator[Request], *, streams: int, seconds: float
    ) -> None:
        """Sends the requests, until they or the seconds run out. A reply that is then unfinished is kept as it is."""
        engine = Engine(transport, EngineOptions(policy=Policy("fixed", depth=0, run_ahead="off"), sample_sink=self))
        async with running(engine, targets, ()) as coordinator:
            info = (await engine.lane_factory(None)).info
            if info.tokenizer_fingerprint != self._tokenizer_fingerprint:
                raise IncompatibleServiceError(
                    f"the target serves {info.model}, whose tokenizer is not --target-model's"
                )
            workers = [
                asyncio.create_task(self._work(engine, coordinator, requests, is_templated=info.has_chat_template))
                for _ in range(streams)
            ]
            try:
                ended, _ = await asyncio.wait(workers, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
            finally:
                await cancel(*workers)
        for error in [self._error, *[worker.exception() for worker in ended]]:
            if error:
                raise error

    def fusion_for(self, lane: Lane, target: TargetReplica, drafters: Iterable[DrafterReplica]) -> Fusion | None:
        return self._fusion if target.fusions.has(self._fusion) else None

    def put(self, lane: Lane, sample: Sample, *, fusion: Fusion, began: float) -> None:
        try:
            self._keep(lane.request.request_id, sample)
        except OSError as error:
            self._error = error

    async def _work(
        self, engine: Engine, coordinator: Coordinator, requests: Iterator[Request], *, is_templated: bool
    ) -> None:
        while not self._error and (request := next(requests, None)):
            async with self._putting:
                await engine.put_raw_fusion(self._fusion)
            prompt = request.prompt
            if not is_templated:
                prompt = "\n\n".join(message.content for message in prompt if isinstance(message, Message))
            try:
                await coordinator.generate(replace(request, prompt=prompt, cache_salt=self._salt))
            except PromptTooLongError:
                self.num_too_long += 1
