"""Scores the lanes of a canary or a scope, each as if all had its drafter, so that a small share flatters none."""

from collections.abc import Mapping

from draftlane.lanes.lane import Lane
from draftlane.pricing.prices import Prices
from draftlane.speculation.plan import Chosen, Granted, Observation
from draftlane.speculation.state import DraftState


def score_round(
    states: Mapping[Lane, DraftState],
    seen: Observation,
    *,
    granted: Mapping[Lane, Granted],
    chosen: Chosen,
    prices: Prices | None,
) -> None:
    if seen.decoding_lanes:
        _score_pass(states, seen, granted, chosen, prices)
        _score_holds(states, seen)


def _score_pass(
    states: Mapping[Lane, DraftState],
    seen: Observation,
    granted: Mapping[Lane, Granted],
    chosen: Chosen,
    prices: Prices | None,
) -> None:
    """Prompt rows are no drafter's doing, so the pass is priced without them. With no prices, draft rows are free."""
    lanes = seen.decoding_lanes
    if prices:
        plain_ms = prices.plain_ms(lanes) / lanes
        round_ms = plain_ms if seen.is_in_run else (prices.pass_ms[lanes] + prices.overhead_ms) / lanes
        row_ms = max(0.0, prices.pass_ms[lanes + seen.drafted] - prices.pass_ms[lanes]) / max(1, seen.drafted)
    else:
        plain_ms = seen.step.total_ms / lanes
        round_ms = plain_ms
        row_ms = 0.0
    for lane, tokens in chosen.items():
        state = states.get(lane)
        score = state and state.score
        if not (state and score and lane.output.rounds > 1):
            continue
        drafts, leaves = granted.get(lane, Granted())
        score.plain_ms += plain_ms * len(tokens)
        score.spent_ms += round_ms + row_ms * (len(drafts) + len(leaves))
        if seen.overlapped and state.drafter and (call := seen.overlapped.timings.get(state.drafter)):
            score.spent_ms += max(0.0, call.total_ms - seen.step.total_ms) / lanes


def _score_holds(states: Mapping[Lane, DraftState], seen: Observation) -> None:
    num_held = sum(map(bool, seen.plan.kept))
    for hold in seen.holds:
        costs = hold.drafter.costs
        for lane, catch_up_tokens in hold.catch_up_by_lane.items():
            entrant = states[lane].entrant
            score = states[lane].score
            if not score:
                continue
            if not costs:
                score.spent_ms += hold.timing.total_ms / num_held
                continue
            chain = hold.chains.get(lane)
            depth = max(1, len(chain.tokens) - len(chain.free)) if chain else 1
            score.spent_ms += costs.estimate(num_held, depth) / num_held
            is_switching = entrant and entrant.began_before and not score.trials
            if not is_switching:
                score.spent_ms += catch_up_tokens * costs.catch_up_ms
