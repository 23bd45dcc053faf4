"""The masks for the rows of one window."""

from collections.abc import Sequence

from draftlane_host.grammars.compiled import GrammarMissingError
from draftlane_host.grammars.matcher import Matcher, allows
from draftlane_host.lane_table import status_of
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.messages import Leaf, Status

_MOST_DRAFT_SECONDS = 0.01  # after which a window's other drafts count as rejected, so a slow grammar delays few


class Masks:
    """One window's masks. A row that no accepted token can lead to gets an empty mask, and so yields no token."""

    def __init__(self, matcher: Matcher, drafts: Sequence[int], leaves: Sequence[Leaf], min_tokens_left: int) -> None:
        """`matcher` stands before the first row's token."""
        self.refusal: Status | None = None  # why the first row has no mask
        self._min_tokens_left = min_tokens_left
        self._empty = bytes(matcher.layout.size_bytes)
        self.rows = [self._mask(matcher, 0)]  # the lane's own, its drafts' and then its leaves'
        deadline = matcher.grammar.seconds_spent + _MOST_DRAFT_SECONDS
        for accepted, token in (*enumerate(drafts), *leaves):
            if allows(self.rows[accepted], token) and matcher.grammar.seconds_spent < deadline:
                self.rows.append(self._mask(matcher.after([*drafts[:accepted], token]), accepted + 1))
            else:
                self.rows.append(self._empty)

    def _mask(self, matcher: Matcher, accepted: int) -> bytes:
        try:
            return matcher.mask(may_end=accepted >= self._min_tokens_left)
        except (GrammarMissingError, InvalidRequestError) as refusal:
            if not accepted:
                self.refusal = status_of(refusal)
            return self._empty


def only(token: int, size: int) -> bytes:
    mask = bytearray(size)
    mask[token // 8] = 1 << token % 8
    return bytes(mask)
