"""The text and log-probabilities of a lane's reply, packed in arrays: as objects they would take fifteen times more."""

from array import array

from draftlane.request import TokenLogprobs


class Output:
    """Indices count the reply's tokens."""

    def __init__(self) -> None:
        self.text_offsets = array("I")  # in characters, where each token's own text starts
        self.round_ends = array("I")
        self.digests: list[str] = []
        self._text, self._text_ends = bytearray(), array("I", [0])  # what each token let out, which may lag it
        self._logprobs, self._top_ends = array("f"), array("I", [0])
        self._top_tokens, self._top_logprobs = array("I"), array("f")

    @property
    def size_bytes(self) -> int:
        """Roughly, and with the tokens' share of the lane's history."""
        return len(self._text) + 80 * len(self.text_offsets) + 8 * (len(self._logprobs) + len(self._top_tokens))

    @property
    def has_logprobs(self) -> bool:
        return bool(self._logprobs)

    def add_text(self, offset: int, text: str) -> None:
        self.text_offsets.append(offset)
        self._text += text.encode()
        self._text_ends.append(len(self._text))

    def add_logprobs(self, row: TokenLogprobs) -> None:
        self._logprobs.append(row.logprob)
        self._top_tokens.extend([token for token, _ in row.top])
        self._top_logprobs.extend([logprob for _, logprob in row.top])
        self._top_ends.append(len(self._top_tokens))

    def text(self, start: int, end: int) -> str:
        return self._text[self._text_ends[start] : self._text_ends[end]].decode()

    def logprobs(self, index: int) -> TokenLogprobs:
        top = slice(self._top_ends[index], self._top_ends[index + 1])
        pairs = zip(self._top_tokens[top], self._top_logprobs[top], strict=True)
        return TokenLogprobs(self._logprobs[index], tuple(pairs))
