"""When a scope is worth training. Each session that gains nothing doubles the wait for the next."""

_MOST_DOUBLINGS = 8
_LEAST_PROGRESS = 1.01  # in tokens a round, over the best that any session has had against the same version
_FALL_TO_WAKE = 0.9  # of its tokens a round, which shows that its traffic has changed


class Pace:
    def __init__(self, session_tokens: int) -> None:
        self._session_tokens = session_tokens
        self._tokens_trained = 0
        self._fruitless = 0
        self._best_gain = 1.0
        self._against: str | None = None
        self._level: float | None = None  # its live tokens a round at the last session

    @property
    def is_resting(self) -> bool:
        return self._fruitless > 1

    def new_tokens(self, tokens_ever: int) -> int:
        return tokens_ever - self._tokens_trained

    def is_due(self, tokens_ever: int, tokens_a_round: float | None) -> bool:
        has_fallen = self._level and tokens_a_round and tokens_a_round < _FALL_TO_WAKE * self._level
        doublings = 0 if has_fallen else min(self._fruitless, _MOST_DOUBLINGS)
        return self.new_tokens(tokens_ever) >= self._session_tokens << doublings

    def note_start(self, tokens_ever: int, tokens_a_round: float | None) -> None:
        self._tokens_trained = tokens_ever
        self._level = tokens_a_round

    def note_gain(self, gain: float, *, against: str) -> None:
        if against != self._against:
            self._against = against
            self._best_gain = 1.0
        is_fruitful = gain > _LEAST_PROGRESS * self._best_gain
        self._fruitless = 0 if is_fruitful else self._fruitless + 1
        self._best_gain = max(self._best_gain, gain)
