"""What a head's features cost the target, and whether missing ones are worth computing again."""

from collections.abc import Sequence
from dataclasses import replace

from draftlane.pricing.drift import Recent
from draftlane.protocol import Timing

_SPARE_SHARE = 0.25  # by which recomputed rows may lengthen a pass
_MOST_IDLE_ROUNDS = 16  # for which features go on after a hold
_MOST_IDLE_PASSES = 0.25  # that those features may cost


class FeatureCosts:
    """The fusion, and the bytes on the target's link. Plain decoding pays neither, so they are part of H, not of F."""

    def __init__(self) -> None:
        self.row_ms = 0.0  # in a prompt
        self._share = Recent(0.0, samples=3)

    @property
    def share(self) -> float:
        """Of a pass with no prompt."""
        return self._share.value

    @property
    def idle_rounds(self) -> int:
        """A lane that stops asking gets a gap, so it goes on for a while in case holds resume."""
        return max(1, min(_MOST_IDLE_ROUNDS, int(_MOST_IDLE_PASSES / max(1e-6, self.share))))

    def take_out(self, step: Timing, usual_network_ms: float, *, rows: int, has_prompt_rows: bool) -> Timing:
        """Learns from a Step, and returns it as it would have been without features."""
        if not step.features_ms:
            return step
        extra_ms = step.features_ms + max(0.0, step.network_ms - usual_network_ms)
        if has_prompt_rows:
            self.row_ms = extra_ms / rows
        else:
            self.row_ms = min(self.row_ms, extra_ms / rows)
            self._share.add(extra_ms / max(1e-3, step.total_ms - extra_ms))
        compute_ms = step.compute_ms - step.features_ms
        return replace(step, total_ms=step.total_ms - extra_ms, compute_ms=compute_ms, features_ms=0.0)


def rows_to_recompute(
    pass_ms: Sequence[float], rows: int, *, least: int, missing: int, catch_up_ms: float, gain_ms: float
) -> int:
    """For a pass of `rows`: none, unless the gain repays all that is missing, at this pass's price for a row."""
    most = min(missing, len(pass_ms) - 1 - rows)
    if most < 1:
        return 0
    count = min(least, most)
    while count < most and pass_ms[rows + min(most, 2 * count)] <= (1 + _SPARE_SHARE) * pass_ms[rows]:
        count = min(most, 2 * count)
    row_ms = max(0.0, pass_ms[rows + count] - pass_ms[rows]) / count
    return count if gain_ms > missing * (row_ms + catch_up_ms) else 0
