"""One live stream. The lane is the only owner of its tokens; services hold copies that it can always send again."""

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from draftlane.errors import GenerationError
from draftlane.lanes.adapter import Adapter, fingerprint_of
from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.output import Output
from draftlane.protocol import ServiceInfo
from draftlane.request import Chunk, Reply, Request, salt_of
from draftlane.turns import USUAL_STANDING, Owner
from draftlane_proto.adapter import cache_identity
from draftlane_proto.grammar import Grammar
from draftlane_proto.history import History
from draftlane_proto.messages import Entry, Verdict, Window
from draftlane_proto.scopes import FIRST_HEAD

_MAX_FAILED_PASSES = 2
_MAX_FAILED_RESENDS = 8


class Listener:
    """What a lane knows of its job. This base class stands in while a lane has no job."""

    owner: tuple[str, str, str] = ("", "", "")  # the API key, the tenant and the job, by which a target is shared
    standing = USUAL_STANDING
    traceparent = ""
    paused = False  # the caller has fallen behind
    may_restart = False  # nothing has reached the caller, so the job could begin again under another numerics id

    def on_tokens(self, lane: "Lane", count: int) -> None:
        pass

    def on_error(self, error: BaseException) -> None:
        pass


@dataclass
class Blame:
    """Tracks whether a lane may be what makes passes fail.

    Rows that some target has already computed are above suspicion.
    """

    num_proven: int = 0  # tokens that have been through a pass
    suspect_until: int = 0  # its later rows up to here were in a pass that failed, so they must run alone
    failed_passes: int = 0  # consecutive passes that failed with unproven rows of this lane
    failed_resends: int = 0  # passes that failed with only proven rows of it

    def note_success(self, num_tokens: int) -> None:
        if num_tokens > self.num_proven:
            self.num_proven = num_tokens
            self.failed_resends = 0
        if num_tokens >= self.suspect_until:
            self.failed_passes = 0

    def note_failure(self, num_tokens: int) -> None:
        if num_tokens > self.num_proven:
            self.failed_passes += 1
            self.suspect_until = max(self.suspect_until, num_tokens)
        else:
            self.failed_resends += 1


def _seed_of_choice(seed: int, choice: int) -> int:
    digest = hashlib.sha256(f"{seed % 2**64} {choice}".encode()).digest()
    return int.from_bytes(digest[:8], "little") if choice else seed


