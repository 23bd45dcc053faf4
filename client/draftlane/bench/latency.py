"""What each request waited, and how many met the limits that were set for them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftlane.bench.run import ArmRecord, Exchange


@dataclass(frozen=True)
class Slo:
    ttft_ms: float | None = None  # to the first token
    tpot_ms: float | None = None  # for each later token, on average over the reply

    def is_met_by(self, exchange: Exchange) -> bool:
        waits = (_first_token_ms(exchange), self.ttft_ms), (_per_token_ms(exchange), self.tpot_ms)
        return exchange.is_finished and all(limit is None or ms <= limit for ms, limit in waits)


def _first_token_ms(exchange: Exchange) -> float:
    return 1000 * (exchange.first_token_at - exchange.due)


def _per_token_ms(exchange: Exchange) -> float:
    return 1000 * (exchange.last_token_at - exchange.first_token_at) / max(1, len(exchange.tokens) - 1)


def _percentiles(values: Sequence[float]) -> dict[str, float] | None:
    if not (ordered := sorted(values)):
        return None
    tails = {f"p{percent}": ordered[math.ceil(percent * len(ordered) / 100) - 1] for percent in (90, 99)}
    return {"median": statistics.median(ordered), **tails}


def describe_latency(run: ArmRecord, slo: Slo | None) -> dict[str, Any]:
    """The report's fields for an arm's latencies and goodput.

    A stream's last reply is cut off by the test, and is not judged. An arrival that is left unfinished is judged.
    """
    finished = [each for each in run.exchanges if each.is_finished]
    judged = run.exchanges if run.load.request_rate else finished
    seconds = run.clock()
    met = sum(map(slo.is_met_by, judged)) if slo and judged else None
    return {
        "seconds": seconds,
        "overall_tokens_per_second": run.produced / seconds,
        "requests": len(judged),
        "unfinished": len(judged) - len(finished),
        "first_token_ms": _percentiles([_first_token_ms(each) for each in run.exchanges if each.tokens]),
        "per_token_ms": _percentiles([_per_token_ms(each) for each in run.exchanges if each.tokens[1:]]),
        "between_tokens_ms": _percentiles(run.between_tokens_ms),
        "request_ms": _percentiles([1000 * (each.last_token_at - each.due) for each in finished]),
        "goodput": None if met is None else met / seconds,
        "slo_attainment": None if met is None else met / len(judged),
    }
