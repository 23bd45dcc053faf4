"""Drafts under grammars. Each token decides the next mask, so control returns to the host after every pass.

Text that a grammar forces costs no pass: it joins the chain at once, and is read with the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from draftlane_host.grammars.compiled import GrammarMissingError
from draftlane_host.grammars.matcher import Matcher, allows
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.sampling import MAX_DEPTH
from draftlane_runtime.drafting import Draft, DraftInput, chance_of
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import Choice, SampleRequest


@dataclass(slots=True)
class Growing:
    """A chain that is being drafted."""

    stem: DraftInput
    matcher: Matcher | None  # the grammar's place after the drafts
    make_room: Callable[[int], bool]  # makes room for that many tokens in the lane
    drafts: list[Draft] = field(default_factory=list)
    free: list[int] = field(default_factory=list)  # the places of the drafts that took no pass
    num_read: int = 0  # how many of the stem's tokens and the drafts have been read
    guess: Sequence[int] = ()  # a token that this pass reads after the drafts, and tests

    @property
    def unread(self) -> list[int]:
        return [*self.stem.tokens, *(draft[0] for draft in self.drafts)][self.num_read :]

    @property
    def end(self) -> int:
        return self.stem.position + len(self.stem.tokens) + len(self.drafts)

    @property
    def chance(self) -> float:
        return self.drafts[-1][1] if self.drafts else 1.0

    @property
    def goes_on(self) -> bool:
        if self.drafts and self.matcher and self.matcher.outlook(with_mask=True).is_over:
            return False
        num_passes = len(self.drafts) - len(self.free)
        is_likely = self.chance >= self.stem.min_chance
        return num_passes < self.stem.depth and len(self.drafts) < MAX_DEPTH and (is_likely or not num_passes)

    def add(self, token: int, choice: Choice | None, *, is_free: bool) -> None:
        if len(self.drafts) < MAX_DEPTH:
            if is_free:
                self.free.append(len(self.drafts))
            chance, runner_up = (chance_of(choice.margin), choice.runner_up) if choice else (1.0, token)
            self.drafts.append((token, self.chance * chance, runner_up))
        if self.matcher:
            self.matcher = self.matcher.after([token])


class ConstrainedDrafter:
    def __init__(self, model: Model) -> None:
        self._model = model

    def draft(self, chains: Sequence[Growing]) -> None:
        """Grows all the chains in shared passes, those with no grammar included."""
        for chain in chains:
            self._add_forced(chain)
        while chains:
            self._pass(chains)
            chains = [each for each in chains if each.goes_on and each.make_room(each.end)]
            chains = self._fitting(chains)

    def _add_forced(self, chain: Growing) -> None:
        if chain.matcher and chain.stem.depth:
            forced = chain.matcher.outlook(with_mask=True).forced
            for token in takewhile(self._model.runner.config.vocabulary_size.__gt__, forced):
                chain.add(token, None, is_free=True)

    def _fitting(self, chains: Sequence[Growing]) -> list[Growing]:
        room = self._model.runner.max_rows
        fitting = []
        for chain in chains:
            if len(chain.unread) <= room:
                fitting.append(chain)
                room -= len(chain.unread)
        return fitting

    def _pass(self, chains: Sequence[Growing]) -> None:
        """Runs one pass over the chains.

        A stem's own tokens always have room. Its drafts and its guess may not, and then it samples nothing.
        """
        runner = self._model.runner
        spans = []
        draws = []
        sampling = []
        room = runner.max_rows - sum(len(each.unread) if each.num_read else len(each.stem.tokens) for each in chains)
        for chain in chains:
            stem = chain.stem
            tokens = chain.unread
            logit_rows = 0
            more = 0 if chain.num_read else len(chain.drafts)
            if (
                chain.goes_on
                and more <= room
                and chain.make_room(chain.end)
                and (request := self._draws(chain, room - more))
            ):
                tokens = [*tokens, *chain.guess]
                logit_rows = request.rows
                room = room - more - len(chain.guess)
                draws.append(request)
                sampling.append(chain)
            else:
                tokens = tokens[: len(tokens) - more]
                stem.depth = 0
            spans.append(Span(tokens, stem.position + chain.num_read, stem.pages, logit_rows))
            chain.num_read += len(tokens) - (len(chain.guess) if logit_rows else 0)
        choices = iter(self._model.sampler.sample(draws, after=runner.stage(spans)))
        for chain in sampling:
            self._take(chain, [next(choices) for _ in range(1 + len(chain.guess))])

    def _draws(self, chain: Growing, spare_rows: int) -> SampleRequest | None:
        """Makes the chain's request to the sampler, and its guess. Returns None if its grammar has failed."""
        draws = chain.stem.draws
        matcher = chain.matcher
        chain.guess = ()
        if not matcher:
            return replace(draws, position=chain.end)
        try:
            masks = [matcher.mask()]
            guess = matcher.outlook().likely
            if guess is not None and spare_rows and allows(masks[0], guess) and chain.make_room(chain.end + 1):
                masks.append(matcher.after([guess]).mask())
                chain.guess = [guess]
        except (GrammarMissingError, InvalidRequestError):
            return None
        return replace(draws, position=chain.end + len(chain.guess), rows=len(masks), masks=masks)

    def _take(self, chain: Growing, choices: Sequence[Choice | None]) -> None:
        for index, (choice, guess) in enumerate(zip(choices, [*chain.guess, None], strict=True)):
            if not choice or (choice.token in self._model.vocabulary.eos_token_ids and chain.matcher and chain.drafts):
                chain.stem.depth = 0  # the target's own token will be the end
                return
            chain.add(choice.token, choice, is_free=index > 0)
            if choice.token != guess:
                break
            chain.num_read += 1
        self._add_forced(chain)
