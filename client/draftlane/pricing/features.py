"""What a head's features cost the target, and whether missing ones are worth computing again."""

from collections.abc import Sequence
from dataclasses import replace

from draftlane.pricing.constants import MOST_IDLE_PASSES, MOST_IDLE_ROUNDS, RECOMPUTING_SHARE
from draftlane.pricing.drift import Recent
from draftlane.protocol import Timing


class FeatureCosts:
    """Learns the cost of the fusion, and of the features' bytes on the target's link.

    Plain decoding pays for neither, so both are part of the price of a hold, and not of a pass.
    """

    def __init__(self) -> None:
        self.row_ms = 0.0  # the cost of one prompt row's feature
        self._share = Recent(0.0, samples=3)

    @property
    def share(self) -> float:
        """How much longer features make a pass that has no prompt, as a share of that pass."""
        return self._share.value

    @property
    def idle_rounds(self) -> int:
        """For how many rounds after its last hold a lane goes on asking for features, in case holds resume."""
        return max(1, min(MOST_IDLE_ROUNDS, int(MOST_IDLE_PASSES / max(1e-6, self.share))))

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
    """How many missing features to compute again in a pass that has `rows` so far.

    That is none, unless the gain would repay computing all that are missing, at this pass's price for a row.
    """
    most = min(missing, len(pass_ms) - 1 - rows)
    if most < 1:
        return 0
    count = min(least, most)
    while count < most and pass_ms[rows + min(most, 2 * count)] <= (1 + RECOMPUTING_SHARE) * pass_ms[rows]:
        count = min(most, 2 * count)
    row_ms = max(0.0, pass_ms[rows + count] - pass_ms[rows]) / count
    return count if gain_ms > missing * (row_ms + catch_up_ms) else 0
