"""One live stream. The lane is the only owner of its tokens; services hold copies that it can always send again."""

import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import replace

from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.output import Output
from draftlane.protocol import Entry, Verdict, Window, hits_before_a_miss
from draftlane.request import Chunk, FinishReason, Reply, Request, TokenLogprobs, salt_of
from draftlane.text.detokenizer import Detokenizer
from draftlane.text.tokenizer import PromptEncoder
from draftlane_proto.history import History


def _seed_of_choice(seed: int, choice: int) -> int:
    digest = hashlib.sha256(f"{seed % 2**64} {choice}".encode()).digest()
    return int.from_bytes(digest[:8], "little") if choice else seed


class Lane:
    def __init__(
        self,
        request: Request,
        prompt: History,
        *,
        max_length: int,
        encoder: PromptEncoder,
        detokenizer: Detokenizer,
        model: str,
        numerics_id: str,
    ) -> None:
        self.request, self.numerics_id, self.model = request, numerics_id, model
        self.history, self.salt, self.cached_tokens = prompt, salt_of(request.cache_salt), 0
        self.prompt_length, self.max_length = len(prompt), max_length
        # 53 bits, so that a drawn seed survives a JSON reader that holds numbers as doubles.
        self._seed = secrets.randbits(53) if request.sampling.seed is None else request.sampling.seed
        self.sampling = replace(request.sampling, seed=_seed_of_choice(self._seed, request.choice))
        self.is_sampled = self.sampling.temperature > 0
        self.name = secrets.token_hex(4)  # for traces
        self.traceparent = ""
        self.encoder, self.detokenizer, self.output = encoder, detokenizer, Output()
        self.deliver: Callable[[int | BaseException], None] = _ignore  # to its job: a count of new tokens, or an error
        self.wake: Callable[[], None] = _ignore  # its round loop, which may be idle
        self.finish_reason: FinishReason | None = None
        self.done = False
        self.paused = False  # its reader is behind
        self.first_pass_at = 0.0
        self.may_restart = False  # none of its job has reached the caller, so that could begin again on other numerics
        self.failed_passes = 0  # failed passes that it was in since its last token

        self._eos_token_ids = frozenset() if request.ignore_eos else encoder.eos_token_ids
        self.hidden_hold_ms = 0.0  # its share of the holds made while prompts were being read
        self.rounds = self.drafted = self.accepted = self._rejected = 0

    @property
    def output_length(self) -> int:
        return len(self.history) - self.prompt_length

    @property
    def tokens_left(self) -> int:
        return self.max_length - len(self.history.tokens)

    def backlog(self, cursor: CacheCursor) -> int:
        return len(self.history.tokens) - cursor.held

    def entry(self, cursor: CacheCursor, count: int) -> Entry:
        self.first_pass_at = self.first_pass_at or time.monotonic()
        entry = cursor.entry(self.history, count, self.sampling, self.prompt_length, self.salt)
        entry.request_id, entry.traceparent = self.request.request_id, self.traceparent
        return entry

    def commit(self, verdict: Verdict, window: Window) -> None:
        """Takes the target's tokens one by one, as plain decoding would, up to the first that ends the reply."""
        if not self.rounds:
            self.cached_tokens = verdict.status.cached_tokens
        count = 0
        while count < len(verdict.tokens) and not self.finish_reason:
            self._append(verdict.tokens[count])
            count += 1
        for row in verdict.logprobs[:count]:
            self.output.add_logprobs(row)
        self.output.digests += verdict.digests[:count]
        self.output.round_ends.append(self.output_length)
        self.rounds += 1
        self.drafted += len(window.drafts) + len(window.leaves)
        hits, trials = hits_before_a_miss(window.drafts, verdict.tokens[:count])
        self.accepted += hits + (hits < trials and (hits, verdict.tokens[hits]) in window.leaves)
        self._rejected += trials - hits
        self.failed_passes, self.done = 0, self.finish_reason is not None
        self.deliver(count)

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.done = True
            self.deliver(error)

    def cancel(self) -> None:
        self.done = True
        self.deliver = _ignore  # or it and its job would keep each other alive until the next full collection
        self.wake()

    def tokens(self, start: int, end: int) -> list[int]:
        """Of the reply."""
        return self.history.tokens[self.prompt_length + start : self.prompt_length + end]

    def chunk(self, start: int, end: int) -> Chunk:
        reason = self.finish_reason if end == self.output_length else None
        return Chunk(
            text=self.output.text(start, end),
            token_ids=tuple(self.tokens(start, end)),
            logprobs=self._logprobs(start, end),
            reply=self.reply() if reason else None,
        )

    def reply(self) -> Reply:
        assert self.finish_reason
        return Reply(
            text=self.output.text(0, self.output_length),
            token_ids=tuple(self.tokens(0, self.output_length)),
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            seed=self._seed,
            numerics_id=self.numerics_id,
            rounds=self.rounds,
            drafted=self.drafted,
            accepted=self.accepted,
            rejected=self._rejected,
            logprobs=self._logprobs(0, self.output_length),
            logits_digests=tuple(self.output.digests),
        )

    def _logprobs(self, start: int, end: int) -> tuple[TokenLogprobs, ...]:
        return tuple(map(self.output.logprobs, range(start, end))) if self.output.has_logprobs else ()

    def _append(self, token: int) -> None:
        self.history.extend([token])
        offset, text, stopped = self.detokenizer.num_characters, "", token in self._eos_token_ids
        if not stopped:
            text, stopped = self.detokenizer.add(token, may_stop=self.output_length > self.sampling.min_tokens)
        if stopped or not self.tokens_left:
            self.finish_reason = "stop" if stopped else "length"
            text += self.detokenizer.finish()
        self.output.add_text(offset, text)


def _ignore(*event: object) -> None:
    pass
