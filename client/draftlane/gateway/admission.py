"""What the gateway has taken on, and the limits on that: bodies being read, requests waiting, and their memory."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from draftlane.chat.messages import Message
from draftlane.engine.engine import Engine
from draftlane.engine.job import Job, JobObserver
from draftlane.gateway.access import AccessRecord, record_of
from draftlane.gateway.errors import ApiError
from draftlane.gateway.memory import Account, MemoryPool
from draftlane.gateway.quotas import Quota, Quotas
from draftlane.gateway.request_metrics import Metrics, Timer
from draftlane.gateway.requests import ReplyOptions
from draftlane.gateway.shares import Shares
from draftlane.gateway.visit import Visit
from draftlane.lanes.lane import Lane
from draftlane.request import Request
from draftlane.turns import Owner, Turns

Parsed = TypeVar("Parsed")

MAX_BACKLOG_TOKENS = 2048  # a stream's lanes pause while it has more unsent tokens than this
_LEAST_BODY_POOL_BYTES = 96 * 2**20
_BODIES_IN_POOL = 4
_LEAST_PIECE_BYTES = 2**12
# The memory that each part of a request takes. These were measured, and rounded up.
_BYTES_PER_LANE = 4096
_BYTES_PER_PROMPT_TOKEN = 20
_BYTES_PER_ITEM = 40
_BYTES_PER_MESSAGE = 400
_BYTES_PER_JSON_BYTE = 20
_BYTES_PER_PREDICTED_CHARACTER = 8


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_queue: int = 512
    max_body_bytes: int = 4 * 2**20
    request_memory_bytes: int = 192 * 2**20
    max_connections: int = 4096
    client_timeout_seconds: float = 60


class Admission:
    """Admits requests within the gateway's limits. It counts choices, so a request with n = 4 counts as four."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self.engine = engine
        self.limits = limits
        self.metrics = Metrics(engine)
        self.bodies = MemoryPool(max(_LEAST_BODY_POOL_BYTES, _BODIES_IN_POOL * limits.max_body_bytes), "bodies")
        self.requests = MemoryPool(limits.request_memory_bytes, "prompts and replies")
        self.writing_turns = Turns()
        self.quotas = Quotas()
        self._jobs: set[Job] = set()

    def running(self, model: str | None = None) -> int:
        return self.engine.load(model).num_running

    def waiting(self, model: str | None = None) -> int:
        """Counts the choices that wait for a target, pages or rows.

        Those that wait for their own client are left out, since they fill no queue and call for no more targets.
        """
        return self._count(model, paused=False) - self.running(model)

    def paused(self, model: str | None = None) -> int:
        return self._count(model, paused=True)

    def _count(self, model: str | None, *, paused: bool) -> int:
        return sum([job.unfinished for job in self._jobs if job.paused == paused and model in (None, job.model)])

    def quota_of(self, visit: Visit) -> Quota:
        return self.quotas.of(visit.caller.key_name, visit.caller.policy)

    async def read(self, visit: Visit, parse: Callable[[bytes], Parsed]) -> Parsed:
        pieces = list[bytes]()
        with visit.account_in(self.bodies) as account:
            try:
                async with visit.while_it_has_memory():
                    await self._receive(visit.request, account, pieces)
                async with visit.while_wanted():
                    size_bytes = account.held_bytes
                    return await self.engine.workers.run(visit.owner, size_bytes, lambda: parse(b"".join(pieces)))
            except ClientDisconnect:
                raise ApiError(499, "the body was cut short", code="client_left") from None
            finally:
                pieces.clear()

    async def _receive(self, request: HttpRequest, account: Account, pieces: list[bytes]) -> None:
        """Reads the body into `pieces`.

        Bytes count as they arrive, so a client cannot hold room by only promising them.
        """
        limit = self.limits.max_body_bytes
        too_large = partial(ApiError, 413, f"the body is over the limit of {limit} bytes", code="body_too_large")
        if (declared := int(request.headers.get("content-length", 0))) > limit:
            raise too_large()
        account.require_room(declared)
        async for piece in request.stream():
            if account.held_bytes + len(piece) > limit:
                raise too_large()
            account.reserve(len(piece))
            if pieces and len(pieces[-1]) < _LEAST_PIECE_BYTES:  # small pieces are joined, since each has an overhead
                pieces[-1] += piece
            else:
                pieces.append(piece)

    @contextmanager
    def admit(
        self, visit: Visit, model: str | None, requests: Sequence[Request], options: ReplyOptions, quota: Quota
    ) -> Iterator[Job]:
        owner = visit.owner
        record = record_of(visit.request.scope)
        self._require_room_in_queue(owner)
        with visit.account_in(self.requests) as account:
            account.reserve(_size_bytes(requests) + _BYTES_PER_JSON_BYTE * options.echoed_bytes)
            observer = _Observer(
                account,
                quota,
                Timer(self.metrics, record.key_name),
                record,
                prompt_logprobs=requests[0].prompt_logprobs,
                kept_bytes_a_token=options.bytes_per_token,
            )
            backlog = MAX_BACKLOG_TOKENS if options.stream else None
            job = self.engine.submit(
                requests,
                key=owner.key,
                tenant=owner.tenant,
                standing=visit.caller.policy.standing,
                scope=visit.caller.policy.learning_scope or "",
                model=model,
                observer=observer,
                max_backlog=backlog,
            )
            del requests  # so that they are freed as soon as the job has no use for them
            self._jobs.add(job)
            try:
                yield job
            finally:
                self._jobs.remove(job)
                record.model = job.model if job.model in self.engine.models else None
                self.metrics.of(record.model).abandoned.inc(job.unanswered)
                job.close()

    def _require_room_in_queue(self, owner: Owner) -> None:
        """Raises if the queue is full and this owner has its fair share of all the choices, running ones included."""
        if (waiting := self.waiting()) < self.limits.max_queue:
            return
        shares = Shares((job.sender, job.unfinished) for job in self._jobs if not job.paused)
        if not shares.is_fair(owner, 1, self.limits.max_queue + self.running()):
            raise ApiError(429, f"the queue is full: {waiting} requests are waiting", code="queue_full")


