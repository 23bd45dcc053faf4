"""Turns a prompt into tokens, with the tokenizer and chat template that the target sent."""

from collections.abc import Sequence
from dataclasses import replace

from tokenizers import Tokenizer

from draftlane.errors import InvalidRequestError, PromptTooLongError
from draftlane.protocol import TokenizerFiles
from draftlane.request import Message
from draftlane.text.chat_template import ChatTemplate
from draftlane.text.control_tokens import ControlTokens
from draftlane.text.token_bytes import TokenBytes

_TAIL_CHARACTERS = 256
_SLICE_CHARACTERS = 2**15
_TOKENS_ADDED_BY_A_CUT = 64  # far more than we have seen
_STANDARD_ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))


class PromptEncoder:
    def __init__(self, files: TokenizerFiles) -> None:
        self.tokenizer: Tokenizer = Tokenizer.from_buffer(files.tokenizer_json)
        self.eos_token_ids = files.eos_token_ids
        self.token_bytes = TokenBytes(self.tokenizer)
        self.template = ChatTemplate(files.chat_template, files.special_tokens)
        self.controls = ControlTokens(self.tokenizer, self.template.literal_text, files.control_tokens)
        self._shared_ids: dict[int, int] = {}

    def encode(self, prompt: str | Sequence[Message], max_context: int) -> list[int]:
        """Text belongs to its caller, control tokens included. In a chat, only the template's count."""
        if isinstance(prompt, str):
            self._check(prompt, max_context)
            return self._tokenise(prompt, add_special_tokens=True)
        self._check(text := self.template.render(prompt), max_context)
        written = self.controls.written_in(text)
        chosen = self._safe_rendering(prompt, text, written)
        # The tokenizer may still find more than was written, as when it folds full-width brackets into plain ones.
        if chosen is text and self.controls.are_among(tokens := self._tokenise(text), written):
            return tokens
        return self.controls.encode(chosen)

    def encode_after(self, before: str, text: str, *, raw: bool) -> tuple[int, ...]:
        """The tokens that `text` has when it follows `before`, unless the two would merge. Then it is taken alone."""
        _require_unicode(text)
        tail, encode = before[-_TAIL_CHARACTERS:], self._tokenise if raw else self.controls.encode
        text = text if raw else self.controls.mask(text)
        start, joined = encode(tail), encode(tail + text)
        return tuple(joined[len(start) :] if joined[: len(start)] == start else encode(text))

    def compact(self, tokens: Sequence[int]) -> list[int]:
        """The same list in a fifth of the memory: every prompt uses one object for each id."""
        return list(map(self._shared_ids.setdefault, tokens, tokens))

    def _safe_rendering(self, messages: Sequence[Message], text: str, written: list[int]) -> str:
        """`text` itself if all its control tokens are the template's, and otherwise one with masked messages."""
        masked = list(map(self._masked, messages))
        if masked == list(messages):
            return text
        safe = self.template.render(masked)
        if (templates_own := self.controls.written_in(safe)) == written:
            return text
        # A template may look for tokens in the assistant's turns, to leave out their thinking. Let it, if that is all.
        mixed = [plain if plain.role == "assistant" else other for plain, other in zip(messages, masked, strict=True)]
        if mixed != masked and self.controls.written_in(closer := self.template.render(mixed)) == templates_own:
            safe = closer
        return self.controls.mend_escapes(safe, text)

    def _masked(self, message: Message) -> Message:
        mask, role = self.controls.mask, message.role
        return replace(
            message,
            role=role if role in _STANDARD_ROLES else mask(role),
            content=mask(message.content),
            name=message.name and mask(message.name),
        )

    def _check(self, text: str, max_context: int) -> None:
        """A long text is first counted in slices, so the time and memory spent on it depend only on the context."""
        _require_unicode(text)
        count = 0
        for start in range(0, len(text) - _SLICE_CHARACTERS, _SLICE_CHARACTERS):
            count += len(self._tokenise(text[start : start + _SLICE_CHARACTERS])) - _TOKENS_ADDED_BY_A_CUT
            if count > max_context:
                raise PromptTooLongError(
                    f"the prompt has {len(text)} characters, too many for the context of {max_context} tokens"
                )

    def _tokenise(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch form releases the GIL.
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the prompt is not valid Unicode at character {error.start}") from None
