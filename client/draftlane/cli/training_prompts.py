"""The requests that `train-head` makes of its prompts."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from draftlane.chat.messages import Message
from draftlane.cli.inputs.prompts import read_workload
from draftlane.errors import DraftlaneError
from draftlane.request import Request
from draftlane_proto.samples import KEPT_BACK
from draftlane_proto.sampling import Sampling

_MOST_PROMPTS = 1_000_000  # of one file
_KEPT_BACK_ONE_IN = 16
_MOST_KEPT_BACK = 64
_TRAINED_FOR_EACH_KEPT_BACK = 3  # at the start, so that even a short run has some of both
_TEMPERATURE = 0.8  # of every reply to a prompt but the first, which is greedy


class TrainingPrompts:
    def __init__(self, paths: Sequence[Path]) -> None:
        """They are shuffled by their digests, so that a run which ends early has some of every file."""
        conversations = (each for path in paths for each in read_workload(path, _MOST_PROMPTS).conversations)
        by_digest = {hashlib.sha256(_as_line(each).encode()).digest(): each for each in conversations}
        if len(by_digest) < 2:
            raise DraftlaneError("--prompts needs at least two different prompts, since one is kept back")
        digests = sorted(by_digest)
        self.digest = hashlib.sha256(b"".join(digests)).hexdigest()
        count = min(_MOST_KEPT_BACK, max(1, len(digests) // _KEPT_BACK_ONE_IN))
        self._kept_back = [by_digest[each] for each in digests[:count]]
        self._trained = [by_digest[each] for each in digests[count:]]

    def write_kept_back(self, path: Path) -> None:
        path.write_text("".join(_as_line(each) + "\n" for each in self._kept_back))

    def requests(self, replies: int, max_tokens: int) -> Iterator[Request]:
        """Every prompt gets one reply before any gets another. A request's id names its reply."""
        for lap in range(replies):
            for index, prompt in enumerate(self._trained):
                kept, rest = divmod(index, _TRAINED_FOR_EACH_KEPT_BACK)
                if not (lap or rest) and kept < len(self._kept_back):
                    yield Request(self._kept_back[kept], max_tokens=max_tokens, request_id=f"{KEPT_BACK}-{kept}")
                sampling = Sampling(temperature=_TEMPERATURE if lap else 0, seed=lap * len(self._trained) + index)
                yield Request(prompt, max_tokens=max_tokens, sampling=sampling, request_id=f"{lap}-{index}")


def _as_line(messages: Sequence[Message]) -> str:
    return json.dumps({"messages": [{"role": each.role, "content": each.content} for each in messages]})
