"""The masks for the rows of one window."""

import time
from collections.abc import Sequence

from draftlane_host.matcher import Matcher, allows
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.messages import Leaf

_MOST_DRAFT_SECONDS = 0.01  # after which a window's other drafts count as rejected, so a slow grammar delays few


class Masks:
    """A row that no accepted token can lead to gets an empty mask, and so yields no token."""

    def __init__(self, matcher: Matcher, drafts: Sequence[int], leaves: Sequence[Leaf], min_tokens_left: int) -> None:
        """`matcher` stands before the first row's token."""
        self.failure = ""  # of the first row
        self.matchers: list[Matcher | None] = [matcher]  # for each row: its own, its drafts' and then its leaves'
        self._min_tokens_left, self._empty = min_tokens_left, bytes(matcher.grammar.mask_bytes)
        self.rows = [self._mask(matcher, 0)]
        deadline = time.thread_time() + _MOST_DRAFT_SECONDS
        for accepted, token in (*enumerate(drafts), *leaves):
            before = self.matchers[accepted]
            is_reached = allows(self.rows[accepted], token) and time.thread_time() < deadline
            self.matchers.append(after := before.after([token]) if before and is_reached else None)
            self.rows.append(self._mask(after, accepted + 1) if after else self._empty)

    def _mask(self, matcher: Matcher, accepted: int) -> bytes:
        try:
            return matcher.mask(may_end=accepted >= self._min_tokens_left)
        except InvalidRequestError as error:
            self.failure = self.failure if accepted else str(error)
            return self._empty


def only(token: int, size: int) -> bytes:
    mask = bytearray(size)
    mask[token // 8] = 1 << token % 8
    return bytes(mask)
