"""A grammar's state in one lane. It follows from the reply's tokens alone, so it can always be made again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from draftlane_host.grammars.compiled import CompiledGrammar, GrammarMissingError, Reply
from draftlane_host.grammars.messages import State
from draftlane_proto.errors import InvalidRequestError


@dataclass(frozen=True)
class MaskLayout:
    size_bytes: int  # a bit for each of the model's logits, in whole words
    eos_bits: int


@dataclass
class Matcher:
    """A grammar's place after a lane's reply and any drafts.

    The matchers that `after` makes from it share that reply.
    """

    grammar: CompiledGrammar
    layout: MaskLayout
    reply: Reply
    drafts: tuple[int, ...] = ()
    _state: State | None = field(default=None, init=False)

    def commit(self, tokens: Sequence[int]) -> None:
        """Adds tokens to the reply. Matchers that were made from this one no longer hold."""
        if tokens:
            self.reply.tokens += tokens
            self._state = None

    def after(self, drafts: Sequence[int]) -> "Matcher":
        return replace(self, drafts=(*self.drafts, *drafts)) if drafts else self

    def mask(self, *, may_end: bool = True) -> bytes:
        """The tokens that may come next. Where only the end may, it does, whatever `may_end` says.

        Raises GrammarMissingError if the mask cannot be had now, and InvalidRequestError if it never can.
        """
        if not self._state or self._state.mask is None:
            self._state = self.grammar.look_up(self.reply, self.drafts, wants_mask=True)
        assert self._state.mask is not None
        size = self.layout.size_bytes
        mask = self._state.mask[:size].ljust(size, b"\0")
        if not may_end and (others := int.from_bytes(mask, "little") & ~self.layout.eos_bits):
            return others.to_bytes(size, "little")
        return mask

    def outlook(self, *, with_mask: bool = False) -> State:
        """What is known to come next. That only helps drafting, so a grammar that cannot say now gives an empty state.

        `with_mask` saves a call to the worker if `mask` is going to be asked for too.
        """
        if not self._state:
            try:
                self._state = self.grammar.look_up(self.reply, self.drafts, wants_mask=with_mask)
            except (GrammarMissingError, InvalidRequestError):
                return State()
        return self._state


def allows(mask: bytes, token: int) -> bool:
    return token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)
