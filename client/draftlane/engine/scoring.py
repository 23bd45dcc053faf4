"""Scores many texts on one target. Each call is one pass, for which it takes its turn with the scheduler."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from draftlane.engine.scheduler import Scheduler
from draftlane.errors import GenerationError, InvalidRequestError, PromptTooLongError, ServiceUnavailableError
from draftlane.lanes.adapter import Adapter
from draftlane.lanes.cursor import CacheCursor
from draftlane.replicas.target import TargetReplica
from draftlane.request import salt_of
from draftlane.rpc.target import STEP_TIMEOUT
from draftlane.tasks import RETRY_SECONDS
from draftlane.turns import Owner
from draftlane_proto.history import History, common_length
from draftlane_proto.messages import Entry, Outcome, Window
from draftlane_proto.sampling import Sampling
from draftlane_proto.trees import MAX_BRANCHES, Branch


@dataclass(frozen=True)
class Continuation:
    prompt: tuple[int, ...]
    tokens: tuple[int, ...]  # the tokens to score


class Scoring:
    def __init__(
        self,
        target: TargetReplica,
        scheduler: Scheduler,
        *,
        adapter: Adapter | None,
        cache_salt: str,
        owner: Owner,
        is_batch: bool,
        patience: float,
    ) -> None:
        self.cached_tokens: int | None = None  # those that the target already had, once it has said
        self._scheduler = scheduler
        self._client = target.client
        self._info = target.info
        self._loss = target.loss
        self._adapters = target.adapters
        self._adapter = adapter
        self._salt = salt_of(cache_salt)
        self._owner = owner
        self._is_batch = is_batch
        self._patience = patience
        self._cursor = CacheCursor()
        self._history = History()

    async def run(self, texts: Sequence[Continuation]) -> list[list[float]]:
        """Returns the log-probability of each token of each continuation."""
        for text in texts:
            self._check(text)
        order = sorted(range(len(texts)), key=lambda index: (texts[index].prompt, texts[index].tokens))
        found: list[list[float]] = []
        most = MAX_BRANCHES
        give_up_at = None
        clock = asyncio.get_running_loop().time
        loan = ExitStack()
        try:
            while pending := [texts[index] for index in order[len(found) : len(found) + most]]:
                group, trunk, rows = self._next_tree(pending)
                async with self._loss.scope():
                    scores = await self._score(group, trunk, rows)
                if scores:
                    loan.close()
                    found += scores
                    most = min(MAX_BRANCHES, 2 * most)
                    give_up_at = None
                elif len(group) > 1:  # each branch takes a page
                    most = len(group) // 2
                else:
                    give_up_at = give_up_at or clock() + self._patience
                    if clock() >= give_up_at:
                        address = self._client.address
                        raise ServiceUnavailableError(f"the target at {address} has had no room in its cache")
                    self._leave()  # or two callers could each hold what the other waits for
                    # The loan stops the scheduler from giving each page to a new lane as it comes free.
                    loan.close()
                    loan.enter_context(self._scheduler.lending(self._info.pages_for(trunk + rows) + 1))
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            loan.close()
            self._leave()
        return [scores for _, scores in sorted(zip(order, found, strict=True))]

    def _leave(self) -> None:
        self._client.release([self._cursor.key])
        self._cursor = CacheCursor()

    def _check(self, text: Continuation) -> None:
        info = self._info
        length = len(text.prompt) + len(text.tokens)
        if length > info.max_model_len:
            cause = f"the context, a question and a candidate have {length} tokens"
            raise PromptTooLongError(length, info.max_model_len, cause)
        if len(text.tokens) > info.max_rows:
            raise InvalidRequestError(f"a candidate has {len(text.tokens)} tokens, and a pass {info.max_rows} rows")

    def _next_tree(self, texts: Sequence[Continuation]) -> tuple[Sequence[Continuation], int, int]:
        """Takes as many of the first texts as fit one pass.

        Returns them, the length of their shared trunk, and the rows of their branches.
        """
        first, *others = texts
        count = 1
        trunk = len(first.prompt)
        last = first.prompt + first.tokens[:-1]
        nodes = len(last)
        max_rows = self._scheduler.rows_for_a_visitor
        for text in others:
            path = text.prompt + text.tokens[:-1]
            shared = common_length(last, path)
            shorter = min(trunk, shared, len(text.prompt))
            if not shorter or nodes + len(path) - shared - shorter >= max_rows:
                break
            count += 1
            trunk = shorter
            last = path
            nodes += len(path) - shared
        return texts[:count], trunk, nodes - trunk

    async def _score(self, group: Sequence[Continuation], trunk: int, rows: int) -> list[list[float]]:
        """Sends the trunk in chunks, and then scores the group's branches. Returns nothing if the cache has no room."""
        cursor = self._cursor
        info = self._info
        tokens = group[0].prompt[:trunk]
        self._history.truncate(common_length(self._history.tokens, tokens))
        cursor.rewind(min(len(self._history), trunk - 1))
        self._history.extend(tokens[len(self._history) :])
        if info.shares_prefixes and not cursor.sequence:
            cursor.assume_cached(trunk - 1)  # a wrong guess costs a call, and no pass
        branches = [Branch(text.prompt[trunk:] + text.tokens, len(text.tokens)) for text in group]
        while True:
            async with self._scheduler.visitors_turn(self._owner, is_batch=self._is_batch):
                max_rows = max(rows + 1, self._scheduler.rows_for_a_visitor)  # a candidate cannot be split
                backlog = trunk - cursor.num_cached
                if backlog + rows > max_rows:
                    entry = self._entry(min(max_rows, backlog - 1))
                    window = Window(entry, sample=False)
                    demand = self._scheduler.demand()
                    (verdict,), timing = await self._client.step(info.numerics_id, [window], STEP_TIMEOUT, demand)
                    status = verdict.status
                    scores = list[list[float]]()
                else:
                    entry = self._entry(backlog)
                    status, scores, timing = await self._client.score(info.numerics_id, entry, branches, STEP_TIMEOUT)
            if status.outcome is Outcome.OK:
                self._scheduler.note_visitors_pass(len(entry.tokens) + (rows if scores else 0), timing)
                if self.cached_tokens is None:
                    self.cached_tokens = status.cached_tokens
            cursor.acknowledge(entry, status)
            if status.outcome is Outcome.INVALID:
                raise GenerationError(f"the target cannot score this: {status.detail}")
            if status.outcome is Outcome.ADAPTER_MISSING and self._adapter:
                await self._adapters.put(self._adapter)
            if status.outcome is Outcome.DRAINING:
                raise ServiceUnavailableError(f"the target at {self._client.address} is draining")
            if scores or status.outcome is Outcome.NO_ROOM:
                return scores

    def _entry(self, count: int) -> Entry:
        entry = self._cursor.entry(
            self._history, count, sampling=Sampling(), prompt_length=len(self._history), salt=self._salt
        )
        entry.adapter_digest = self._adapter.digest if self._adapter else ""
        return entry
