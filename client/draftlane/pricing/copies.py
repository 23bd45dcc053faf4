"""The margin by which copies must beat plain decoding, when there are no other drafts."""

_LEAST_MARGIN = 0.03  # for the time that looking them up takes, and the run that they may end
_MEMORY = 0.98  # what is kept of the record with each round of copies
_IDLE_MEMORY = 0.999  # and with each plan that buys none, so that a shortfall is tested again in the end
_PRIOR_ROUNDS = 8
_PRIOR_SHORTFALL = 0.02
_MOST_SHORTFALL = 0.3  # of one round, either way, so that an accident counts for little


class CopyMargin:
    """Copies are bought where their chances and their rows' price look best, so they tend to fall short of both."""

    def __init__(self) -> None:
        self._shortfalls = 0.0
        self._rounds = 0.0

    @property
    def value(self) -> float:
        shortfall = (self._shortfalls + _PRIOR_ROUNDS * _PRIOR_SHORTFALL) / (self._rounds + _PRIOR_ROUNDS)
        return _LEAST_MARGIN + max(0.0, shortfall)

    def observe(self, *, expected_tokens: float, price_ms: float, tokens: int, ms: float) -> None:
        shortfall = ms / price_ms - tokens / expected_tokens
        self._shortfalls = _MEMORY * self._shortfalls + max(-_MOST_SHORTFALL, min(_MOST_SHORTFALL, shortfall))
        self._rounds = _MEMORY * self._rounds + 1

    def age(self) -> None:
        self._shortfalls *= _IDLE_MEMORY
        self._rounds *= _IDLE_MEMORY
