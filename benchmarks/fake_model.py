"""What simulated services answer: each lane has a random text of its own, which a drafter knows by luck."""

import random
from bisect import bisect
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate

from tokenizers import Tokenizer, models, pre_tokenizers

from draftlane.calls import Chain, Entry, Guess, Hold, Outcome, Status, TokenizerFiles
from draftlane.pricing.chances import hits_before_a_miss
from draftlane.request import Message
from draftlane.workloads import Workload

VOCABULARY = 4096
PROMPT_TOKENS = 32
# When a drafter's first choice is wrong: how often its second is right, its third and its fourth.
RUNNERS_UP = 0.4, 0.15, 0.09
_CLAIM = 0.7  # for every draft, whatever the truth, so pricing gets no help from it


@cache
def _stream(first_token: int) -> tuple[list[int], list[float]]:
    """A lane's token at each position, and the luck that decides whether a drafter guesses it. Arms share both."""
    generator = random.Random(first_token)
    return generator.choices(range(VOCABULARY), k=4096), [generator.random() for _ in range(4096)]


def workload() -> Workload:
    rows = ([first, *_stream(first)[0][1:PROMPT_TOKENS]] for first in range(512))
    return Workload("simulated", [[Message("user", " ".join(map(str, row)))] for row in rows])


@cache
def tokenizer_files() -> TokenizerFiles:
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return TokenizerFiles(tokenizer.to_str().encode(), "{{ messages[0].content }}", {}, frozenset())


class FakeModel:
    def __init__(self) -> None:
        self._held: dict[str, list[int]] = {}

    def release(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._held.pop(key, None)

    def _write(self, entry: Entry) -> tuple[list[int], int]:
        """Returns the lane's tokens, and how many had to be computed. Fails unless its history is whole and true."""
        held = self._held.setdefault(entry.key, [])
        assert entry.position <= len(held)
        cached, _ = hits_before_a_miss(held[entry.position :], entry.tokens[:-1])
        held[entry.position :] = entry.tokens
        start = max(entry.prompt_length, entry.position - 16)
        assert held[start:] == _stream(held[0])[0][start : len(held)]
        return held, len(entry.tokens) - cached

    def verify(self, entry: Entry, drafts: Sequence[int], sample: bool) -> list[int]:
        held, _ = self._write(entry)
        truth, tokens = _stream(held[0])[0], []
        for draft in [*drafts, None] if sample else ():
            tokens.append(truth[len(held)])
            if draft != tokens[-1]:
                break
            held.append(tokens[-1])
        return tokens

    def propose(
        self, holds: Sequence[Hold], acceptance: float, runners_up: Sequence[float]
    ) -> tuple[list[Chain], list[int]]:
        """Returns the chains, and the rows of each pass that a real drafter would have made."""
        chains, first_rows, lengths = [], 0, []
        ranks = list(accumulate((share * (1 - acceptance) for share in runners_up), initial=acceptance))
        for hold in holds:
            held, rows = self._write(hold.entry)
            (truth, luck), start, chain = _stream(held[0]), len(held), Chain(Status(Outcome.OK))
            chances = [_CLAIM ** (step + 1) for step in range(hold.depth) if _CLAIM**step >= hold.min_chance]
            end = start + len(chances) + (1 + len(hold.ahead.drafts) if hold.ahead else 0)
            best = [truth[at] ^ (luck[at] >= acceptance) for at in range(start, end)]
            if ahead := hold.ahead:
                chain.guesses = [
                    Guess(accepted, token, best[accepted + 1 :][: len(chances)], chances)
                    for accepted, wanted in enumerate(ahead.guesses)
                    if wanted
                    for token in _choices(
                        truth[start + accepted], luck[start + accepted], ranks, ahead.drafts[accepted:]
                    )[:wanted]
                ]
                held += ahead.drafts
                first_rows += rows + len(ahead.drafts)
                lengths += [1 + len(chances)] * len(chain.guesses)
            else:
                chain.tokens, chain.chances = best, chances
                held += best[:-1]
                first_rows += rows
                lengths.append(len(best))
            chains.append(chain)
        later = (sum(length > step for length in lengths) for step in range(1, max(lengths, default=0)))
        return chains, [first_rows, *later]


def _choices(truth: int, luck: float, ranks: Sequence[float], drafts: Sequence[int]) -> list[int]:
    """The drafter's, best first, less the first of the drafts."""
    choices = [truth ^ wrong for wrong in range(1, 6)]
    if (rank := bisect(ranks, luck)) < len(ranks):
        choices.insert(rank, truth)
    return [token for token in choices if token not in drafts[:1]]
