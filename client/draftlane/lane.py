"""One live stream. The lane is the only owner of its tokens; services hold copies that it can always send again."""

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from draftlane.calls import Entry, Outcome, ServiceInfo, Status, Verdict, Window
from draftlane.pricing.chances import hits_before_a_miss
from draftlane.prompting import Prompter
from draftlane.reply_text import ReplyText
from draftlane.request import Chunk, FinishReason, Reply, Request, TokenLogprobs, salt_of
from draftlane_proto.history import History
from draftlane_proto.sampling import Sampling


@dataclass
class Seat:
    """A lane's place in one service's cache. Each new seat has a new key, so a released key is never used again."""

    key: str = field(default_factory=lambda: secrets.token_hex(12))
    sequence: int = 0
    held: int = 0  # tokens that the service has acknowledged, unless
    guessed: bool = False  # it is only expected to have them, from other lanes
    missed: bool = False  # it has lacked tokens that it was expected to have
    noted_pages: int = 0  # in prefixes.py

    def entry(self, history: History, count: int, sampling: Sampling, prompt_length: int, salt: bytes) -> Entry:
        """The next `count` tokens that the service lacks."""
        self.sequence += 1
        held, earlier = self.held, history.tokens[: self.held] if self.guessed else ()
        place = self.key, self.sequence, held, history.hash_before(held)
        return Entry(*place, history.tokens[held : held + count], sampling, prompt_length, salt, earlier)

    def record(self, entry: Entry, status: Status) -> None:
        if status.outcome is Outcome.OK:
            self.held, self.guessed = entry.end, False
        elif status.outcome is Outcome.HISTORY_MISSING:
            self.held = status.held_length if status.held_length < entry.position else 0
            self.guessed, self.missed = False, True


def _seed_of_choice(seed: int, choice: int) -> int:
    digest = hashlib.sha256(f"{seed % 2**64} {choice}".encode()).digest()
    return int.from_bytes(digest[:8], "little") if choice else seed


class Lane:
    def __init__(
        self, request: Request, prompt: Sequence[int], max_length: int, prompter: Prompter, target: ServiceInfo
    ) -> None:
        self.request, self.numerics_id, self.model = request, target.numerics_id, target.model
        self.history, self.salt, self.cached_tokens = History(prompt), salt_of(request.cache_salt), 0
        self.prompt_length, self.max_length = len(prompt), max_length
        # 53 bits, so that a drawn seed survives a JSON reader that holds numbers as doubles.
        self._seed = secrets.randbits(53) if request.sampling.seed is None else request.sampling.seed
        self.sampling = replace(request.sampling, seed=_seed_of_choice(self._seed, request.choice))
        self.is_sampled = self.sampling.temperature > 0
        self.name = secrets.token_hex(4)  # for traces
        self.prompter = prompter
        self.deliver: Callable[[Chunk | BaseException], None] = lambda _: None  # its job's to set
        self.done = False
        self.first_pass_at = 0.0
        self.may_restart = False  # none of its job has reached the caller, so that could begin again on other numerics
        self.strikes = 0  # failed passes that it was in since its last token

        self._eos_token_ids = frozenset() if request.ignore_eos else prompter.eos_token_ids
        self._text = ReplyText(prompter.tokenizer, prompt, request.stop)
        self.pieces: list[tuple[int, str]] = []  # for each token: where its text starts, and the text it let out
        self.hidden_hold_ms = 0.0  # its share of the holds made while prompts were being read
        self._logprobs: list[TokenLogprobs] = []
        self._digests: list[str] = []
        self.rounds = self.drafted = self.accepted = self._rejected = 0

    @property
    def output_length(self) -> int:
        return len(self.history) - self.prompt_length

    @property
    def tokens_left(self) -> int:
        return self.max_length - len(self.history.tokens)

    def backlog(self, seat: Seat) -> int:
        return len(self.history.tokens) - seat.held

    def entry(self, seat: Seat, count: int) -> Entry:
        self.first_pass_at = self.first_pass_at or time.monotonic()
        return seat.entry(self.history, count, self.sampling, self.prompt_length, self.salt)

    def commit(self, verdict: Verdict, window: Window) -> None:
        """Takes the target's tokens one by one, as plain decoding would, up to the first that ends the reply."""
        reason: FinishReason | None = None
        count = 0
        if not self.rounds:
            self.cached_tokens = verdict.status.cached_tokens
        while count < len(verdict.tokens) and not reason:
            offset, reason = len(self._text.text), self._append(verdict.tokens[count])
            self.pieces.append((offset, self._text.take(final=reason is not None)))
            count += 1
        tokens, logprobs = tuple(verdict.tokens[:count]), tuple(verdict.logprobs[:count])
        self._logprobs += logprobs
        self._digests += verdict.digests[:count]
        self.rounds += 1
        self.drafted += len(window.drafts) + len(window.leaves)
        hits, trials = hits_before_a_miss(window.drafts, tokens)
        self.accepted += hits + (hits < trials and (hits, tokens[hits]) in window.leaves)
        self._rejected += trials - hits
        self.strikes, self.done = 0, reason is not None
        text = "".join([piece for _, piece in self.pieces[-count:]])
        reply = self._reply(reason) if reason else None
        self.deliver(Chunk(text=text, token_ids=tokens, logprobs=logprobs, reply=reply))

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.done = True
            self.deliver(error)

    def _append(self, token: int) -> FinishReason | None:
        self.history.extend([token])
        if token in self._eos_token_ids or self._text.add(
            token, may_stop=self.output_length > self.sampling.min_tokens
        ):
            return "stop"
        return None if self.tokens_left else "length"

    def _reply(self, reason: FinishReason) -> Reply:
        return Reply(
            text=self._text.text,
            token_ids=tuple(self.history.tokens[self.prompt_length :]),
            finish_reason=reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            seed=self._seed,
            numerics_id=self.numerics_id,
            rounds=self.rounds,
            drafted=self.drafted,
            accepted=self.accepted,
            rejected=self._rejected,
            logprobs=tuple(self._logprobs),
            logits_digests=tuple(self._digests),
        )