class Lane:
    def __init__(
        self,
        request: Request,
        prompt: History,
        output: Output,
        *,
        max_length: int,
        model: str,
        info: ServiceInfo,
        grammar: Grammar | None = None,
        prediction: Sequence[int] = (),
        adapter: Adapter | None = None,
    ) -> None:
        """`info` describes the target that the lane is made for."""
        self.request = request
        self.numerics_id = info.numerics_id
        self.model = model
        self.adapter = adapter
        self.adapter_digest = adapter.digest if adapter else ""
        self.fingerprint = fingerprint_of(info.numerics_id, adapter)
        self.weights_digest = hashlib.sha256(self.fingerprint.encode()).hexdigest()  # with its adapter
        self.scope = ""  # that may learn from it, and whose head may draft for it
        self.head_version = FIRST_HEAD
        self.grammar = grammar
        self.prediction = prediction  # the tokens of what the caller expects the reply to be
        self.grammar_engine = info.grammar_engine
        self.forced: Sequence[int] = ()  # the next tokens, as far as its grammar leaves no choice
        self.awaits_grammar = False  # its target is compiling the grammar
        self.awaits_adapter = False  # its target is being sent the adapter
        self.awaits_pages = False  # its target is bringing its first pages in from a tier
        self.history = prompt
        self.output = output
        self.salt = salt_of(request.cache_salt)
        self.cache_identity = cache_identity(self.salt, self.weights_digest)
        self.prompt_length = len(prompt)
        self.max_length = max_length
        # 53 bits, so that a drawn seed survives a JSON reader that holds numbers as doubles.
        self._seed = secrets.randbits(53) if request.sampling.seed is None else request.sampling.seed
        self.sampling = replace(request.sampling, seed=_seed_of_choice(self._seed, request.choice))
        self.is_sampled = self.sampling.temperature > 0
        self.name = secrets.token_hex(4)  # for traces
        self.listener = Listener()
        self.blame = Blame()
        self.wake: Callable[[], None] = lambda: None  # wakes its engine loop, which may be idle
        self.done = False

    @property
    def owner(self) -> Owner:
        key, tenant, _ = self.listener.owner
        return Owner(key, tenant)

    @property
    def paused(self) -> bool:
        return self.is_idle or self.awaits_pages

    @property
    def is_idle(self) -> bool:
        """Whether it is paused, and has no use for its pages meanwhile."""
        return self.listener.paused or self.awaits_grammar or self.awaits_adapter

    @property
    def is_scoring(self) -> bool:
        """Whether some of the prompt's log-probabilities are still to come. Until then the lane can skip no row."""
        return self.request.prompt_logprobs is not None and len(self.output.prompt_logprobs) < self.prompt_length - 1

    def unscored_up_to(self, end: int) -> list[int]:
        """The tokens that the rows before `end` have yet to score."""
        return self.history.tokens[len(self.output.prompt_logprobs) + 1 : min(end + 1, self.prompt_length)]

    def end_wait_for_grammar(self, refusal: BaseException | None) -> None:
        self.awaits_grammar = False
        if refusal:
            self.fail(refusal)
        self.wake()

    def end_wait_for_adapter(self, refusal: BaseException | None) -> None:
        self.awaits_adapter = False
        if refusal:
            self.fail(refusal)
        self.wake()

    @property
    def output_length(self) -> int:
        return len(self.history) - self.prompt_length

    @property
    def tokens_left(self) -> int:
        return self.max_length - len(self.history.tokens)

    def num_uncached(self, cursor: CacheCursor) -> int:
        return len(self.history.tokens) - cursor.num_cached

    def entry(self, cursor: CacheCursor, count: int) -> Entry:
        self.output.first_pass_at = self.output.first_pass_at or time.monotonic()
        entry = cursor.entry(
            self.history, count, sampling=self.sampling, prompt_length=self.prompt_length, salt=self.salt
        )
        entry.request_id = self.request.request_id
        entry.traceparent = self.listener.traceparent
        entry.adapter_digest = self.adapter_digest
        if self.grammar:
            entry.grammar_digest = self.grammar.digest
        return entry

    def goes_on_after(self, tokens: Sequence[int]) -> bool:
        """Whether the reply is likely to go on after these tokens. Only their text can show a stop string."""
        return not self.done and len(tokens) < self.tokens_left and not self.output.has_stop_token(tokens)

    def commit(self, verdict: Verdict, window: Window) -> int:
        """Takes the target's tokens one by one, as plain decoding would, up to the first that ends the reply.

        Returns how many it took.
        """
        count = 0
        output = self.output
        while count < len(verdict.tokens) and not output.finish_reason:
            token = verdict.tokens[count]
            self.history.extend([token])
            output.add(token, may_stop=self.output_length > self.sampling.min_tokens, is_last=not self.tokens_left)
            count += 1
        output.end_round(verdict, window, count)
        self.done = output.finish_reason is not None
        self.forced = verdict.forced
        self.listener.on_tokens(self, count)
        return count

    def suspect(self, num_tokens: int, error: BaseException) -> None:
        """Notes that the lane was in a pass that failed, or took the target down, and fails it if that keeps happening.

        The pass would have brought the lane to `num_tokens` cached tokens.
        """
        blame = self.blame
        blame.note_failure(num_tokens)
        if blame.failed_passes >= _MAX_FAILED_PASSES or blame.failed_resends >= _MAX_FAILED_RESENDS:
            count = max(blame.failed_passes, blame.failed_resends)
            self.fail(GenerationError(f"this request was in {count} failed passes in a row: {error}"))

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.done = True
            self.listener.on_error(error)

    def cancel(self) -> None:
        self.done = True
        self.listener = Listener()  # or it and its job would keep each other alive until the next full collection
        self.wake()

    @property
    def prompt(self) -> list[int]:
        return self.history.tokens[: self.prompt_length]

    def tokens(self, start: int, end: int) -> list[int]:
        """The reply's tokens from `start` up to `end`."""
        return self.history.tokens[self.prompt_length + start : self.prompt_length + end]

    def chunk(self, start: int, end: int) -> Chunk:
        output = self.output
        return Chunk(
            text=output.text.between(start, end),
            reasoning=output.reasoning.between(start, end),
            tool_calls=tuple(output.calls[index] for index in output.calls_in(start, end)),
            token_ids=tuple(self.tokens(start, end)),
            logprobs=output.logprobs.between(start, end),
            reply=self.reply() if output.finish_reason and end == self.output_length else None,
        )

    def reply(self) -> Reply:
        output = self.output
        length = self.output_length
        assert output.finish_reason
        return Reply(
            text=output.text.between(0, length),
            reasoning=output.reasoning.between(0, length),
            reasoning_tokens=output.reasoning_tokens,
            tool_calls=tuple(output.calls),
            prompt_logprobs=output.prompt_logprobs.between(0, self.prompt_length),
            token_ids=tuple(self.tokens(0, length)),
            finish_reason=output.finish_reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=output.cached_tokens,
            seed=self._seed,
            numerics_id=self.numerics_id,
            system_fingerprint=self.fingerprint,
            rounds=output.rounds,
            drafted=output.drafted,
            accepted=output.accepted,
            rejected=output.rejected,
            logprobs=output.logprobs.between(0, length),
            logits_digests=tuple(output.digests),
        )
