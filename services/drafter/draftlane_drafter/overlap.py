"""Drafts during the target's pass: guesses how each window will end, and makes the next chain for each guess."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from draftlane_drafter.proposer import open_lanes, readable
from draftlane_host.lane_table import CachedLane, LaneTable
from draftlane_proto.messages import Chain, Guess, Hold
from draftlane_proto.sampling import MAX_DEPTH, MAX_GUESSES, MAX_LOGIT_BIASES
from draftlane_runtime.cache.fork import Fork, fork_page
from draftlane_runtime.cache.pages import PAGE_TOKENS, PageTable, pages_for
from draftlane_runtime.drafting import DraftInput
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest

_RULED_OUT = -100.0


@dataclass
class _Ending:
    """The window ends after `accepted` drafts, with a token of the target's own."""

    hold: Hold
    chain: Chain
    lane: CachedLane
    accepted: int
    ruled_out: list[int]  # the draft that was rejected there, and the guesses so far
    wanted: int

    @property
    def position(self) -> int:
        """The position of the target's own token."""
        return self.hold.entry.end + self.accepted

    def draws(self, position: int, *, ruling_out: Sequence[int] = ()) -> SampleRequest:
        entry = self.hold.entry
        bias = dict(islice(entry.sampling.logit_bias.items(), MAX_LOGIT_BIASES - len(ruling_out)))
        sampling = replace(entry.sampling, logprobs=None, logit_bias=bias | dict.fromkeys(ruling_out, _RULED_OUT))
        return SampleRequest(sampling, position, entry.prompt_length)


class OverlapDrafter:
    def __init__(self, model: Model, lanes: LaneTable) -> None:
        self._model = model
        self._lanes = lanes

    def propose(self, holds: Sequence[Hold]) -> list[Chain]:
        chains = [Chain() for _ in holds]
        borrowed = PageTable()
        try:
            guessed = self._guess(self._absorb(holds, chains))[: self._model.runner.max_rows]
            forks = [(ending, stem) for ending, token in guessed if (stem := self._fork(ending, token, borrowed))]
            all_drafts = self._model.draft_loop.draft([stem for _, stem in forks]) if forks else []
        finally:
            self._model.pages.resize(borrowed, 0)
        for (ending, stem), drafts in zip(forks, all_drafts, strict=True):
            guess = Guess(ending.accepted, stem.tokens[0])
            guess.fill(drafts)
            ending.chain.guesses.append(guess)
        return chains

    def _absorb(self, holds: Sequence[Hold], chains: Sequence[Chain]) -> list[_Ending]:
        """One pass over each lane's new tokens and its window, which leaves a row of logits for each ending."""
        runner = self._model.runner
        batch = open_lanes(self._lanes, holds, chains, runner.max_rows)
        room = runner.max_rows - sum(len(tokens) for *_, tokens in batch)
        spans = []
        endings = []
        for hold, chain, lane, tokens in batch:
            assert hold.ahead
            drafts = list(takewhile(runner.config.vocabulary_size.__gt__, hold.ahead.drafts[: min(room, MAX_DEPTH)]))
            while drafts and not self._lanes.make_room(lane, hold.entry.end + len(drafts)):
                drafts.pop()
            room -= len(drafts)
            spans.append(Span(readable(tokens, self._lanes) + drafts, len(lane.history), lane.pages, 1 + len(drafts)))
            for accepted in range(1 + len(drafts)):
                wanted = hold.ahead.guesses[accepted:][:1]
                rejected = drafts[accepted : accepted + 1]
                endings.append(_Ending(hold, chain, lane, accepted, rejected, min(MAX_GUESSES, sum(wanted))))
        if spans:
            runner.forward(spans)
        for (_, _, lane, tokens), span in zip(batch, spans, strict=True):
            self._lanes.commit(lane, tokens, span.tokens[len(tokens) :])
        return endings

    def _guess(self, endings: Sequence[_Ending]) -> list[tuple[_Ending, int]]:
        """Guesses each ending's token.

        It samples the same logits again and again, under the target's own noise, each time without its earlier choices.
        """
        guessed = []
        for rank in range(max((ending.wanted for ending in endings), default=0)):
            choices = self._model.sampler.sample(
                [each.draws(each.position, ruling_out=each.ruled_out) for each in endings]
            )
            for ending, choice in zip(endings, choices, strict=True):
                if choice and rank < ending.wanted and choice.token not in ending.ruled_out:
                    ending.ruled_out.append(choice.token)
                    guessed.append((ending, choice.token))
        return guessed

    def _fork(self, ending: _Ending, token: int, borrowed: PageTable) -> DraftInput | None:
        """Starts a chain from one guess, or returns None if there is no room.

        The chain reads the lane's full pages, and writes only to borrowed ones.
        """
        position = ending.position
        pool = self._model.pages
        first = len(borrowed)
        depth = min(ending.hold.depth, MAX_DEPTH, self._lanes.max_context - position)
        index = position // PAGE_TOKENS
        if depth < 1 or not pool.resize(borrowed, (first + pages_for(position + depth) - index) * PAGE_TOKENS):
            return None
        lane = Fork.whole(ending.lane.pages)
        fork_page(pool, lane, borrowed[first], position=position, num_cached=position)
        pages = lane.fork(index, borrowed[first:])
        return DraftInput([token], position, pages, ending.draws(position + 1), depth, ending.hold.min_chance)
