"""What the head would make of greedy replies, round by round, if it were asked for a whole block every time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from benchmarks.train_head.model import BLOCK, Head
from benchmarks.train_head.replies import Reply
from draftlane_proto.history import common_length


@dataclass
class Acceptance:
    rounds: int = 0  # after each reply's first token, which no draft can help
    accepted: int = 0
    rejected: int = 0

    def __str__(self) -> str:
        tokens = 1 + self.accepted / self.rounds
        share = self.accepted / max(1, self.accepted + self.rejected)
        return f"{tokens:.3f} tokens a round, acceptance {share:.3f}, {self.accepted} accepted in {self.rounds} rounds"


@torch.no_grad()
def evaluate(head: Head, replies: Sequence[Reply], *, zeroed: bool = False) -> Acceptance:
    """Only drafts up to the first miss count, so giving the Markov head the true tokens changes nothing."""
    found = Acceptance()
    for reply in replies:
        tokens = reply["tokens"]
        last = len(reply["tokens"]) - 1
        logits, _ = head(reply["taps"] * (not zeroed), tokens, torch.arange(len(tokens)))
        drafts = head.kept_tokens[logits.argmax(2)].tolist()
        anchor = reply["prompt_length"]
        while anchor < last:
            depth = min(BLOCK, last - anchor - 1)
            hits = common_length(drafts[anchor][:depth], tokens[anchor + 1 :].tolist())
            found.rounds += 1
            found.accepted += hits
            found.rejected += hits < depth
            anchor += hits + 1
    return found