class _Observer(JobObserver):
    def __init__(
        self,
        account: Account,
        quota: Quota,
        timer: Timer,
        record: AccessRecord,
        *,
        prompt_logprobs: int | None,
        kept_bytes_a_token: int,
    ) -> None:
        self._quota = quota
        self._prompt_tokens = 0  # that the key has been charged
        self._kept_bytes_a_token = kept_bytes_a_token
        self._account = account
        self._timer = timer
        self._record = record
        self._bytes_a_token = _BYTES_PER_PROMPT_TOKEN + (0 if prompt_logprobs is None else 8 * (1 + prompt_logprobs))
        self._bytes_without_lanes = account.held_bytes
        self._arrived = time.monotonic()
        self._output_bytes: dict[str, int] = {}  # by lane

    def on_start(self) -> None:
        self._account.add(self._bytes_without_lanes - self._account.held_bytes)
        self._quota.spend(-self._prompt_tokens)
        self._prompt_tokens = 0

    def on_prompt(self, num_tokens: int) -> None:
        self._account.reserve(num_tokens * self._bytes_a_token)
        if not self._prompt_tokens:
            self._quota.require_tokens()  # again, since requests that arrive together all pass the first check
        self._quota.spend(num_tokens)
        self._prompt_tokens += num_tokens

    def on_tokens(self, lane: Lane, count: int) -> None:
        self._timer.on_tokens(lane, count)
        if not self._output_bytes:
            self._record.first_token_seconds = round(time.monotonic() - self._arrived, 4)
        self._quota.spend(count if lane.name in self._output_bytes else count - lane.output.cached_tokens)
        before = self._output_bytes.get(lane.name, 0)
        self._output_bytes[lane.name] = lane.output.size_bytes + self._kept_bytes_a_token * lane.output_length
        self._account.add(self._output_bytes[lane.name] - before)


def _size_bytes(requests: Sequence[Request]) -> int:
    """Estimates the memory of one body's choices, before any prompt is tokenised."""
    first = requests[0]
    prompts = {id(request.prompt): request.prompt for request in requests}
    shared = 2 * sum(map(sys.getsizeof, first.stop)) + 2 * _BYTES_PER_ITEM * len(first.stop_token_ids)
    shared += _BYTES_PER_JSON_BYTE * first.schema_bytes + _BYTES_PER_PREDICTED_CHARACTER * len(first.prediction)
    each = _BYTES_PER_LANE + 2 * _BYTES_PER_ITEM * len(first.sampling.logit_bias) + len(first.prediction)
    return each * len(requests) + shared + sum(map(_prompt_bytes, prompts.values()))


def _prompt_bytes(prompt: str | Sequence[Message] | Sequence[int]) -> int:
    if isinstance(prompt, str):
        return sys.getsizeof(prompt)
    if not (prompt and isinstance(prompt[0], Message)):
        return _BYTES_PER_ITEM * len(prompt)
    texts = (text for message in prompt if isinstance(message, Message) for text in message.texts if text)
    num_calls = sum(len(message.tool_calls) for message in prompt if isinstance(message, Message))
    return _BYTES_PER_MESSAGE * (len(prompt) + num_calls) + sum(map(sys.getsizeof, texts))
