"""What the two timed probes share: a lane that is fed as a coordinator would, and the comparison of their answers."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from draftlane_host.lane_table import HistoryMissingError, LaneTable, NoRoomError
from draftlane_proto.errors import DraftlaneError
from draftlane_proto.history import History
from draftlane_proto.messages import Entry
from draftlane_proto.sampling import Sampling
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_target.probes.finding import largest_change


@contextmanager
def reading(model: Model, lanes: LaneTable, tokens: Sequence[int], salt: bytes, last_rows: int) -> Iterator[Entry]:
    """Takes what it can from the prefix cache, and computes the rest but for `last_rows`, which it yields."""
    history = History(tokens)
    key = secrets.token_hex(8)
    held = len(tokens) - 1

    def entry(end: int, earlier: Sequence[int] = ()) -> Entry:
        return Entry(
            key=key,
            sequence=0,
            position=held,
            history_hash=history.hash_before(held),
            tokens=tokens[held:end],
            sampling=Sampling(),
            prompt_length=0,
            salt=salt,
            earlier=earlier,
        )

    try:
        try:
            lanes.open(entry(len(tokens), tokens[:held]))
        except HistoryMissingError as missing:
            held = missing.held_length
        while len(tokens) - held > last_rows:
            lane, chunk = lanes.open(entry(end := min(len(tokens) - 1, held + model.runner.max_rows)))
            model.runner.forward([Span(chunk, len(lane.history), lane.pages, 0)])
            lanes.commit(lane, chunk)
            held = end
        yield entry(len(tokens))
    except NoRoomError:
        raise DraftlaneError("there is too little memory for this probe's cache") from None
    finally:
        lanes.release([key])


@dataclass(frozen=True)
class Answer:
    logits: Tensor  # the row before each token of each candidate
    candidates: Sequence[Sequence[int]]

    @property
    def likelihoods(self) -> Tensor:
        tokens = [token for candidate in self.candidates for token in candidate]
        logprobs = self.logits.double().log_softmax(1)[range(len(tokens)), tokens]
        return torch.stack([each.sum() for each in logprobs.split_with_sizes(list(map(len, self.candidates)))]).exp()


def copy_rows(model: Model, rows: Sequence[int]) -> Tensor:
    return torch.stack([model.runner.logits[row] for row in rows]).cpu()


def changes(first: Sequence[Answer], second: Sequence[Answer]) -> dict[str, float]:
    pairs = [(one.likelihoods, other.likelihoods) for one, other in zip(first, second, strict=True)]
    logits = ((one.logits, other.logits) for one, other in zip(first, second, strict=True))
    return {
        "max_abs_logit_delta": max(largest_change(*pair) for pair in logits),
        "max_abs_probability_delta": max(largest_change(a / a.sum(), b / b.sum()) for a, b in pairs),
        "max_abs_mass_delta": max(largest_change(a.sum(), b.sum()) for a, b in pairs),
        "decisions_changed": sum(bool(a.argmax() != b.argmax()) for a, b in pairs),
    }


def describe_changes(found: dict[str, float]) -> str:
    logit, probability, mass, decisions = found.values()
    return f"Largest changes: logit {logit:.3g}, probability {probability:.3g}, mass {mass:.3g}; {decisions} decisions"
