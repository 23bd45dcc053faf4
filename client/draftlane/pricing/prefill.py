"""How many prompt rows a pass can take without keeping the lanes that are decoding waiting too long."""

from draftlane.pricing.constants import LEAST_PREFILL_ROWS, MOST_PREFILL_SLOWDOWN, UNNOTICED_MS
from draftlane.pricing.drift import Recent


class PrefillBudget:
    """Learns from the passes themselves, so it needs no calibration, and follows the cost of long contexts."""

    def __init__(self) -> None:
        self._decode_ms: Recent | None = None
        self._row_ms = 0.0  # of the last pass with prompt rows

    def max_rows(self, decoding_lanes: int, limit: int) -> int:
        """The prompt rows that the next pass may have.

        A pass is taken to cost in proportion to its rows, and where that is wrong, each pass corrects the next.
        """
        if not decoding_lanes:
            return limit
        if not self._row_ms:
            return min(limit, LEAST_PREFILL_ROWS)
        decode_ms = max(decoding_lanes * self._row_ms, self._decode_ms.value if self._decode_ms else 0.0)
        rows = int(max(UNNOTICED_MS, MOST_PREFILL_SLOWDOWN * decode_ms) / self._row_ms) - decoding_lanes
        return min(limit, max(LEAST_PREFILL_ROWS, rows))

    def observe(self, rows: int, ms: float, *, has_prompt_rows: bool) -> None:
        if has_prompt_rows:
            self._row_ms = max(1e-6, ms / rows)
        elif self._decode_ms:
            self._decode_ms.add(ms)
        else:
            self._decode_ms = Recent(ms, samples=3)
