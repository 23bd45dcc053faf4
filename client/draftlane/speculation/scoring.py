"""Scores the lanes of a canary trial, each as if every lane had its drafter, so that a small share flatters neither."""

from collections.abc import Mapping, Sequence

from draftlane.lanes.lane import Lane
from draftlane.pricing.prices import Prices
from draftlane.speculation.plan import Granted, Observation
from draftlane.speculation.state import DraftState


def score_round(
    states: Mapping[Lane, DraftState],
    seen: Observation,
    *,
    granted: Mapping[Lane, Granted],
    chosen: Mapping[Lane, Sequence[int]],
    prices: Prices | None,
) -> None:
    """Prompt rows are nobody's doing, so the pass is priced without them. With no prices, its draft rows are free."""
    if not (lanes := seen.decoding_lanes):
        return
    plain_ms = round_ms = seen.step.total_ms / lanes
    row_ms = 0.0
    if prices:
        plain_ms = prices.plain_ms(lanes) / lanes
        round_ms = plain_ms if seen.is_in_run else (prices.pass_ms[lanes] + prices.overhead_ms) / lanes
        row_ms = max(0.0, prices.pass_ms[lanes + seen.drafted] - prices.pass_ms[lanes]) / max(1, seen.drafted)
    for lane, tokens in chosen.items():
        if (state := states.get(lane)) and (score := state.score) and lane.output.rounds > 1:
            drafts, leaves = granted.get(lane, Granted())
            score.plain_ms += plain_ms * len(tokens)
            score.spent_ms += round_ms + row_ms * (len(drafts) + len(leaves))
            if seen.overlapped and state.drafter and (ahead := seen.overlapped.timings.get(state.drafter)):
                score.spent_ms += max(0.0, ahead.total_ms - seen.step.total_ms) / lanes

    held = sum(map(bool, seen.plan.kept))
    for hold in seen.holds:
        costs = hold.drafter.costs
        for lane, catch_up_tokens in hold.catch_up_by_lane.items():
            if not ((entrant := states[lane].entrant) and (score := states[lane].score)):
                continue
            if costs:
                depth = max(1, len(chain.tokens) - len(chain.free)) if (chain := hold.chains.get(lane)) else 1
                is_switching = entrant.began_before and not score.trials
                score.spent_ms += costs.estimate(held, depth) / held
                score.spent_ms += 0 if is_switching else catch_up_tokens * costs.catch_up_ms
            else:
                score.spent_ms += hold.timing.total_ms / held
